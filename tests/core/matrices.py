"""Weights of every type, made of random bytes, with the values that the gguf package reads in them."""

import enum
import functools

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from pyllm._graph import CPU, Weight

# The gguf package cannot read these two, so `Matrix` does.
Later = enum.IntEnum("Later", {"Q1_0": 41, "Q2_0": 42})
SIZES = GGML_QUANT_SIZES | {Later.Q1_0: (128, 18), Later.Q2_0: (64, 18)}

_FIRST = "Q8_0 Q4_0 Q5_0 IQ4_NL IQ4_XS IQ1_S IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"
# Where a block has its 16-bit floats. All of its other bits are codes and integer scales.
HALF_OFFSETS = {
    **{Type[name]: [0] for name in _FIRST.split()},
    **{kind: [0] for kind in Later},
    **{kind: [0, 2] for kind in (Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K)},
    **{kind: [SIZES[kind][1] - 2] for kind in (Type.Q3_K, Type.Q6_K, Type.TQ1_0, Type.TQ2_0)},
    Type.Q2_K: [80, 82],
    Type.MXFP4: [],  # its first byte is an exponent
    Type.NVFP4: [],  # its first four are 8-bit floats
    Type.IQ1_M: [],  # its float is in the top nibbles of its last four pairs of bytes
}
FLOAT_TYPES = [Type.F32, Type.F16, Type.BF16]
QUANTIZED_TYPES = list(HALF_OFFSETS)
TYPES = FLOAT_TYPES + QUANTIZED_TYPES


def each_of(types):
    return pytest.mark.parametrize("kind", types, ids=lambda kind: kind.name)


def block_size(kind):
    return SIZES[kind][0]


def factor_count(kind):
    return 4 if kind == Type.NVFP4 else len(HALF_OFFSETS[kind]) or 1


class Matrix:
    """A matrix or a stack of them. `data` is bytes, with one row of the matrix along its last axis."""

    def __init__(self, kind, data):
        self.kind, self.data = kind, data
        self.shape = (*data.shape[:-1], data.shape[-1] // SIZES[kind][1] * block_size(kind))

    @functools.cached_property
    def values(self):
        if self.kind not in list(Later):
            return quants.dequantize(self.data, self.kind)
        blocks = self.data.reshape(-1, 18)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        levels = 2 * bits - 1 if self.kind == Later.Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        return (blocks[:, :2].view(np.float16) * levels).reshape(self.shape)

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
    elif kind == Type.NVFP4:
        blocks[..., :4] = quants.NVFP4.fp32_to_ue4m3(np.abs(halves).astype(np.float32))
    elif kind == Type.IQ1_M:
        blocks[..., 49::2] = blocks[..., 49::2] & 0x0F | (halves.view(np.uint16) >> [0, 4, 8, 12] & 0xF) << 4
    else:
        blocks[..., [offset + byte for offset in HALF_OFFSETS[kind] for byte in (0, 1)]] = halves.view(np.uint8)
    return Matrix(kind, blocks.reshape(*blocks.shape[:-2], -1))


def random_matrix(random, kind, *shape):
    if kind in FLOAT_TYPES:
        return Matrix(kind, quants.quantize(random.standard_normal(shape, np.float32), kind).view(np.uint8))
    size, block_bytes = SIZES[kind]
    grid = (*shape[:-1], shape[-1] // size)
    halves_shape = (*grid, factor_count(kind))
    halves = random.uniform(0.5, 1, halves_shape) * random.choice([-1, 1], halves_shape) / size
    if kind == Type.MXFP4:
        halves *= random.choice([0.5, 1, 2], halves_shape)
    return from_blocks(kind, random.integers(0, 256, (*grid, block_bytes), np.uint8), halves)
