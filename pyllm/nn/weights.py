"""How blocks ask for their weights. Nothing is read here: the loader fills in what was asked for."""

from __future__ import annotations

import copy
import fnmatch
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend, Weight, supports_type
from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats import F32, Metadata, StoredTensor, TensorType, transposed
from pyllm.nn.adapters import Adapters


@dataclass
class Claim:
    """A stored tensor that the architecture uses, and the form that it takes in memory."""

    stored: StoredTensor
    type: TensorType
    weight: Weight
    is_multiplied: bool = False
    is_table: bool = False
    is_floats: bool = False
    fingerprint: str = ""
    """Of the stored data, once it is loaded."""

    @property
    def nbytes(self) -> int:
        """The size in memory."""
        return math.prod(self.stored.shape[:-1]) * self.type.row_bytes(self.stored.shape[-1])


class Weights:
    """A checkpoint's tensors under a prefix: `weights / "blk.0" / "attn_q"` holds "blk.0.attn_q.weight"."""

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        matrix_type: Callable[[StoredTensor], TensorType],
        required: Sequence[str] = (),
    ) -> None:
        self.adapters = Adapters()
        self.claims: dict[str, Claim] = {}
        self.ties: dict[str, str] = {}
        """For each matrix that the checkpoint lacks, the tensor that serves as it."""
        self.prefix = ""
        self.unused = set(tensors)
        """The checkpoint's tensors that nothing has asked for."""
        self._tensors = dict(tensors)
        self._matrix_type = matrix_type
        self._required = required

    def __truediv__(self, part: str) -> Weights:
        scope = copy.copy(self)
        scope.prefix = self.name(part)
        return scope

    def __contains__(self, part: str) -> bool:
        return self.name(part) in self._tensors

    def expects(self, part: str) -> bool:
        """Whether to ask for an optional tensor: the checkpoint has it, or it is `required` and its lack an error."""
        return part in self or any(fnmatch.fnmatchcase(self.name(part), pattern) for pattern in self._required)

    def adapted(self, adapters: Adapters) -> Weights:
        """The same weights, for layers that add the terms of these adapters."""
        scope = copy.copy(self)
        scope.adapters = adapters
        return scope

    def name(self, part: str) -> str:
        """The full name of something under this prefix."""
        return f"{self.prefix}.{part}" if self.prefix else part

    def matrix(self, *shape: int) -> Weight:
        """The weight, for products: [outputs, inputs], or a stack of those for experts or heads."""
        claim = self._claim("weight", shape, self._matrix_type)
        claim.is_multiplied = True
        return claim.weight

    def tied_matrix(self, source: Weights, *shape: int) -> Weight:
        """As `matrix`, with the values of another's weight. The two share it unless they are on different devices."""
        name = self.name("weight")
        self.ties[name] = source.name("weight")
        return self.claims[name].weight if name in self.claims else source.matrix(*shape)

    def table(self, rows: int, width: int) -> Weight:
        """The weight, for looking up rows."""
        claim = self._claim("weight", (rows, width), self._matrix_type)
        claim.is_table = True
        return claim.weight

    def floats(self, part: str, *shape: int) -> Weight:
        """A tensor as floats, for any op but a product."""
        claim = self._claim(part, shape, lambda _: F32)
        claim.is_floats = True
        return claim.weight

    def optional(self, part: str, *shape: int) -> Weight | None:
        """As `floats`, if the checkpoint has the tensor or must have it."""
        return self.floats(part, *shape) if self.expects(part) else None

    def per_expert(self, part: str, experts: int, width: int) -> Weight | None:
        """As `optional`, for looking up the rows of chosen experts. It goes to the same device as they do."""
        return self._claim(part, (experts, width), lambda _: F32).weight if self.expects(part) else None

    def transposed(self, part: str, rows: int, columns: int) -> Weight:
        """As `floats`, but a stored [rows, columns] becomes [columns, rows]."""
        self.add(f"{part}.transposed", recomputed(self.stored(part, rows, columns), (columns, rows), np.transpose))
        return self.floats(f"{part}.transposed", columns, rows)

    def shape(self, part: str) -> tuple[int, ...]:
        """For sizes that no key records."""
        if part not in self:
            raise ModelFileError(f"the model lacks the tensor {self.name(part)!r}")
        return self._tensors[self.name(part)].shape

    def stored(self, part: str, *shape: int) -> StoredTensor:
        """A tensor as the checkpoint has it, to `add` others from. Its axes of size 1 need not match."""
        found, name = self.shape(part), self.name(part)
        stored = self._tensors[name]
        if _long_axes(found) != _long_axes(shape) or shape[-1] % stored.type.block_size:
            raise ModelFileError(f"tensor {name!r} is {list(found)}, but the metadata calls for {list(shape)}")
        if not supports_type(stored.type.code):
            raise UnsupportedError(f"tensor {name!r} has the type {stored.type}, which is not supported")
        self.unused.discard(name)
        return replace(stored, shape=shape)

    def add(self, part: str, tensor: StoredTensor) -> None:
        """Offers a tensor that was made from others, as if the checkpoint had it."""
        self._tensors[self.name(part)] = replace(tensor, name=self.name(part))

    def ignore(self) -> None:
        """Says that the tensors under this prefix are known, and not needed."""
        self.unused -= {name for name in self.unused if f"{name}.".startswith(f"{self.prefix}.")}

    def placeable(self) -> dict[str, Claim]:
        """The matrices and tables that can go to a GPU, in the order of their claims, and tied ones last."""
        claims = {name: claim for name, claim in self.claims.items() if not claim.is_floats and name not in self.ties}
        return claims | {name: claims[source] for name, source in self.ties.items() if source in claims}

    def place(self, devices: Mapping[str, int]) -> None:
        """Gives each of `placeable` its device, for the graphs that are built from now on."""
        for name, source in self.ties.items():
            claim, is_shared = self.claims[source], devices.get(name) == devices.get(source)
            claim.is_multiplied = is_shared or not claim.is_table
            self.claims.pop(name, None)
            if not is_shared:
                self.claims[name] = Claim(claim.stored, claim.type, Weight(claim.type.code, claim.weight.shape), True)
                self.claims[name].weight.name(source)
        for name in devices.keys() & self.claims.keys():
            self.claims[name].weight.place(devices[name])

    def _claim(self, part: str, shape: tuple[int, ...], choose_type: Callable[[StoredTensor], TensorType]) -> Claim:
        stored, name = self.stored(part, *shape), self.name(part)
        if name not in self.claims:
            chosen = choose_type(stored)
            self.claims[name] = Claim(stored, chosen, Weight(chosen.code, shape))
            self.claims[name].weight.name(name)
        return self.claims[name]


def recomputed(
    source: StoredTensor,
    shape: tuple[int, ...],
    function: Callable[[NDArray[np.float32]], NDArray[Any]],
    type: TensorType = F32,
) -> StoredTensor:
    """A tensor that `function` makes from the values of `source`, of whatever type, once it is loaded."""

    def load() -> NDArray[np.uint8]:
        backend = Backend(threads=1)
        values = backend.convert(source.read(), source.type.code, F32.code, source.shape[-1]).view(np.float32)
        result = np.ascontiguousarray(function(values.reshape(source.shape)), np.float32).view(np.uint8)
        return backend.convert(result, F32.code, type.code, shape[-1])

    return replace(source, type=type, shape=shape, load=load)


def transposed_stack(source: StoredTensor) -> StoredTensor:
    """Each matrix of a stack, transposed. That breaks up quantized blocks, so those are rounded again, to 8 bits."""
    count, rows, columns = source.shape
    if source.type.block_size == 1:
        return transposed("stack")(source, Metadata({}))["stack"]
    kind = TensorType.named("F32" if rows % 32 else "Q8_0")
    return recomputed(source, (count, columns, rows), lambda values: values.swapaxes(1, 2), kind)


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
