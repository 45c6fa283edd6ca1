"""A change to a matrix, held as two thin factors, which a table's rules can rearrange without multiplying them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import UnsupportedError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.tensor_types import F32


class Site(NamedTuple):
    """A layer that an adapter can change. A tied output is one of its own, apart from the embedding."""

    name: str
    is_lookup: bool = False


@dataclass(frozen=True, eq=False)
class LowRank:
    """`scale * left @ right`, which is a matrix or a stack of them. Both factors have all the stack's axes."""

    left: NDArray[np.float32]
    right: NDArray[np.float32]
    scale: float
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.left.shape[:-1], self.right.shape[-1]

    def __call__(self) -> NDArray[np.uint8]:
        """The product's bytes. So this can be a tensor's `load`, where the rules that know factors will find it."""
        return np.ascontiguousarray(self.left @ self.right * self.scale, "<f4").view(np.uint8)

    def as_tensor(self, name: str) -> StoredTensor:
        return StoredTensor(name, F32, self.shape, self)

    @staticmethod
    def of(tensor: StoredTensor) -> LowRank | None:
        """The factors of a tensor from `as_tensor`, in the shape that it has now."""
        if not isinstance(factors := tensor.load, LowRank):
            return None
        if tensor.shape == factors.shape:
            return factors
        *stack, rows, columns = (1, *tensor.shape) if len(tensor.shape) == 1 else tensor.shape
        if columns != factors.shape[-1] or math.prod(factors.shape[:-2]) != 1:
            raise UnsupportedError(f"the factors of {tensor.name!r} cannot take the shape {list(tensor.shape)}")
        right = factors.right.reshape(-1, columns)
        left = factors.left.reshape(*stack, rows, len(right))
        return replace(factors, left=left, right=np.broadcast_to(right, (*stack, *right.shape)))

    def transposed(self) -> LowRank:
        return LowRank(self.right.swapaxes(-1, -2), self.left.swapaxes(-1, -2), self.scale, not self.is_transposed)

    def taken(self, axis: int, index: slice | NDArray[np.intp]) -> LowRank:
        """Some of the rows, the columns or the matrices. `axis` counts from the first."""
        selection, rows_axis = (*[slice(None)] * axis, index), self.left.ndim - 2
        left = self.left[selection] if axis <= rows_axis else self.left
        return replace(self, left=left, right=self.right if axis == rows_axis else self.right[selection])

    def parted(self, count: int) -> LowRank:
        """A matrix as a stack of `count`, each with its share of the rows."""
        left = self.left.reshape(count, -1, len(self.right))
        return replace(self, left=left, right=np.broadcast_to(self.right, (count, *self.right.shape)))

    def padded(self, before: int, after: int) -> LowRank:
        """With rows of zeros around its own."""
        return replace(self, left=np.pad(self.left, [*[(0, 0)] * (self.left.ndim - 2), (before, after), (0, 0)]))

    def __add__(self, other: LowRank) -> LowRank:
        scale = self.scale or other.scale
        left = np.concatenate([self._left_for(scale), other._left_for(scale)], axis=-1)
        return LowRank(left, np.concatenate([self.right, other.right], axis=-2), scale)

    @staticmethod
    def stacked(parts: Mapping[int, LowRank], count: int) -> LowRank:
        """A stack of `count` matrices, from those of one shape by their places. The rest are zeros."""
        first, rank = next(iter(parts.values())), max(part.left.shape[-1] for part in parts.values())
        scale = max((part.scale for part in parts.values()), key=abs)
        left = np.zeros((count, first.shape[-2], rank), np.float32)
        right = np.zeros((count, rank, first.shape[-1]), np.float32)
        for place, part in parts.items():
            own = part.left.shape[-1]
            left[place, :, :own], right[place, :own] = part._left_for(scale), part.right
        return LowRank(left, right, scale)

    def _left_for(self, scale: float) -> NDArray[np.float32]:
        return self.left if scale == self.scale else self.left * np.float32(self.scale / scale)
