"""Turning a tensor's values into another type."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Backend, can_quantize
from pyllm.errors import ModelFileError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.tensor_types import TensorType

# A call of the core cannot be interrupted, and this many values take it a second or two at most.
_VALUES_AT_ONCE = 1 << 23


def can_write(kind: TensorType) -> bool:
    return kind.name in ("F32", "F16", "BF16") or can_quantize(kind.code)


def encode_rows(
    backend: Backend,
    rows: NDArray[np.uint8],
    source: TensorType,
    target: TensorType,
    importance: NDArray[np.float32] | None = None,
) -> NDArray[np.uint8]:
    columns = rows.shape[-1] // source.block_bytes * source.block_size
    # At 8 bits, a search has next to nothing to gain unless some columns matter more.
    if target.block_size == 1 or (target.name == "Q8_0" and importance is None):
        return backend.convert(rows, source.code, target.code, columns)
    searcher = Backend(threads=backend.threads) if backend.name == "reference" else backend
    return searcher.quantize(rows, source.code, target.code, columns, importance)


def encode_tensor(
    backend: Backend,
    tensor: StoredTensor,
    data: NDArray[np.uint8],
    target: TensorType,
    importance: NDArray[np.float32] | None = None,
    after_rows: Callable[[NDArray[np.uint8]], None] = lambda _: None,
) -> NDArray[np.uint8]:
    """The tensor's `data` in the target type. `importance` is [matrices, columns]. `after_rows` sees each part."""
    matrices = data.reshape(math.prod(tensor.shape[:-2]), -1, data.shape[-1])
    result = np.empty((*matrices.shape[:2], target.row_bytes(tensor.shape[-1])), np.uint8)
    step = max(_VALUES_AT_ONCE // tensor.shape[-1], 1)
    for index, matrix in enumerate(matrices):
        for first in range(0, len(matrix), step):
            rows, weights = matrix[first : first + step], None if importance is None else importance[index]
            result[index, first : first + step] = encode_rows(backend, rows, tensor.type, target, weights)
            after_rows(rows)
    return result


def require_finite(backend: Backend, tensor: StoredTensor, data: NDArray[np.uint8]) -> None:
    if (row := backend.find_non_finite_row(data, tensor.type.code, tensor.shape[-1])) is not None:
        raise ModelFileError(f"tensor {tensor.name!r} holds a NaN or an infinity, in row {row}")
