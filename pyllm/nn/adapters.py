"""LoRA and control vectors within a graph: layers add the terms of some adapters, at scales given for each token."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import OUTPUTS, TOKENS, Backend, Tensor, Weight, gather, matmul, select_outputs
from pyllm.errors import ModelFileError
from pyllm.formats import BF16, F16, F32, TensorType
from pyllm.formats.low_rank import LowRank, Site
from pyllm.formats.state import fingerprint
from pyllm.nn.batch import Batch

_numbers = itertools.count()


class _Term(NamedTuple):
    down: Weight
    up: Weight
    scale: float


class Factors:
    """One adapter's weights, in memory of their own, each on the device of the matrix that it changes."""

    def __init__(
        self,
        name: str,
        changes: Mapping[Site, LowRank],
        sites: Mapping[Site, Weight],
        backend: Backend,
        directions: Mapping[str, NDArray[np.float32]] | None = None,
    ) -> None:
        self.name = name
        self.directions = dict(sorted((directions or {}).items()))
        """What it adds to the residual stream after each of some blocks."""
        ordered = [changes[site] for site in sorted(changes)]
        self.fingerprint = fingerprint(
            *(np.asarray(part) for each in ordered for part in (each.left, each.right, each.scale)),
            *(np.asarray(part) for each in self.directions.items() for part in each),
        )
        self.number = next(_numbers)
        self.input = f"adapter.{self.number}"
        """The name of the graph's input that holds its scale for each token."""
        self.terms: dict[Site, _Term] = {}
        for site, change in changes.items():
            pair = (change.left, change.right.T) if site.is_lookup else (change.right, change.left)
            # These would spoil the tokens that do not use the adapter, too.
            overflows = abs(change.scale) > float(np.finfo(np.float32).max)
            if overflows or not all(np.isfinite(factor).all() for factor in pair):
                raise ModelFileError(f"the adapter holds a NaN or an infinity for {site.name!r}")
            down, up = (_packed(factor, sites[site].device, backend) for factor in pair)
            self.terms[site] = _Term(down, up, change.scale)


class Adapters:
    """Those of the graph that is being built, in `batch`. The layers of one architecture share this.

    A token at scale 0 keeps its exact bits. What goes into an adapter is scaled, so nothing can overflow for that
    token. Its term is then +0, which is subtracted, since adding it would turn -0 into +0.
    """

    def __init__(self, members: Iterable[Factors] = ()) -> None:
        # A token's terms are summed in one order, whichever other adapters the graph has.
        self.members = sorted(members, key=lambda factors: factors.number)
        self.batch: Batch | None = None
        self.sites: dict[Site, Weight] = {}
        """The layers that have offered themselves so far, with their matrices."""
        self.blocks: dict[str, int] = {}
        """Likewise the blocks, with their widths."""

    def after_product(
        self, name: str, matrix: Weight, x: Tensor, y: Tensor, product: Callable[[Weight, Tensor], Tensor] = matmul
    ) -> Tensor:
        """`y`, which came of multiplying `x` by a layer's matrix, with the terms for that layer."""
        for term, scales in self._terms(Site(name), matrix, x):
            y = y - product(term.up, product(term.down, x * scales))
        return y

    def after_lookup(self, name: str, table: Weight, ids: Tensor, y: Tensor) -> Tensor:
        """The same, for the rows of a table."""
        for term, scales in self._terms(Site(name, is_lookup=True), table, y):
            y = y - matmul(term.up, gather(term.down, ids) * scales)
        return y

    def after_block(self, name: str, x: Tensor) -> Tensor:
        """The same, for the residual stream."""
        self.blocks[name] = x.shape[-1]
        for factors in self.members:
            if name in factors.directions:
                x = x - (self._scales(factors, -1, x) * factors.directions[name] + 0.0)  # -0 + 0 is +0.
        return x

    def _terms(self, site: Site, matrix: Weight, like: Tensor) -> list[tuple[_Term, Tensor]]:
        """Each with its negated scales."""
        if self.batch is None or like.shape[0] not in (TOKENS, OUTPUTS):  # Such rows belong to no request.
            return []
        self.sites[site] = matrix
        terms = ((factors, factors.terms[site]) for factors in self.members if site in factors.terms)
        return [(term, self._scales(factors, -term.scale, like)) for factors, term in terms]

    def _scales(self, factors: Factors, multiplier: float, like: Tensor) -> Tensor:
        """Shaped to multiply `like`."""
        assert self.batch is not None
        rows, *inner = like.shape
        scales = self.batch.input(factors.input, 1)
        scales = select_outputs(scales) if rows == OUTPUTS else scales
        return (scales * multiplier).reshape(rows, *[1] * len(inner))


def _packed(values: NDArray[np.float32], device: int, backend: Backend) -> Weight:
    element, data = _narrowed(np.ascontiguousarray(values))
    weight = Weight(element.code, values.shape)
    weight.place(device)
    weight.pack(backend, data.view(np.uint8))
    return weight


def _narrowed(values: NDArray[np.float32]) -> tuple[TensorType, NDArray[Any]]:
    """In 16 bits, if that loses nothing."""
    bits = values.view(np.uint32)
    if not (bits & 0xFFFF).any():
        return BF16, (bits >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    return (F16, halves) if np.array_equal(halves, values) else (F32, values)
