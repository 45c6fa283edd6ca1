"""Tokens on their way into a sequence, and how they are cut into batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm._runtime import Sequence
from pyllm.engine.adapter import Mix
from pyllm.errors import ArgumentError


class Work(NamedTuple):
    """Tokens to append to a sequence. The last `wanted` of them get outputs."""

    sequence: Sequence
    tokens: NDArray[np.int32]
    wanted: int
    extras: Mapping[str, NDArray[Any]] = MappingProxyType({})
    """Other inputs of the graph, by name, with a row for each token."""
    adapters: Mix = ()

    def split(self, count: int) -> tuple[Work, Work]:
        """The first `count` tokens, and the rest."""

        def part(rows: slice, wanted: int) -> Work:
            extras = {name: values[rows] for name, values in self.extras.items()}
            return self._replace(tokens=self.tokens[rows], wanted=wanted, extras=extras)

        later = min(self.wanted, len(self.tokens) - count)
        return part(slice(count), self.wanted - later), part(slice(count, None), later)


def parse_input(value: object, vocabulary_size: int, width: int) -> tuple[NDArray[np.int32], dict[str, NDArray[Any]]]:
    """The tokens and the extras for token ids, or for embeddings in their place. Those count as token 0."""
    if not arguments.is_embeddings(value):
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size:
            raise ArgumentError(
                f"token ids must be integers, and embeddings [tokens, {width}], not floats of {list(value.shape)}"
            )
        return arguments.token_ids(value, vocabulary_size), {}
    rows = arguments.embeddings(value, width)
    return np.zeros(len(rows), np.int32), {"embeddings": rows, "has_embedding": np.ones((len(rows), 1), np.float32)}


def output_rows(batch: list[Work]) -> list[int]:
    """Where the tokens that get outputs are among all of a batch's."""
    rows: list[int] = []
    end = 0
    for work in batch:
        end += len(work.tokens)
        rows += range(end - work.wanted, end)
    return rows


def batches(works: list[Work], size: int, block: int) -> Iterator[list[Work]]:
    """Cuts work only at multiples of `block`. A batch has more than `size` tokens only if one block does."""
    batch: list[Work] = []
    room = size
    for work in works:
        while len(work.tokens) > room:
            count = max(room, 0) // block * block or (0 if batch else block)
            if count >= len(work.tokens):
                break
            if count:
                first, work = work.split(count)
                batch.append(first)
            yield batch
            batch, room = [], size
        batch.append(work)
        room -= len(work.tokens)
    if batch:
        yield batch
