"""Weights of every type, made of random bytes, with the values that the gguf package reads in them."""

import functools

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from pyllm._graph import CPU, Weight

# Where a block has its 16-bit floats. All of its other bits are codes and integer scales.
HALF_OFFSETS = {
    Type.Q8_0: [0],
    Type.Q4_0: [0],
    Type.Q4_1: [0, 2],
    Type.Q5_0: [0],
    Type.Q5_1: [0, 2],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.MXFP4: [],  # its first byte is an exponent
}
FLOAT_TYPES = [Type.F32, Type.F16, Type.BF16]
QUANTIZED_TYPES = list(HALF_OFFSETS)
TYPES = FLOAT_TYPES + QUANTIZED_TYPES


def each_of(types):
    return pytest.mark.parametrize("kind", types, ids=lambda kind: kind.name)


def block_size(kind):
    return GGML_QUANT_SIZES[kind][0]


def factor_count(kind):
    return len(HALF_OFFSETS[kind]) or 1


class Matrix:
    """A matrix or a stack of them. `data` is bytes, with one row of the matrix along its last axis."""

    def __init__(self, kind, data):
        self.kind, self.data = kind, data
        self.shape = quants.quant_shape_from_byte_shape(data.shape, kind)

    @functools.cached_property
    def values(self):
        return quants.dequantize(self.data, self.kind)

    def weight(self, backend=None, device=CPU):
        """Packed for `backend`, or else borrowed."""
        weight = Weight(self.kind, self.shape)
        weight.place(device)
        if backend:
            weight.pack(backend, self.data)
        else:
            weight.borrow(self.data)
        return weight


def from_blocks(kind, blocks, halves):
    """`blocks` is [..., blocks, bytes], and `halves` gives the 16-bit floats to write into them, or their exponents."""
    halves = np.broadcast_to(halves, (*blocks.shape[:-1], factor_count(kind))).astype(np.float16, order="C")
    if kind == Type.MXFP4:
        blocks[..., :1] = np.frexp(halves)[1] + 127
    else:
        blocks[..., [offset + byte for offset in HALF_OFFSETS[kind] for byte in (0, 1)]] = halves.view(np.uint8)
    return Matrix(kind, blocks.reshape(*blocks.shape[:-2], -1))


def random_matrix(random, kind, *shape):
    if kind in FLOAT_TYPES:
        return Matrix(kind, quants.quantize(random.standard_normal(shape, np.float32), kind).view(np.uint8))
    size, block_bytes = GGML_QUANT_SIZES[kind]
    grid = (*shape[:-1], shape[-1] // size)
    halves_shape = (*grid, factor_count(kind))
    halves = random.uniform(0.5, 1, halves_shape) * random.choice([-1, 1], halves_shape) / size
    if kind == Type.MXFP4:
        halves *= random.choice([0.5, 1, 2], halves_shape)
    return from_blocks(kind, random.integers(0, 256, (*grid, block_bytes), np.uint8), halves)
