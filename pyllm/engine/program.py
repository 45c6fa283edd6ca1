"""A graph with its plan, and the few of those that are kept for work with embeddings or adapters."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend
from pyllm._runtime import Plan, Sequence
from pyllm.engine.network import Entry, Trace
from pyllm.engine.observer import Observer
from pyllm.engine.work import Work, output_rows
from pyllm.nn.adapters import Factors

_MOST_VARIANTS = 8


class Program:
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
        inputs = [batch[0].tokens if len(batch) == 1 else np.concatenate([work.tokens for work in batch])]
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
