"""How blocks ask for their weights. Nothing is read here: the loader fills in what was asked for."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pyllm._graph import Weight, supports_type
from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats import F32, StoredTensor, TensorType


@dataclass
class Claim:
    """A stored tensor that the architecture uses, and the form that it takes in memory."""

    stored: StoredTensor
    type: TensorType
    weight: Weight
    is_multiplied: bool = False

    @property
    def nbytes(self) -> int:
        """The size in memory."""
        return math.prod(self.stored.shape[:-1]) * self.type.row_bytes(self.stored.shape[-1])


class Weights:
    """A checkpoint's tensors under a prefix: `weights / "blk.0" / "attn_q"` holds "blk.0.attn_q.weight"."""

    def __init__(self, tensors: Mapping[str, StoredTensor], matrix_type: Callable[[StoredTensor], TensorType]) -> None:
        self.claims: dict[str, Claim] = {}
        self.prefix = ""
        self._tensors = tensors
        self._matrix_type = matrix_type

    def __truediv__(self, part: str) -> Weights:
        scope = copy.copy(self)
        scope.prefix = self.name(part)
        return scope

    def __contains__(self, part: str) -> bool:
        return self.name(part) in self._tensors

    def name(self, part: str) -> str:
        """The full name of something under this prefix."""
        return f"{self.prefix}.{part}" if self.prefix else part

    def matrix(self, *shape: int) -> Weight:
        """The weight, for products: [outputs, inputs], or [experts, outputs, inputs]."""
        claim = self._claim("weight", shape, self._matrix_type)
        claim.is_multiplied = True
        return claim.weight

    def table(self, rows: int, width: int) -> Weight:
        """The weight, for looking up rows."""
        return self._claim("weight", (rows, width), self._matrix_type).weight

    def vector(self, part: str, size: int) -> Weight:
        """A tensor as floats, for elementwise ops."""
        return self._claim(part, (size,), lambda _: F32).weight

    def _claim(self, part: str, shape: tuple[int, ...], choose_type: Callable[[StoredTensor], TensorType]) -> Claim:
        name = self.name(part)
        stored = self._tensors.get(name)
        if stored is None:
            raise ModelFileError(f"the model lacks the tensor {name!r}")
        if stored.shape != shape:
            raise ModelFileError(f"tensor {name!r} is {list(stored.shape)}, but the metadata calls for {list(shape)}")
        if not supports_type(stored.type.code):
            raise UnsupportedError(f"tensor {name!r} has the type {stored.type}, which is not supported")
        if name not in self.claims:
            chosen = choose_type(stored)
            self.claims[name] = Claim(stored, chosen, Weight(chosen.code, shape))
        return self.claims[name]
