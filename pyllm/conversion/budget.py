"""Chooses each matrix's type so that a model fits a size with the least damage."""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend
from pyllm.formats import F32, StoredTensor, TensorType
from pyllm.formats.encoding import encode_rows, require_finite
from pyllm.formats.gguf_writer import padded
from pyllm.formats.mixes import Role, block_of, is_expert, role_of

_LARGE_TYPES = ["IQ2_S", "Q2_K", "IQ3_S", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0"]
_SMALL_TYPES = ["IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
_SAMPLE_VALUES, _SAMPLE_MATRICES = 1 << 16, 8

# The divergence that each role causes for the same relative error, with importance and without.
# docs/quantizing.md has the method.
_HARM = {
    Role.VALUES: (2.0, 5.0),
    Role.KEYS: (2.0, 1.1),
    Role.QUERIES: (1.5, 1.2),
    Role.MIXED: (1.5, 1.6),
    Role.UP: (3.0, 3.0),
    Role.DOWN: (4.0, 4.0),
    Role.OUTPUT: (20.0, 4.5),
    Role.TABLE: (1.0, 1.0),
}
_OF_EXPERTS, _OF_OUTER_BLOCKS, _OUTER_BLOCKS = 0.6, 1.8, 2


class Option(NamedTuple):
    nbytes: int
    harm: float
    type: TensorType


def candidates(matrix: StoredTensor, two_bits: bool) -> list[TensorType]:
    """From the smallest up."""
    columns = matrix.shape[-1]
    names = [] if columns % 32 else _SMALL_TYPES if columns % 256 else _LARGE_TYPES
    kinds = [
        kind for kind in map(TensorType.named, names) if (two_bits or kind.bits > 3) and kind.bits < matrix.type.bits
    ]
    return [*kinds, matrix.type]


def stored_bytes(matrix: StoredTensor, kind: TensorType) -> int:
    return padded(math.prod(matrix.shape[:-1]) * kind.row_bytes(matrix.shape[-1]))


def measure(
    backend: Backend, matrix: StoredTensor, kinds: Sequence[TensorType], importance: NDArray[np.float32] | None
) -> list[float]:
    """For each type, the squared error of the matrix's results over their square, on a sample of its rows."""
    data, columns = matrix.read(), matrix.shape[-1]
    require_finite(backend, matrix, data)
    stack = data.reshape(-1, *data.shape[-2:])
    members = _spread(len(stack), _SAMPLE_MATRICES)
    errors, power = np.zeros(len(kinds)), 0.0

    def values_of(rows: NDArray[np.uint8], kind: TensorType) -> NDArray[np.float64]:
        return backend.convert(rows, kind.code, F32.code, columns).view(np.float32).astype(np.float64)

    for member in members:
        rows = stack[member, _spread(stack.shape[1], _SAMPLE_VALUES // columns // len(members) + 1)]
        own = None if importance is None else importance[member]
        weights = own / own.mean() if own is not None and own.any() else 1.0
        values = values_of(rows, matrix.type)
        power += (weights * values**2).sum()
        for index, kind in enumerate(kinds):
            if kind != matrix.type:
                rounded = values_of(encode_rows(backend, rows, matrix.type, kind, own), kind)
                errors[index] += (weights * (rounded - values) ** 2).sum()
    matrix.release()
    return [float(error) / (power or 1) if np.isfinite(error) else math.inf for error in errors]


def harm_of(name: str, names: Collection[str], blocks: int, has_importance: bool) -> float:
    """The divergence that a matrix causes, for each unit of what `measure` gives."""
    harm = _HARM[role_of(name, names)][not has_importance] * (_OF_EXPERTS if is_expert(name) else 1)
    if (block := block_of(name)) is None:
        return harm
    # The blocks together do as much harm in a deep model as in a shallow one.
    return harm / blocks * (1 if _OUTER_BLOCKS <= block < blocks - _OUTER_BLOCKS else _OF_OUTER_BLOCKS)


def allocate(options: Mapping[str, Sequence[Option]], budget: int) -> dict[str, TensorType]:
    """From the smallest types, takes the step that removes the most harm for its bytes, until none fits."""
    chosen = {name: min(each, key=lambda option: option[:2]) for name, each in options.items()}
    budget -= sum(option.nbytes for option in chosen.values())
    steps: list[tuple[float, int, str, Option]] = []
    order: Callable[[], int] = itertools.count().__next__

    def offer(name: str) -> None:
        now = chosen[name]
        better = [each for each in options[name] if 0 < each.nbytes - now.nbytes <= budget and each.harm < now.harm]
        if rates := [((each.harm - now.harm) / (each.nbytes - now.nbytes), order(), name, each) for each in better]:
            heapq.heappush(steps, min(rates))

    for name in options:
        offer(name)
    while steps:
        *_, name, option = heapq.heappop(steps)
        if (cost := option.nbytes - chosen[name].nbytes) <= budget:
            chosen[name], budget = option, budget - cost
        offer(name)
    return {name: option.type for name, option in chosen.items()}


def _spread(length: int, most: int) -> NDArray[np.intp]:
    count = min(length, most)
    return (2 * np.arange(count) + 1) * length // (2 * count)
