"""The rules by which a table turns a checkpoint's tensors into GGUF's. They check shapes at once, and move data lazily.

A rule's first arguments say what becomes of its results: each gets a name, goes through another rule, or is dropped.
So rules compose by nesting, and the outermost acts first: `transposed(alternating("ffn_gate", "ffn_up"))`.
The rules that only move elements serve adapters too: they move those of a `LowRank` within its factors.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import UnsupportedError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.low_rank import LowRank
from pyllm.formats.metadata import Metadata
from pyllm.formats.tensor_types import F32
from pyllm.formats.transforms import misshapen, widened

Rule = Callable[[StoredTensor, Metadata], dict[str, StoredTensor]]
"""From a tensor and the GGUF hyperparameters (such as "block_count") to tensors by their new names."""

Target = str | Rule | None
"""What becomes of a tensor: it gets this name, it goes through this rule, or it is dropped."""

Size = int | str | Callable[[Metadata], int]
"""A number, the GGUF key that holds it, or a function of those keys. In a list of sizes, one -1 stands for the rest."""


def applied(target: Target, tensor: StoredTensor, settings: Metadata) -> dict[str, StoredTensor]:
    """What `target` makes of a tensor. A rule of a family's own ends with this."""
    return target(tensor, settings) if callable(target) else {target: tensor} if target else {}


def scoring(target: Target) -> Rule:
    """For a scoring head. Checkpoints for other tasks have tensors of the same names, which are dropped."""
    return lambda tensor, settings: applied(
        target if "classifier.output_labels" in settings else None, tensor, settings
    )


# These rules change values or their type, and give F32.


def full_precision(target: Target) -> Rule:
    """Holds a matrix as F32. GGUF does so for routers, where rounding the input would change the choice of experts."""
    return lambda tensor, settings: applied(target, widened(tensor), settings)


def computed(
    target: Target,
    function: Callable[[NDArray[np.float32], Metadata], NDArray[np.floating[Any]]],
    shape: Sequence[Size] | None = None,
) -> Rule:
    """Replaces the values, which are read-only, by `function(values, settings)`. Give `shape` if that changes it."""

    def rule(tensor: StoredTensor, settings: Metadata) -> dict[str, StoredTensor]:
        result = tensor.shape if shape is None else _shape(tensor, shape, settings)

        def load() -> NDArray[np.uint8]:
            with np.errstate(all="ignore"):
                values = np.ascontiguousarray(function(tensor.to_float32(), settings), "<f4")
            if values.shape != result:
                raise misshapen(tensor, f"gives {values.shape} where {result} is expected")
            return values.view(np.uint8)

        return applied(target, replace(tensor, type=F32, shape=result, load=load), settings)

    return rule


def plus_one(target: Target) -> Rule:
    """For a norm that multiplies by 1 + weight."""
    return computed(target, lambda values, _: values + 1)


def negative_exp(target: Target) -> Rule:
    """For a decay rate that is stored as the logarithm of its negative, as "A_log" is."""
    return computed(target, lambda values, _: -np.exp(values))


# These only move elements, and keep the stored type. An `axis` of -2 is the rows, or the elements of a vector, so that
# one rule serves a matrix and its bias.


def reshaped(target: Target, *shape: Size) -> Rule:
    """The same elements in another shape, such as `"attention.head_count", -1, "attention.kv_lora_rank"`."""

    def rule(tensor: StoredTensor, settings: Metadata) -> dict[str, StoredTensor]:
        result = _shape(tensor, shape, settings)
        if math.prod(result) != math.prod(tensor.shape) or result[-1] % tensor.type.block_size:
            raise misshapen(tensor, f"cannot take the shape {result}")
        return applied(target, replace(tensor, shape=result), settings)

    return rule


def squeezed(target: Target) -> Rule:
    """Drops the inner axes of size 1, as that of a depthwise convolution's [channels, 1, kernel]."""

    def rule(tensor: StoredTensor, settings: Metadata) -> dict[str, StoredTensor]:
        last = len(tensor.shape) - 1
        shape = tuple(size for axis, size in enumerate(tensor.shape) if size != 1 or axis in (0, last))
        return applied(target, replace(tensor, shape=shape), settings)

    return rule


def transposed(target: Target) -> Rule:
    """Swaps the last two axes, for matrices that are stored as [inputs, outputs]. A bias passes unchanged."""

    def rule(tensor: StoredTensor, settings: Metadata) -> dict[str, StoredTensor]:
        if len(tensor.shape) < 2:
            return applied(target, tensor, settings)
        if factors := LowRank.of(tensor):
            return applied(target, factors.transposed().as_tensor(tensor.name), settings)
        *stack, rows, columns = tensor.shape
        result = _moved(tensor, (*stack, columns, rows), lambda data: data.swapaxes(-1, -2), within_rows=True)
        return applied(target, result, settings)

    return rule


