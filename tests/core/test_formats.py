"""Decoding and encoding weights, against the gguf package and NumPy."""

import functools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import quants

from pyllm import _graph as ops
from tests.core.harness import assert_same_bits, assert_within, each_backend, evaluate, get_backend, normal
from tests.core.matrices import (
    HALF_OFFSETS,
    QUANTIZED_TYPES,
    SIZES,
    TYPES,
    Matrix,
    block_size,
    each_of,
    factor_count,
    from_blocks,
    random_matrix,
)

ALL_HALVES = np.arange(65536, dtype=np.uint16).view(np.float16)
FINITE_HALVES = ALL_HALVES[np.isfinite(ALL_HALVES)]


def convert(matrix, kind, threads=3):
    return get_backend(None, threads).convert(matrix.data, matrix.kind, kind, matrix.shape[-1])


def test_the_tests_cover_every_supported_type():
    assert {kind for kind in range(-1, 256) if ops.supports_type(kind)} == set(TYPES)


@each_of(QUANTIZED_TYPES)
def test_random_blocks_decode_to_the_same_values(kind):
    random = np.random.default_rng(1)
    blocks = random.integers(0, 256, (301, 3, SIZES[kind][1]), np.uint8)
    matrix = from_blocks(kind, blocks, random.choice(FINITE_HALVES, (301, 3, factor_count(kind))))
    assert_within(convert(matrix, Type.F32).view(np.float32), matrix.values, 0)


def test_every_nvfp4_factor():
    blocks = np.random.default_rng(1).integers(0, 256, (64, 36), np.uint8)
    blocks[:, :4] = np.arange(256).reshape(64, 4)
    matrix = Matrix(Type.NVFP4, blocks)
    assert_within(convert(matrix, Type.F32).view(np.float32), matrix.values, 0)


@each_backend
def test_every_mxfp4_code_with_every_exponent(name):
    # The last four exponents, of weights beyond 1e37, count as not finite.
    blocks = np.empty((256, 17), np.uint8)
    blocks[:, 0], blocks[:, 1:] = range(256), np.arange(16) + 16 * np.arange(16)[::-1]
    assert get_backend(name).find_non_finite_row(blocks, Type.MXFP4, 32) == 252
    matrix = Matrix(Type.MXFP4, blocks[:252])
    assert_within(convert(matrix, Type.F32).view(np.float32), matrix.values, 0)
    matrix = Matrix(Type.MXFP4, blocks[:244])  # a product sums 8-bit activations before it scales them
    assert_within(evaluate(name, ops.matmul, matrix, 127 * np.eye(32, dtype=np.float32)), 127 * matrix.values.T, 0)


@each_backend
@each_of(TYPES)
@pytest.mark.parametrize("packed", [True, False])
def test_gather_gives_the_same_values(name, kind, packed):
    random = np.random.default_rng(2)
    for columns in block_size(kind), 512 + block_size(kind):
        table, ids = random_matrix(random, kind, 67, columns), random.permutation(67).astype(np.int32)
        assert_within(evaluate(name, ops.gather, table, ids, packed=packed), table.values[ids], 0, columns)


def test_every_half_and_bfloat_decodes():
    data = ALL_HALVES.view(np.uint8)[None]
    halves, bfloats = (convert(Matrix(kind, data), Type.F32)[0].view(np.float32) for kind in (Type.F16, Type.BF16))
    numbers = ~np.isnan(ALL_HALVES)
    assert_same_bits(halves[numbers], ALL_HALVES[numbers].astype(np.float32))
    assert np.isnan(halves[~numbers]).all()
    assert_same_bits(bfloats, np.arange(65536, dtype=np.uint32) << 16)


@each_backend
def test_products_read_every_half(name):
    matrix = Matrix(Type.F16, ALL_HALVES.view(np.uint8).reshape(-1, 2))
    pairs = Matrix(Type.F16, np.pad(matrix.data, [(0, 0), (2, 0)]))
    with np.errstate(invalid="ignore"):
        expected = ALL_HALVES.astype(np.float32)[None]
    for weights in matrix, pairs:
        assert_within(evaluate(name, ops.matmul, weights, np.ones((1, weights.shape[1]), np.float32)), expected, 0)


@each_backend
def test_a_cache_rounds_to_the_nearest_half_and_ties_to_even(name):
    ordered = np.sort(FINITE_HALVES.astype(np.float32))
    ties = (ordered[1:] + ordered[:-1]) / 2
    edges = np.float32([65519, 65520, 1e5, 3e38, np.inf, 1e-10, 1e-45])
    floats = np.concatenate([ordered, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), edges, -edges])
    values = np.resize(floats, (len(floats) // 999 + 1, 1, 999))
    zeros = np.zeros((len(values), 1, 1), np.float32)
    own_value = functools.partial(ops.attention, scale=1, window=1)
    actual = evaluate(name, own_value, zeros, zeros, values, cache_type=Type.F16)
    assert_within(actual, values.clip(-65504, 65504).astype(np.float16), 0)


@each_of([Type.Q8_0, Type.Q4_0])
def test_encoders_give_the_same_bytes(kind):
    random = np.random.default_rng(3)
    values = normal(random, 500, 96) * np.geomspace(1e-12, 1e4, 500, dtype=np.float32)[:, None]
    values[0] = 0
    values[1:40] = random.integers(-254, 255, (39, 96)) / 2  # ties between two codes, in Q8_0
    values[1:40, ::32] = 127
    values[40:80] = random.integers(-16, 17, (40, 96)) / 2  # and in Q4_0, with extremes of both signs
    for threads in 1, 3:
        actual = convert(Matrix(Type.F32, values.view(np.uint8)), kind, threads)
        np.testing.assert_array_equal(actual, quants.quantize(values, kind), strict=True)


@each_of(TYPES)
def test_any_type_converts_through_its_values(kind):
    matrix = random_matrix(np.random.default_rng(4), kind, 37, 256)
    np.testing.assert_array_equal(convert(matrix, Type.Q8_0), quants.quantize(matrix.values, Type.Q8_0))


@each_of([Type.Q8_0, Type.Q4_0])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 1e30])
def test_encoders_do_not_hide_what_they_cannot_hold(kind, poison):
    values = np.ones((3, 64), np.float32)
    values[1, 45] = poison
    assert get_backend(None).find_non_finite_row(convert(Matrix(Type.F32, values.view(np.uint8)), kind), kind, 64) == 1


@each_of([kind for kind in TYPES if kind != Type.NVFP4])  # All of its bytes are finite.
@pytest.mark.parametrize("poison", [np.nan, -np.inf])
def test_the_first_non_finite_row_is_found(kind, poison):
    matrix, backend = random_matrix(np.random.default_rng(5), kind, 101, 768), get_backend(None, 3)
    assert backend.find_non_finite_row(matrix.data, kind, 768) is None
    poison_kind = Type.F16 if kind in QUANTIZED_TYPES else kind
    poison_bytes = quants.quantize(np.float32([poison]), poison_kind).view(np.uint8)
    if kind == Type.MXFP4:
        poison_bytes = [0xFF]
    for row, block in (100, -1), (57, 1), (56, -1), (0, 0):
        own = matrix.data[row].reshape(-1, SIZES[kind][1])[block]
        if kind == Type.IQ1_M:
            from_blocks(kind, own[None], poison)
        else:
            own[(HALF_OFFSETS.get(kind) or [0])[block and -1] :][: len(poison_bytes)] = poison_bytes
        assert backend.find_non_finite_row(matrix.data, kind, 768) == row
