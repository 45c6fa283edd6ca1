"""Quantized safetensors, which hold a matrix as two tensors: its codes and their scales."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import ModelFileError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.metadata import Metadata
from pyllm.formats.safetensors import U8
from pyllm.formats.tensor_types import BF16, TensorType
from pyllm.formats.transforms import misshapen, releasing

_MXFP4 = TensorType.named("MXFP4")
_FP8 = TensorType.named("F8_E4M3")


def joined(sources: Mapping[str, StoredTensor], quantization: Metadata) -> dict[str, StoredTensor]:
    """The tensors with each matrix in one piece, under the name of its codes. `quantization` is config.json's."""
    tensors = dict(sources)
    method = quantization.get("quant_method")

    def scales_of(name: str, scales: str) -> StoredTensor:
        if scales not in tensors:
            raise ModelFileError(f"tensor {name!r} lacks its scales, {scales!r}")
        return tensors.pop(scales)

    for name, tensor in sources.items():
        if method == "mxfp4" and name.endswith("_blocks"):
            tensors[name] = _mxfp4(tensor, scales_of(name, name.removesuffix("blocks") + "scales"))
        elif method == "fp8" and tensor.type == _FP8:
            tensors[name] = _fp8(tensor, scales_of(name, name + "_scale_inv"), quantization)
            # Activations are not rounded to FP8, so they need no scale.
            tensors.pop(name.removesuffix(".weight") + ".activation_scale", None)
    return tensors


def with_fp8_widened(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """GGUF's FP8 matrices as BF16, which holds their values exactly. Their scales are tensors of their own."""

    def widened(codes: StoredTensor) -> StoredTensor:
        def load() -> NDArray[np.uint8]:
            bits: NDArray[np.uint16] = _bfloat16_bits(_fp8_values()).astype("<u2")[codes.read()]
            return bits.view(np.uint8)

        return replace(codes, type=BF16, load=load)

    return {name: widened(tensor) if tensor.type == _FP8 else tensor for name, tensor in tensors.items()}


def _mxfp4(blocks: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """Only bits move: here a byte holds elements 2i and 2i + 1 of a block, and in GGUF i and i + 16."""
    if (blocks.type, scales.type, blocks.shape) != (U8, U8, (*scales.shape, 16)):
        raise misshapen(blocks, f"is not 16 bytes for each of its scales, {scales.type} {scales.shape}")

    def load() -> NDArray[np.uint8]:
        data = np.empty((*scales.shape, _MXFP4.block_bytes), np.uint8)
        data[..., 0] = scales.read()
        # An expert at a time, which keeps the temporaries small.
        for result, codes in zip(data, blocks.read(), strict=True):
            first, second = codes[..., :8], codes[..., 8:]
            result[..., 1::2] = first & 0x0F | second << 4
            result[..., 2::2] = first >> 4 | second & 0xF0
        return data

    shape = (*scales.shape[:-1], scales.shape[-1] * _MXFP4.block_size)
    return StoredTensor(blocks.name, _MXFP4, shape, load, releasing(blocks, scales))


def _fp8(codes: StoredTensor, scales: StoredTensor, quantization: Metadata) -> StoredTensor:
    """BF16 values, from a scale for each tile of a matrix or one for all of it."""
    if len(codes.shape) < 2 or not codes.nbytes:
        raise misshapen(codes, "is not a matrix")
    *stack, rows, columns = codes.shape
    tile = quantization.array("weight_block_size", np.array([rows, columns]))
    if tile.shape != (2,) or tile.dtype.kind != "i" or tile.min() < 1:
        raise quantization.invalid("weight_block_size", "two positive integers")
    height, width = tile.tolist()
    grid = (*stack, math.ceil(rows / height), math.ceil(columns / width))
    if [size for size in scales.shape if size != 1] != [size for size in grid if size != 1]:
        raise misshapen(scales, f"is not a scale for each tile of {height} by {width} in {codes.shape}")

    def load() -> NDArray[np.uint8]:
        values, source, factors = _fp8_values(), codes.read(), scales.to_float32().reshape(grid)
        data = np.empty(codes.shape, "<u2")
        tile_of_column = np.arange(columns) // width
        for *matrix, band in np.ndindex(grid[:-1]):
            where = (*matrix, slice(band * height, (band + 1) * height))
            data[where] = _bfloat16_bits(values[source[where]] * factors[(*matrix, band)][tile_of_column])
        return data.view(np.uint8)

    return replace(codes, type=BF16, load=load, release=releasing(codes, scales))


def _fp8_values() -> NDArray[np.float32]:
    """What each E4M3 code stands for. The format has no infinities, and one NaN of each sign."""
    exponent, fraction = np.divmod(np.arange(128), 8)
    values = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


def _bfloat16_bits(values: NDArray[np.float32]) -> NDArray[np.uint32]:
    """Rounds to the nearest, and ties to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint32, copy=False)
