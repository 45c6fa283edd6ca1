"""Runs a network's plans over any number of tokens and sequences. Contexts, generation and embedding build on this."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend
from pyllm._runtime import Cache, Sequence
from pyllm.engine.cleanup import clear_frames
from pyllm.engine.network import Entry, Network, Trace
from pyllm.engine.observer import Observer, Watch
from pyllm.engine.options import ContextSettings
from pyllm.engine.program import Program, Timing, Variants, sampled_rows
from pyllm.engine.work import Work, batches
from pyllm.errors import OutOfMemoryError

_TOKENS_FOR_EACH_POSITION = 192  # At DeepSeek's sizes, the two paths take as many operations at 171.
_POSITIONS_FOR_EACH_TOKEN = 2048  # From here on, a whole step measures 1.3 times as fast.


class Runner:
    """A cache, threads, and the plans that share them. It serves one caller at a time."""

    def __init__(
        self,
        trace: Callable[[Entry], Trace],
        entry: Entry,
        backend: Backend,
        settings: ContextSettings,
        *,
        observer: Observer | None = None,
        inexact: bool = False,
        device_count: int = 1,
        timing: Timing | None = None,
    ) -> None:
        self.settings = settings
        self.device_count = device_count
        """How many steps of one call can be under way at once."""
        self._trace, self._entry, self.backend, self.observer, self._timing = trace, entry, backend, observer, timing
        first = trace(entry)
        self.graphs = first.graphs
        self.output_width: int = first.output.shape[-1]
        self.sampled_rows = sampled_rows(self.output_width)
        self.graph = first.batch.graph
        self.block = self.graph.block
        self.is_exact = not inexact
        self.cache = Cache(self.graph, settings.kv_type.codes, settings.cache_bytes, backend)
        self._plain = self._program_of(first)
        self._inexact = self._make_program(dataclasses.replace(entry, inexact=True)) if inexact else None
        self._variants = Variants()
        self.encoder: Runner | None = None
        if first.encoder:
            encoding = dataclasses.replace(entry, logits=False)
            self.encoder = Runner(trace, encoding, backend, settings, observer=observer, timing=timing)

    @staticmethod
    def of(
        network: Network,
        backend_name: str,
        settings: ContextSettings,
        *,
        logits: bool = True,
        observer: Observer | None = None,
        timing: Timing | None = None,
    ) -> Runner:
        """A runner with threads of its own, whose outputs are logits or else the last hidden states."""
        inexact = network.uses_inexact_path and observer is None  # A callback must find the same tensors in every step.
        try:
            runner = Runner(
                functools.partial(network.trace, settings),
                Entry(logits),
                Backend(backend_name, settings.threads),
                settings,
                observer=observer,
                inexact=inexact,
                device_count=len(network.layout.devices),
                timing=timing,
            )
        except OutOfMemoryError as error:
            clear_frames(error)
            raise
        if observer:
            observer.check(runner.graphs)
        return runner

    def run(self, works: list[Work], numbers: Mapping[Sequence, int] | None = None) -> NDArray[np.float32]:
        """Returns the wanted outputs, end to end. If anything goes wrong, every sequence is as it was.

        The observer watches only if it is given the `numbers` by which the user knows the sequences.
        """
        wanted = sum(work.wanted for work in works)
        try:
            results = np.empty((wanted, self.output_width), np.float32)
        except MemoryError:
            raise OutOfMemoryError(f"no memory for {wanted:,} rows of {self.output_width:,} outputs") from None
        self._run(works, results, self.settings.batch_size, numbers)
        return results

    def sample(
        self, works: list[Work], numbers: Mapping[Sequence, int] | None = None, then: Callable[[], None] | None = None
    ) -> None:
        """`run` for works that bring samplings, which get the results. If `then` raises, that undoes the work too."""
        self._run(works, None, self.sampled_rows, numbers, then)

    def reach(self, sequence: Sequence, length: int) -> int:
        """The most tokens, up to `length`, that a fork of a sequence can keep and then be continued from."""
        length = min(length, len(sequence)) // self.block * self.block
        return length if sequence.can_rewind(length) else 0

    def after_encoding(self, work: Work, number: int | None = None) -> Sequence:
        """Runs `work`, whose sequence is of the encoder's cache, and returns an empty sequence that attends to it."""
        assert self.encoder is not None
        self.encoder.run([work], None if number is None else {work.sequence: number})
        sequence = Sequence(self.cache)
        sequence.attach(work.sequence)
        return sequence

    def _run(
        self,
        works: list[Work],
        results: NDArray[np.float32] | None,
        most_outputs: int,
        numbers: Mapping[Sequence, int] | None,
        then: Callable[[], None] | None = None,
    ) -> None:
        steps = list(batches(works, self.settings.batch_size, self.block, most_outputs))
        lengths = [len(work.sequence) for work in works]
        # One step can always be taken back. For more, copies keep what the cache would forget.
        needs_copies = len(steps) > 1 and self.cache.forgets
        copies = {work.sequence: Sequence(self.cache, work.sequence) for work in works if needs_copies}
        try:
            done = 0
            for batch in steps:
                rest = None if results is None else results[done:]
                done += self._program_for(batch).run(batch, rest, numbers, batch is not steps[-1])
                self._take_snapshots(batch)
            if then:
                then()
        except BaseException as error:
            for work, length in zip(works, lengths, strict=True):
                if copies:
                    work.sequence.swap(copies[work.sequence])
                else:
                    work.sequence.rewind(length)
                while work.snapshots:
                    work.snapshots.pop().clear()
            if isinstance(error, OutOfMemoryError):
                for copy in copies.values():
                    copy.clear()
                self.cache.trim()
            raise
        finally:
            for copy in copies.values():
                copy.clear()

    def _take_snapshots(self, batch: list[Work]) -> None:
        for work in batch:
            if work.snapshots is not None:
                end = len(work.sequence)
                passed = [mark for mark in work.marks if end - len(work.tokens) <= mark < end]
                work.snapshots.extend(Sequence(self.cache, work.sequence, mark) for mark in passed)

    def _program_for(self, batch: list[Work]) -> Program:
        for work in batch:
            if work.extras or work.adapters:
                embeddings = any("embeddings" in each.extras for each in batch)
                adapters = frozenset(factors for each in batch for factors, _ in each.adapters)
                if embeddings or adapters:
                    return self._variants.get(Entry(self._entry.logits, embeddings, adapters), self._make_program)
        if self._inexact and favors_inexact_path([(len(work.sequence), len(work.tokens)) for work in batch]):
            return self._inexact
        return self._plain

    def _make_program(self, entry: Entry) -> Program:
        return self._program_of(self._trace(entry))

    def _program_of(self, trace: Trace) -> Program:
        watch = self.observer.watch(trace.batch.graph) if self.observer else Watch()
        return Program(trace, self.backend, self.settings.batch_size, watch, self._timing)


def favors_inexact_path(sizes: list[tuple[int, int]]) -> bool:
    """From each sequence's length and new tokens.

    That path works on every position, so each must serve many tokens. And attention must be a large part of the step.
    """
    pairs = sum((length + tokens / 2) * tokens for length, tokens in sizes)
    positions, queries = sum(map(sum, sizes)), sum(tokens for _, tokens in sizes)
    return pairs >= max(_TOKENS_FOR_EACH_POSITION * positions, _POSITIONS_FOR_EACH_TOKEN * queries)
