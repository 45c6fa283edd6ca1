"""Attention over Q8_0 and Q4_0 against attention over the floats that the `gguf` package makes of the same blocks."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from pyllm.errors import ArgumentError
from tests.core.harness import EPSILON, Program, assert_same_bits, assert_within, each_backend, evaluate, normal

PAIRS = [
    (Type.Q8_0, Type.Q8_0),
    (Type.Q4_0, Type.Q4_0),
    (Type.Q8_0, Type.Q4_0),
    (Type.F16, Type.Q8_0),
    (Type.Q4_0, Type.F32),
]
each_pair = pytest.mark.parametrize("types", PAIRS, ids=lambda pair: "/".join(kind.name for kind in pair))


def rounded(values, kind):
    """A head's last block is filled up with zeros."""
    size = values.shape[-1]
    padded = np.pad(values, [(0, 0), (0, 0), (0, -size % 32)])
    return np.ascontiguousarray(gguf.dequantize(gguf.quantize(padded, kind), kind)[..., :size], np.float32)


def check(name, function, queries, cached, types):
    floats = [rounded(values, kind) for values, kind in zip(cached, types, strict=False)]
    expected = evaluate("reference", function, queries, *floats)
    program = Program(name, function, queries, *cached, cache_type=types, threads=2)
    actual = program.run()
    assert_within(actual, expected, 4 * EPSILON * np.abs(floats[-1]).max(), name)
    assert_same_bits(program.run_in_chunks([1, 1, 61, 3, 29]), actual, name)
    if name != "cuda":
        assert_same_bits(actual, evaluate(name, function, queries, *floats), name)


@each_backend
@each_pair
@pytest.mark.parametrize(
    ("tokens", "group", "key_size", "value_size", "window"),
    [(270, 1, 64, 64, 0), (70, 4, 128, 96, 0), (67, 3, 40, 17, 0), (20, 17, 3, 160, 0), (300, 2, 32, 32, 70)],
)
def test_attention(name, types, tokens, group, key_size, value_size, window):
    random, heads = np.random.default_rng(tokens), 1 + (tokens < 100)
    queries = normal(random, tokens, heads * group, key_size)
    cached = normal(random, tokens, heads, key_size), normal(random, tokens, heads, value_size)
    check(name, lambda *x: ops.attention(*x, scale=key_size**-0.5, window=window), queries, cached, types)


@each_backend
@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize(("heads", "size", "value_size"), [(16, 96, 64), (3, 50, 37)])
def test_latent_attention(name, kind, heads, size, value_size):
    def function(queries, latents):
        return ops.attend(queries, ops.remember(latents, value_size=value_size), scale=size**-0.5)

    random = np.random.default_rng(size)
    check(name, function, normal(random, 140, heads, size), [normal(random, 140, 1, size)], (kind, kind))
    with pytest.raises(ArgumentError, match="the keys are the values"):
        Program(name, function, normal(random, 1, 1, size), normal(random, 1, 1, size), cache_type=(kind, Type.F16))


@each_backend
@each_pair
def test_extreme_values_stay_finite_and_spoil_no_earlier_token(name, types):
    random = np.random.default_rng(0)
    queries, keys, values = (normal(random, 70, 1, 32) for _ in range(3))
    program = Program(name, lambda *x: ops.attention(*x, scale=1e-3), queries, keys, values, cache_type=types)
    before = program.run()
    keys[40], values[40], keys[50, 0, 3], values[51, 0, 3], values[60, 0, 0] = 0, 0, 1e9, -1e9, np.nan
    after = program.run()
    assert_same_bits(after[:40], before[:40])
    assert np.isfinite(after[:60]).all() and np.isnan(after[60:, 0, 0]).all()


def test_the_sizes_are_those_of_the_blocks():
    def page_bytes(types):
        x = np.zeros((1, 2, 64), np.float32)
        return Program("portable", lambda x: ops.attention(x, x, x, scale=1), x, cache_type=types).cache.bytes_for(1)

    assert [page_bytes(types) // (64 * 2 * 2) for types in PAIRS] == [34 + 34, 18 + 18, 34 + 18, 64 + 34, 18 + 128]
