"""The encoders that search. The gguf package reads what they write."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import quants

from pyllm import _graph as ops
from pyllm.errors import ArgumentError, UnsupportedError
from tests.core.harness import TUNED, get_backend, normal
from tests.core.matrices import Matrix, block_size, each_of

# The mean squared error that llama.cpp's encoders (b9222) make on normal values.
LLAMA_CPP_ERRORS = {
    Type.Q8_0: 2.833e-5,
    Type.Q4_0: 0.007314,
    Type.Q4_1: 0.006039,
    Type.Q5_0: 0.001802,
    Type.Q5_1: 0.001421,
    Type.IQ4_NL: 0.005712,
    Type.Q2_K: 0.08795,
    Type.Q3_K: 0.02246,
    Type.Q4_K: 0.005035,
    Type.Q5_K: 0.001288,
    Type.Q6_K: 0.0003089,
    Type.IQ4_XS: 0.0058,
    Type.IQ2_S: 0.06995,
    Type.IQ3_S: 0.02757,
}
WRITTEN = list(LLAMA_CPP_ERRORS)


def encode(values, kind, importance=None, name=None, threads=2):
    data = np.ascontiguousarray(values, np.float32).view(np.uint8)
    return get_backend(name, threads).quantize(data, Type.F32, kind, values.shape[-1], importance)


def errors(values, kind, importance=None):
    return (quants.dequantize(encode(values, kind, importance), kind) - values) ** 2


def test_the_tests_cover_every_encoder():
    assert {kind for kind in range(-1, 256) if ops.can_quantize(kind)} == set(WRITTEN)


@each_of(WRITTEN)
@pytest.mark.parametrize("scale", [0.02, 30])
def test_the_error_is_below_that_of_llama_cpp(kind, scale):
    values = normal(np.random.default_rng(0), 64, 1024) * scale
    assert errors(values, kind).mean() / scale**2 < LLAMA_CPP_ERRORS[kind]


@each_of(WRITTEN)
def test_important_columns_get_less_error(kind):
    random = np.random.default_rng(1)
    values, importance = normal(random, 32, 768), random.lognormal(0, 2, 768).astype(np.float32)
    assert (errors(values, kind, importance) @ importance).sum() < 0.8 * (errors(values, kind) @ importance).sum()
    for scale in 2.0**-100, 2.0**100:
        np.testing.assert_array_equal(
            encode(values, kind, importance * np.float32(scale)), encode(values, kind, importance)
        )
    np.testing.assert_array_equal(encode(values, kind, 0 * importance), encode(values, kind))


@each_of(WRITTEN)
def test_the_bytes_depend_on_the_block_and_its_importance_alone(kind):
    random, columns = np.random.default_rng(2), 3 * block_size(kind)
    values, importance = normal(random, 7 + 4096 // columns, columns) ** 3, random.random(columns, np.float32)
    expected = encode(values, kind, importance)
    for name in TUNED:
        np.testing.assert_array_equal(encode(values, kind, importance, name, threads=3), expected, name)
    np.testing.assert_array_equal(encode(values[-2:], kind, importance, threads=1), expected[-2:])


@each_of(WRITTEN)
def test_odd_rows_stay_finite_and_near(kind):
    noise = normal(np.random.default_rng(3), 512)
    spike, half = np.eye(512)[7] * 5, np.where(np.arange(512) % 64 < 32, noise, 0)
    rows = np.float32([np.ones(512), -np.ones(512), np.abs(noise), -np.abs(noise), noise + 8, spike, -spike, half])
    relative = errors(rows, kind).sum(axis=1) / (rows**2).sum(axis=1)
    # A codebook of magnitudes has no zero to put beside a spike.
    assert (relative < (0.5 if kind in (Type.IQ2_S, Type.IQ3_S) else 2 * LLAMA_CPP_ERRORS[kind])).all(), relative
    tiny = np.float32([0 * noise, 1e-12 * noise, 1e-25 * noise, 1e-42 * noise])
    assert not quants.dequantize(encode(tiny, kind), kind).any()


@each_of(WRITTEN)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 1e12, -1e30])
def test_what_cannot_be_held_is_not_hidden(kind, poison):
    values = normal(np.random.default_rng(4), 3, 256)
    values[1, 45] = poison
    assert get_backend(None).find_non_finite_row(encode(values, kind), kind, 256) == 1


def test_floats_round_to_the_nearest_and_ties_to_even():
    bits = np.random.default_rng(5).integers(0, 2**32, (64, 256), np.uint32)
    bits[::2] &= 0xFFFF8000
    bits[1::4] &= 0xFFFFF000
    values = np.nan_to_num(bits.view(np.float32), nan=0)
    for kind in Type.F16, Type.BF16:
        actual = get_backend(None).convert(values.view(np.uint8), Type.F32, kind, 256)
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(actual, quants.quantize(values, kind).view(np.uint8))
        nan = get_backend(None).convert(np.uint32([0x7F800001]).view(np.uint8), Type.F32, kind, 1)
        assert np.isnan(Matrix(kind, nan).values).all()


def test_refusals():
    values = np.ones((2, 256), np.float32)
    with pytest.raises(UnsupportedError, match="no encoder for IQ1_S"):
        encode(values, Type.IQ1_S)
    with pytest.raises(UnsupportedError, match="only rounds"):
        encode(values, Type.Q4_K, name="reference", threads=1)
    with pytest.raises(ArgumentError, match="one number for each column"):
        encode(values, Type.Q4_K, np.ones(255, np.float32))
    for bad in -1, np.nan, np.inf:
        with pytest.raises(ArgumentError, match="column 3 is negative or not finite"):
            encode(values, Type.Q4_K, np.float32(np.where(np.arange(256) == 3, bad, 1)))
