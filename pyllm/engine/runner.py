"""Runs a network's plan over any number of tokens and sequences. Contexts and generation are both built on this."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend, Tensor
from pyllm._runtime import Cache, Plan, Sequence
from pyllm.engine.options import ContextSettings
from pyllm.errors import OutOfMemoryError


class Work(NamedTuple):
    """Tokens to append to a sequence. The last `wanted` of them get logits."""

    sequence: Sequence
    tokens: NDArray[np.int32]
    wanted: int


Watcher: TypeAlias = Callable[[list[Work]], Callable[[int, NDArray[Any]], NDArray[Any] | None]]
"""Makes the eval callback for one batch."""


class Runner:
    """A plan, its threads and a cache. It serves one caller at a time."""

    def __init__(
        self, logits: Tensor, backend_name: str, settings: ContextSettings, observed: list[Tensor] | None = None
    ) -> None:
        self.settings = settings
        self.vocabulary_size: int = logits.shape[-1]
        self.cache = Cache(logits.graph, settings.kv_type.code, settings.cache_bytes)
        backend = Backend(backend_name, settings.threads)
        self._plan = Plan(logits.graph, backend, [logits], settings.batch_size, observed or [])

    def run(self, works: list[Work], watcher: Watcher | None = None) -> NDArray[np.float32]:
        """Returns the wanted logits, end to end. If anything goes wrong, every sequence is as it was."""
        wanted = sum(work.wanted for work in works)
        try:
            logits = np.empty((wanted, self.vocabulary_size), np.float32)
        except MemoryError:
            raise OutOfMemoryError(f"no memory for {wanted:,} rows of {self.vocabulary_size:,} logits") from None
        lengths = [len(work.sequence) for work in works]
        try:
            done = 0
            for batch in _batches(works, self.settings.batch_size):
                rows = output_rows(batch)
                self._plan.run(
                    [work.sequence for work in batch],
                    [len(work.tokens) for work in batch],
                    [np.concatenate([work.tokens for work in batch])],
                    rows,
                    watcher(batch) if watcher else None,
                    [logits[done : done + len(rows)]],
                )
                done += len(rows)
        except BaseException:
            for work, length in zip(works, lengths, strict=True):
                work.sequence.rewind(length)
            raise
        return logits


def output_rows(batch: list[Work]) -> list[int]:
    """Where the tokens that get logits are among all of a batch's."""
    rows: list[int] = []
    end = 0
    for work in batch:
        end += len(work.tokens)
        rows += range(end - work.wanted, end)
    return rows


def _batches(works: list[Work], size: int) -> Iterator[list[Work]]:
    batch: list[Work] = []
    room = size
    for sequence, tokens, wanted in works:
        while len(tokens) > 0:
            taken, tokens = tokens[:room], tokens[room:]
            batch.append(Work(sequence, taken, max(0, wanted - len(tokens))))
            wanted -= batch[-1].wanted
            room -= len(taken)
            if room == 0:
                yield batch
                batch, room = [], size
    if batch:
        yield batch
