"""Finds where two recordings part by more than rounding explains."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm import Activation
from pyllm.debug.recording import Origin, Recording
from pyllm.engine.observer import EVERY_OP, check_patterns, matches
from pyllm.errors import ArgumentError
from pyllm.formats import TensorType

_BLOCK = re.compile(r"[^/]+?\.[0-9]+(?=\.)")
_FLOAT_ROUNDING = {"F32": 0.0, "F16": 2.0**-11, "BF16": 2.0**-8}
_ACTIVATION_ROUNDING = 2.0**-6  # To 8 bits, in blocks that may have outliers.
_ORDER_OF_SUMS = 2.0**-16
_LAST_BITS = 2.0**-20  # Two converters may round a derived weight differently.
# How many times an op's own rounding, and the error of what it reads, its result may be off by.
_MARGIN, _GROWTH = 8, 16


class Difference(NamedTuple):
    name: str
    op: str
    error: float
    """That of the worst row, relative to its length. Infinite if the shapes differ, or what is not finite does."""
    limit: float

    @property
    def diverges(self) -> bool:
        return self.error > self.limit


def compare(
    first: Recording,
    second: Recording,
    patterns: Sequence[str],
    *,
    same_inputs: bool = False,
    tolerance: float | None = None,
) -> list[Difference]:
    """The tensors that both have and that match a pattern, in the order of their computing.

    With `same_inputs`, each was replaced by the other side's once it was recorded, so that no error carries on.
    """
    origins = second.origins or first.origins
    order = dict.fromkeys([*origins, *second.values])
    common = {name for name in first.values.keys() & second.values.keys() if _are_alike(name, first, second)}
    if not common:
        raise ArgumentError("the two sides have no tensor's name in common")
    if list(patterns[:2]) != list(EVERY_OP):
        check_patterns(patterns, sorted(common))
        common = {name for name in common if any(matches(name, pattern) for pattern in patterns)}
    differences: list[Difference] = []
    inherited: dict[str, tuple[float, float]] = {}  # The error that a tensor passes on, and rounding that nobody saw.
    for name in order:
        origin = origins.get(name)
        sources = [inherited[each] for each in _sources(origin, inherited) if each in inherited]
        upstream, unseen = (max((source[part] for source in sources), default=0) for part in (0, 1))
        rounding = max(unseen, _rounding(name, first, second, inputs_differ=upstream + unseen > 0))
        inherited[name] = upstream, rounding
        if name in common:
            error = relative_error(first.values[name], second.values[name])
            rounding = max(rounding, *(_stored_rounding(side.values[name]) for side in (first, second)))
            limit = max(_MARGIN * rounding + _GROWTH * upstream, _LAST_BITS) if tolerance is None else tolerance
            differences.append(Difference(name, origin.op if origin else "", error, min(limit, np.finfo(float).max)))
            inherited[name] = 0 if same_inputs else max(upstream, error), 0
    return differences


def unmatched(first: Recording, second: Recording) -> list[str]:
    """The named tensors that only one side has."""
    names = dict.fromkeys([*first.values, *second.values])
    return [name for name in names if "/" not in name and (name in first.values) != (name in second.values)]


def replacer(source: Recording) -> Callable[[Activation], NDArray[Any] | None]:
    """An eval callback that makes a run go on from the tensors of another, on the same tokens."""
    done: Counter[str] = Counter()

    def replace(activation: Activation) -> NDArray[Any] | None:
        name, own = activation.name, activation.values
        if (theirs := source.values.get(name)) is None or name.endswith("_weights"):
            return None
        if count := len(activation.positions):
            theirs = theirs[done[name] : done[name] + count]
            done[name] += count
        return theirs.reshape(own.shape).astype(own.dtype) if theirs.size == own.size else None

    return replace


def relative_error(first: NDArray[Any], second: NDArray[Any]) -> float:
    """A row that is much shorter than most is measured against those, since its rounding matters as little."""
    if first.size != second.size:
        return math.inf
    if not first.size:
        return 0
    if first.dtype.kind != "f":
        return float(np.mean(first.ravel() != second.ravel()))
    rows = len(first) if first.ndim > 1 else 1
    a, b = (each.astype(np.float64).reshape(rows, -1) for each in (first, second))
    is_finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~is_finite], b[~is_finite], equal_nan=True):
        return math.inf
    a, b = np.where(is_finite, a, 0), np.where(is_finite, b, 0)
    lengths = np.maximum(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    scales = np.maximum(lengths, max(float(np.median(lengths)), np.finfo(float).tiny))
    return float((np.linalg.norm(a - b, axis=1) / scales).max())


def by_layer(differences: Sequence[Difference]) -> dict[str, list[Difference]]:
    layers: dict[str, list[Difference]] = {}
    for layer, difference in zip(layers_of(each.name for each in differences), differences, strict=True):
        layers.setdefault(layer, []).append(difference)
    return layers


def layers_of(names: Iterable[str]) -> Iterable[str]:
    """The block of each, or else "input" before any block and "output" afterwards."""
    outside = "input"
    for name in names:
        if block := _BLOCK.match(name):
            outside = "output" if name.endswith(".out") else outside
        yield block[0] if block else outside


def _sources(origin: Origin | None, earlier: Iterable[str]) -> Iterable[str]:
    """Attention over an encoder's keys does not list them among its inputs, so it may depend on anything."""
    is_known = origin and (origin.op != "attention" or any(name.endswith("_keys") for name in origin.inputs))
    return origin.inputs if origin and is_known else earlier


def _are_alike(name: str, first: Recording, second: Recording) -> bool:
    """In two different graphs, ops without names of their own may have the same name by chance."""
    return "/" not in name or first.values[name].shape == second.values[name].shape


def _rounding(name: str, first: Recording, second: Recording, *, inputs_differ: bool) -> float:
    """How far one op's results may differ if both sides are right."""
    a, b = (side.origins.get(name, Origin("", (), "", ())) for side in (first, second))
    types, op = [TensorType.named(each) for each in (*a.types, *b.types)], a.op or b.op
    is_same = (first.engine, a.op, a.device, list(a.types)) == (second.engine, b.op, b.device, list(b.types))
    if is_same and not inputs_differ:
        return 0
    # A cache and a quantized product round what they read, and the least difference can tip that.
    is_tipped = inputs_differ or list(a.types) != list(b.types)
    if op == "attention":
        return max([_ORDER_OF_SUMS, *(_type_rounding(each) for each in types if is_tipped)])
    stored = [_type_rounding(each) for each in types if list(a.types) != list(b.types)]
    rounded = [_ACTIVATION_ROUNDING for each in types if is_tipped and each.block_size > 1 and op.endswith("matmul")]
    return max([_ORDER_OF_SUMS, *stored, *rounded])


def _stored_rounding(values: NDArray[Any]) -> float:
    return _FLOAT_ROUNDING["F16"] if values.dtype == np.float16 else 0


def _type_rounding(kind: TensorType) -> float:
    return _FLOAT_ROUNDING.get(kind.name, 2.0 ** (1 - 8 * kind.block_bytes / kind.block_size))
