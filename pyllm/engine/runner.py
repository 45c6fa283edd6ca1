"""Runs a network's plans over any number of tokens and sequences. Contexts, generation and embedding build on this."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend
from pyllm._runtime import Cache, Plan, Sequence
from pyllm.engine.network import Entry, Network, Trace
from pyllm.engine.observer import Observer
from pyllm.engine.options import ContextSettings
from pyllm.engine.work import Work, batches, output_rows
from pyllm.errors import OutOfMemoryError
from pyllm.nn.adapters import Factors

_MOST_VARIANTS = 8


class _Program:
    """One graph and its plan, which is made again if a batch that cannot be cut is too large for it."""

    def __init__(self, trace: Trace, backend: Backend, size: int, observer: Observer | None) -> None:
        self._trace, self._backend, self._observer = trace, backend, observer
        self._observed = observer.choose(trace.batch.graph.names) if observer else {}
        self._blank_rows = {name: np.zeros(x.shape[1:], x.dtype) for name, x in trace.batch.inputs.items()}
        del self._blank_rows["tokens"]
        self._make_plan(size)

    def run(self, batch: list[Work], results: NDArray[np.float32], numbers: Mapping[Sequence, int] | None) -> int:
        """Writes the batch's outputs to the first of `results`, and returns how many they are."""
        counts, rows = [len(work.tokens) for work in batch], output_rows(batch)
        if sum(counts) > self._size:
            self._make_plan(1 << (sum(counts) - 1).bit_length())
        inputs = [np.concatenate([work.tokens for work in batch])]
        inputs += [np.concatenate([self._extra(work, name) for work in batch]) for name in self._blank_rows]
        on_eval = self._observer.watch(self._observed, batch, numbers) if self._observer and numbers else None
        self.plan.run([work.sequence for work in batch], counts, inputs, rows, on_eval, [results[: len(rows)]])
        return len(rows)

    def _make_plan(self, size: int) -> None:
        trace = self._trace
        self.plan = Plan(trace.batch.graph, self._backend, [trace.output], size, list(self._observed.values()))
        self._size = size

    def _extra(self, work: Work, name: str) -> NDArray[Any]:
        if name in work.extras:
            return work.extras[name]
        blank, scale = self._blank_rows[name], next((scale for each, scale in work.adapters if each.input == name), 0)
        return np.full((len(work.tokens), *blank.shape), scale, blank.dtype)


@dataclasses.dataclass
class _Variant:
    program: _Program
    embeddings: bool
    adapters: frozenset[weakref.ref[Factors]]
    last_use: int = 0


class _Variants:
    """The programs last used for work that brings embeddings or adapters. Each goes when any of its adapters does."""

    def __init__(self) -> None:
        self._kept: dict[int, _Variant] = {}
        self._clock = itertools.count()

    def get(self, entry: Entry, make: Callable[[Entry], _Program]) -> _Program:
        """A program that serves `entry`. Idle adapters change only the time, and a few cost less than a new plan."""
        needed = frozenset(map(weakref.ref, entry.adapters))
        fitting = [
            variant
            for variant in self._kept.copy().values()  # Any thread can drop an adapter.
            if variant.embeddings == entry.embeddings and needed <= variant.adapters
            if len(variant.adapters) <= 2 * len(needed)
        ]
        chosen = min(fitting, key=lambda variant: len(variant.adapters)) if fitting else self._add(entry, make(entry))
        chosen.last_use = next(self._clock)
        return chosen.program

    def _add(self, entry: Entry, program: _Program) -> _Variant:
        if len(kept := self._kept.copy()) >= _MOST_VARIANTS:
            self._kept.pop(min(kept, key=lambda key: kept[key].last_use), None)
        key, owner = next(self._clock), weakref.ref(self)

        def drop(_: object) -> None:
            if variants := owner():
                variants._kept.pop(key, None)

        adapters = frozenset(weakref.ref(factors, drop) for factors in entry.adapters)
        variant = self._kept[key] = _Variant(program, entry.embeddings, adapters)
        return variant


class Runner:
    """A cache, threads, and the plans that share them. It serves one caller at a time."""

    def __init__(
        self,
        trace: Callable[[Entry], Trace],
        entry: Entry,
        backend: Backend,
        settings: ContextSettings,
        observer: Observer | None = None,
    ) -> None:
        self.settings = settings
        self._trace, self._entry, self._backend, self._observer = trace, entry, backend, observer
        first = trace(entry)
        self.names = first.names
        self.output_width: int = first.output.shape[-1]
        self.block = first.batch.graph.block
        self.cache = Cache(first.batch.graph, settings.kv_type.code, settings.cache_bytes)
        self._plain = _Program(first, backend, settings.batch_size, observer)
        self._variants = _Variants()
        self.encoder: Runner | None = None
        if first.encoder:
            self.encoder = Runner(trace, dataclasses.replace(entry, logits=False), backend, settings, observer)

    @staticmethod
    def of(
        network: Network,
        backend_name: str,
        settings: ContextSettings,
        *,
        logits: bool = True,
        observer: Observer | None = None,
    ) -> Runner:
        """A runner with threads of its own, whose outputs are logits or else the last hidden states."""
        backend = Backend(backend_name, settings.threads)
        return Runner(lambda entry: network.trace(settings, entry), Entry(logits), backend, settings, observer)

    def run(self, works: list[Work], numbers: Mapping[Sequence, int] | None = None) -> NDArray[np.float32]:
        """Returns the wanted outputs, end to end. If anything goes wrong, every sequence is as it was.

        The observer watches only if it is given the `numbers` by which the user knows the sequences.
        """
        wanted = sum(work.wanted for work in works)
        try:
            results = np.empty((wanted, self.output_width), np.float32)
        except MemoryError:
            raise OutOfMemoryError(f"no memory for {wanted:,} rows of {self.output_width:,} outputs") from None
        steps = list(batches(works, self.settings.batch_size, self.block))
        lengths = [len(work.sequence) for work in works]
        # One step can always be taken back. For more, copies keep what the cache would forget.
        needs_copies = len(steps) > 1 and self.cache.forgets
        copies = {work.sequence: Sequence(self.cache, work.sequence) for work in works if needs_copies}
        try:
            done = 0
            for batch in steps:
                done += self._program_for(batch).run(batch, results[done:], numbers)
        except BaseException:
            for work, length in zip(works, lengths, strict=True):
                work.sequence.swap(copies[work.sequence]) if copies else work.sequence.rewind(length)
            raise
        finally:
            for copy in copies.values():
                copy.rewind(0)  # A traceback may still refer to it, and must not keep its pages.
        return results

    def after_encoding(self, work: Work, number: int | None = None) -> Sequence:
        """Runs `work`, whose sequence is of the encoder's cache, and returns an empty sequence that attends to it."""
        assert self.encoder is not None
        self.encoder.run([work], None if number is None else {work.sequence: number})
        sequence = Sequence(self.cache)
        sequence.attach(work.sequence)
        return sequence

    def _program_for(self, batch: list[Work]) -> _Program:
        for work in batch:
            if work.extras or work.adapters:
                embeddings = any("embeddings" in each.extras for each in batch)
                adapters = frozenset(factors for each in batch for factors, _ in each.adapters)
                if embeddings or adapters:
                    return self._variants.get(Entry(self._entry.logits, embeddings, adapters), self._make_program)
        return self._plain

    def _make_program(self, entry: Entry) -> _Program:
        return _Program(self._trace(entry), self._backend, self.settings.batch_size, self._observer)
