"""Runs whole texts through a network, and reduces the rows of each to one."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import TOKENS, Backend, Graph, copy
from pyllm._runtime import Cache, Plan, Sequence
from pyllm.engine.adapter import AdapterMix
from pyllm.engine.runner import Runner
from pyllm.engine.work import Input, Work, batches
from pyllm.errors import ContextFullError, OutOfMemoryError
from pyllm.formats import F32
from pyllm.nn import Layer

# However short a text is, it takes a page of the cache.
_MOST_TEXTS = 64


class Pooler:
    """Holds one batch's sequences at a time, however long the list. Threads take turns, batch by batch."""

    def __init__(self, runner: Runner, backend_name: str) -> None:
        self._runner, self._backend_name = runner, backend_name
        self._heads: dict[Layer, _HeadProgram] = {}
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    def run(
        self, texts: list[Input], pooling: str, head: Layer | None, adapters: AdapterMix
    ) -> Iterator[NDArray[np.float32]]:
        """Yields the rows for a group of texts at a time: one for each text or, without pooling, for each token."""
        for group in _groups(texts, self._runner.settings.batch_size):
            with self._lock:
                rows = np.concatenate(self._run(group, pooling, adapters))
                if head and head not in self._heads:
                    self._heads[head] = _HeadProgram(head, self._runner.output_width, Backend(self._backend_name, 1))
                rows = self._heads[head].run(rows) if head else rows
            yield rows

    def _run(self, group: list[Input], pooling: str, adapters: AdapterMix) -> list[NDArray[np.float32]]:
        try:
            return self._run_together(group, pooling, adapters)
        except (ContextFullError, OutOfMemoryError):
            if len(group) == 1:
                raise
        half = len(group) // 2
        return self._run(group[:half], pooling, adapters) + self._run(group[half:], pooling, adapters)

    def _run_together(self, group: list[Input], pooling: str, adapters: AdapterMix) -> list[NDArray[np.float32]]:
        runner = self._runner
        works = [
            Work(Sequence(runner.cache), tokens, 1 if pooling == "last" else len(tokens), extras, adapters)
            for tokens, extras in group
        ]
        pools = {work.sequence: _Pool(pooling) for work in works}
        try:
            for batch in batches(works, runner.settings.batch_size, runner.block):
                rows, start = runner.run(batch), 0
                for work in batch:
                    pools[work.sequence].add(rows[start : start + work.wanted])
                    start += work.wanted
        finally:
            for work in works:
                work.sequence.rewind(0)  # A traceback may still refer to it, and must not keep its pages.
        return [pool.result() for pool in pools.values()]


class _Pool:
    """Takes a text's rows in parts. Its result does not depend on where they were cut."""

    def __init__(self, pooling: str) -> None:
        self._pooling, self._count = pooling, 0
        self._kept: list[NDArray[Any]] = []

    def add(self, rows: NDArray[np.float32]) -> None:
        if self._pooling == "mean":
            # A sum over the first axis adds row after row, so it can go on from the total so far.
            terms = np.concatenate([*self._kept, rows], dtype=np.float64)
            self._kept = [terms.sum(axis=0, keepdims=True)]
        elif self._pooling != "first":  # Of "last", only that row was asked for.
            self._kept.append(rows)
        elif not self._kept:
            self._kept.append(rows[:1])
        self._count += len(rows)

    def result(self) -> NDArray[np.float32]:
        parts = [self._kept[0] / self._count] if self._pooling == "mean" else self._kept
        return np.concatenate(parts, dtype=np.float32)


class _HeadProgram:
    """A graph that treats each row alone."""

    def __init__(self, head: Layer, width: int, backend: Backend) -> None:
        graph = Graph()
        self._plan = Plan(graph, backend, [copy(head(graph.input([TOKENS, width])))], _MOST_TEXTS)
        self._cache = Cache(graph, F32.code, 1)

    def run(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        parts = [rows[start : start + _MOST_TEXTS] for start in range(0, len(rows), _MOST_TEXTS)]
        return np.concatenate([self._plan.run([Sequence(self._cache)], [len(part)], [part])[0] for part in parts])


def _groups(texts: list[Input], batch_size: int) -> Iterator[list[Input]]:
    """Neighbours that fit in one batch, or else one text alone."""
    group: list[Input] = []
    tokens = 0
    for text in texts:
        if group and (tokens + len(text.tokens) > batch_size or len(group) == _MOST_TEXTS):
            yield group
            group, tokens = [], 0
        group.append(text)
        tokens += len(text.tokens)
    if group:
        yield group
