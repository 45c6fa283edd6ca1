"""A graph with its plans, and the few of those that are kept for work with embeddings or adapters."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend, Tensor
from pyllm._runtime import Plan, Sequence
from pyllm.engine.network import Entry, Trace
from pyllm.engine.observer import Watch
from pyllm.engine.work import Work, marked_rows, output_rows
from pyllm.nn.adapters import Factors

_MOST_VARIANTS = 8
_MOST_LOGITS = 1 << 24


def sampled_rows(vocabulary_size: int) -> int:
    """The most rows that a step samples or scores. Their logits stay within the plan, and take 64 MB at most."""
    return max(_MOST_LOGITS // vocabulary_size, 1)


def plan_size(tokens: int) -> int:
    """For a batch that cannot be cut, and is larger than `batch_size`."""
    return 1 << (tokens - 1).bit_length()


class Timing(NamedTuple):
    """For a profile: plans time their stages, and `on_step` gets each with its batch once that has run."""

    fuse: bool
    on_step: Callable[[Plan, list[Work]], None]


class Program:
    """One graph and its plans, which are made again if a batch that cannot be cut is too large for them."""

    def __init__(self, trace: Trace, backend: Backend, size: int, watch: Watch, timing: Timing | None) -> None:
        self._trace, self._backend, self._size, self._watch, self._timing = trace, backend, size, watch, timing
        self._blank_rows = {name: np.zeros(x.shape[1:], x.dtype) for name, x in trace.batch.inputs.items()}
        del self._blank_rows["tokens"]
        self.plan = self._make_plan(trace.output, size)
        self._sampling_plan: Plan | None = None
        self._tokens = np.empty(sampled_rows(trace.output.shape[-1]), np.int32)

    def run(
        self,
        batch: list[Work],
        results: NDArray[np.float32] | None,
        numbers: Mapping[Sequence, int] | None,
        more_follows: bool,
    ) -> int:
        """Writes the batch's outputs to the first of `results`, or with None samples. Returns how many they are."""
        counts, rows = [len(work.tokens) for work in batch], output_rows(batch)
        if sum(counts) > self._size:
            size, self._sampling_plan = plan_size(sum(counts)), None
            self.plan, self._size = self._make_plan(self._trace.output, size), size
        inputs = [batch[0].tokens if len(batch) == 1 else np.concatenate([work.tokens for work in batch])]
        inputs += [np.concatenate([self._extra(work, name) for work in batch]) for name in self._blank_rows]
        on_eval, labels = (self._watch.show, [numbers[work.sequence] for work in batch]) if numbers else (None, None)
        plan, outputs = self._for_sampling(len(rows)) if results is None else (self.plan, results)
        samplings = [sampling for work in batch for sampling in work.samplings]
        sequences = [work.sequence for work in batch]
        may_lag, marks = more_follows and not rows, marked_rows(batch)
        plan.run(sequences, counts, inputs, rows, on_eval, [outputs[: len(rows)]], samplings, may_lag, marks, labels)
        if self._timing:
            self._timing.on_step(plan, batch)
        return len(rows)

    def _for_sampling(self, rows: int) -> tuple[Plan, NDArray[Any]]:
        if rows > len(self._tokens):
            self._tokens, self._sampling_plan = np.empty(rows, np.int32), None
        if self._sampling_plan is None:
            assert self._trace.sampled is not None
            self._sampling_plan = self._make_plan(self._trace.sampled, self._size, len(self._tokens))
        return self._sampling_plan, self._tokens

    def _make_plan(self, output: Tensor, size: int, most_outputs: int = 0) -> Plan:
        return Plan(
            self._trace.batch.graph,
            self._backend,
            [output],
            size,
            self._watch.observed,
            fuse=self._timing is None or self._timing.fuse,
            max_outputs=most_outputs,
            weighed=self._watch.weighed,
            native=self._watch.native,
            timed=self._timing is not None,
        )

    def _extra(self, work: Work, name: str) -> NDArray[Any]:
        if name in work.extras:
            return work.extras[name]
        blank, scale = self._blank_rows[name], next((scale for each, scale in work.adapters if each.input == name), 0)
        return np.full((len(work.tokens), *blank.shape), scale, blank.dtype)


@dataclasses.dataclass
class _Variant:
    program: Program
    embeddings: bool
    adapters: frozenset[weakref.ref[Factors]]
    last_use: int = 0


class Variants:
    """The programs last used for work that brings embeddings or adapters. Each goes when any of its adapters does."""

    def __init__(self) -> None:
        self._kept: dict[int, _Variant] = {}
        self._clock = itertools.count()

    def get(self, entry: Entry, make: Callable[[Entry], Program]) -> Program:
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

    def _add(self, entry: Entry, program: Program) -> _Variant:
        if len(kept := self._kept.copy()) >= _MOST_VARIANTS:
            self._kept.pop(min(kept, key=lambda key: kept[key].last_use), None)
        key, owner = next(self._clock), weakref.ref(self)

        def drop(_: object) -> None:
            if variants := owner():
                variants._kept.pop(key, None)

        adapters = frozenset(weakref.ref(factors, drop) for factors in entry.adapters)
        variant = self._kept[key] = _Variant(program, entry.embeddings, adapters)
        return variant
