"""Tokens on their way into a sequence, and how they are cut into batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from collections.abc import Sequence as Items
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm._runtime import Sampling, Sequence
from pyllm.engine.adapter import AdapterMix
from pyllm.errors import ArgumentError


class Input(NamedTuple):
    """A prompt or a text, as a graph reads it."""

    tokens: NDArray[np.int32]
    extras: Mapping[str, NDArray[Any]] = MappingProxyType({})
    """Other inputs of the graph, such as embeddings, by name, with a row for each token."""


class Work(NamedTuple):
    """Tokens to append to a sequence. The last `wanted` of them get outputs."""

    sequence: Sequence
    tokens: NDArray[np.int32]
    wanted: int
    extras: Mapping[str, NDArray[Any]] = MappingProxyType({})
    """As in `Input`."""
    adapters: AdapterMix = ()
    samplings: Items[Sampling] = ()
    """In a step that samples, one for each output."""
    marks: Items[int] = ()
    """Lengths on the way, in order, that the sequence can go back to straight after the batch that passes them."""
    snapshots: list[Sequence] | None = None
    """If it is a list, it gets a fork at each mark."""

    def split(self, count: int) -> tuple[Work, Work]:
        """The first `count` tokens, and the rest."""

        def part(rows: slice, wanted: range) -> Work:
            extras = {name: values[rows] for name, values in self.extras.items()}
            samplings = self.samplings[wanted.start : wanted.stop]
            return self._replace(tokens=self.tokens[rows], wanted=len(wanted), extras=extras, samplings=samplings)

        earlier = max(self.wanted - (len(self.tokens) - count), 0)
        return part(slice(count), range(earlier)), part(slice(count, None), range(earlier, self.wanted))


def parse_input(value: object, vocabulary_size: int, width: int) -> Input:
    """Takes token ids, or embeddings in their place. Those count as token 0."""
    if not arguments.is_embeddings(value):
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size:
            raise ArgumentError(
                f"token ids must be integers, and embeddings [tokens, {width}], not floats of {list(value.shape)}"
            )
        return Input(arguments.token_ids(value, vocabulary_size))
    rows = arguments.embeddings(value, width)
    extras = {"embeddings": rows, "has_embedding": np.ones((len(rows), 1), np.float32)}
    return Input(np.zeros(len(rows), np.int32), extras)


def output_rows(batch: list[Work]) -> list[int]:
    """Where the tokens that get outputs are among all of a batch's."""
    rows: list[int] = []
    end = 0
    for work in batch:
        end += len(work.tokens)
        rows += range(end - work.wanted, end)
    return rows


def marked_rows(batch: list[Work]) -> list[int]:
    """Where the tokens that end at marks are among all of a batch's, before it has run."""
    rows: list[int] = []
    first = 0
    for work in batch:
        start = len(work.sequence)
        rows += [first + mark - start - 1 for mark in work.marks if start < mark < start + len(work.tokens)]
        first += len(work.tokens)
    return rows


def batches(works: list[Work], size: int, block: int, outputs: int = arguments.LARGEST_LENGTH) -> Iterator[list[Work]]:
    """Cuts work only at multiples of `block`. A batch exceeds `size` tokens or `outputs` only if one block does."""
    batch: list[Work] = []
    room, output_room = size, outputs
    for work in works:
        while len(work.tokens) > (fitting := min(room, len(work.tokens) - work.wanted + output_room)):
            count = max(fitting, 0) // block * block or (0 if batch else block)
            if count >= len(work.tokens):
                break
            if count:
                first, work = work.split(count)
                batch.append(first)
            yield batch
            batch, room, output_room = [], size, outputs
        batch.append(work)
        room -= len(work.tokens)
        output_room -= work.wanted
    if batch:
        yield batch