def reordered(target: Target, order: Callable[[NDArray[np.intp], Metadata], NDArray[np.intp]], axis: int = -2) -> Rule:
    """Permutes the rows, or with `axis=-1` the columns.

    `order(indices, settings)` gets 0, 1, 2 ... and returns them in their new order, in any shape. This turns rows of
    [head, q k v, size] into [q k v, head, size]:
    `lambda rows, keys: rows.reshape(keys.integer("attention.head_count"), 3, -1).swapaxes(0, 1)`.
    """

    def rule(tensor: StoredTensor, settings: Metadata) -> dict[str, StoredTensor]:
        along = _axis(tensor, axis)
        if not tensor.nbytes:
            raise misshapen(tensor, "is empty")
        try:
            indices = order(np.arange(tensor.shape[along]), settings).ravel()
        except (ValueError, IndexError, ZeroDivisionError, OverflowError):
            indices = np.arange(0)
        if not np.array_equal(np.sort(indices), np.arange(tensor.shape[along])):
            raise misshapen(tensor, "does not divide into the heads that the configuration describes")
        return applied(target, _taken(tensor, along, indices, len(indices)), settings)

    return rule


def interleaved(target: Target) -> Rule:
    """For a query or key projection: moves the rows that RoPE pairs, i and i + n/2 of each head, to 2i and 2i + 1."""

    def order(indices: NDArray[np.intp], settings: Metadata) -> NDArray[np.intp]:
        rows = indices.reshape(-1, settings.integer("attention.key_length"))
        rotated = settings.integer("rope.dimension_count")
        rows[:, :rotated] = rows[:, :rotated].reshape(-1, 2, rotated // 2).swapaxes(1, 2).reshape(-1, rotated)
        return rows

    def rule(tensor: StoredTensor, settings: Metadata) -> dict[str, StoredTensor]:
        if tensor.shape[0] % (head_size := settings.integer("attention.key_length")):
            raise misshapen(tensor, f"does not divide into heads of {head_size}")
        return reordered(target, order, axis=0)(tensor, settings)

    return rule


def split(*targets: Target, sizes: Sequence[Size] | None = None, axis: int = -2) -> Rule:
    """Cuts the rows of a matrix, or of each matrix in a stack, into consecutive parts: equal ones, or of `sizes`."""

    def cuts(tensor: StoredTensor, length: int, settings: Metadata) -> list[range]:
        if sizes is None:
            lengths = [_share(tensor, length, len(targets))] * len(targets)
        else:
            lengths = [_size(size, settings) for size in sizes]
            lengths = [length - sum(lengths) - 1 if size == -1 else size for size in lengths]
            if min(lengths) < 1 or sum(lengths) != length:
                raise misshapen(tensor, f"does not divide into parts of {lengths}")
        return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)])))

    return _parted(targets, cuts, axis)


def alternating(*targets: Target, axis: int = -2) -> Rule:
    """Deals the rows out in turn: of two targets, the first gets the even ones. A stack of biases needs `axis=-1`."""

    def cuts(tensor: StoredTensor, length: int, settings: Metadata) -> list[range]:
        _share(tensor, length, len(targets))
        return [range(first, length, len(targets)) for first in range(len(targets))]

    return _parted(targets, cuts, axis)


def _parted(targets: Sequence[Target], cuts: Callable[[StoredTensor, int, Metadata], list[range]], axis: int) -> Rule:
    def rule(tensor: StoredTensor, settings: Metadata) -> dict[str, StoredTensor]:
        along = _axis(tensor, axis)
        results: dict[str, StoredTensor] = {}
        for target, cut in zip(targets, cuts(tensor, tensor.shape[along], settings), strict=True):
            results |= applied(target, _taken(tensor, along, slice(cut.start, cut.stop, cut.step), len(cut)), settings)
        return results

    return rule


def _taken(tensor: StoredTensor, axis: int, index: slice | NDArray[np.intp], count: int) -> StoredTensor:
    if len(tensor.shape) > 1 and (factors := LowRank.of(tensor)):
        return factors.taken(axis, index).as_tensor(tensor.name)
    shape = (*tensor.shape[:axis], count, *tensor.shape[axis + 1 :])
    selection = (*[slice(None)] * axis, index)
    return _moved(tensor, shape, lambda data: data[selection], within_rows=axis == len(shape) - 1)


def _moved(
    tensor: StoredTensor, shape: tuple[int, ...], move: Callable[[NDArray[Any]], NDArray[Any]], *, within_rows: bool
) -> StoredTensor:
    if within_rows and tensor.type.block_size > 1:
        raise UnsupportedError(f"tensor {tensor.name!r} is {tensor.type}, whose columns cannot be rearranged")
    element = f"u{tensor.type.block_bytes if within_rows else 1}"

    def load() -> NDArray[np.uint8]:
        return np.ascontiguousarray(move(tensor.read().view(element))).view(np.uint8)

    return replace(tensor, shape=shape, load=load)


def _axis(tensor: StoredTensor, axis: int) -> int:
    rank = len(tensor.shape)
    if rank > 1 and not -rank <= axis < rank:
        raise misshapen(tensor, "has too few dimensions")
    return axis % rank


def _share(tensor: StoredTensor, length: int, parts: int) -> int:
    if length % parts:
        raise misshapen(tensor, f"does not divide into {parts} matrices")
    return length // parts


def _size(size: Size, settings: Metadata) -> int:
    return size(settings) if callable(size) else settings.integer(size) if isinstance(size, str) else size


def _shape(tensor: StoredTensor, sizes: Sequence[Size], settings: Metadata) -> tuple[int, ...]:
    given = [_size(size, settings) for size in sizes]
    rest = math.prod(tensor.shape) // max(1, -math.prod(given))
    shape = tuple(rest if size == -1 else size for size in given)
    if min(shape) < 1:
        raise misshapen(tensor, f"cannot take the shape {tuple(given)}")
    return shape
