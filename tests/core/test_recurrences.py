"""The ops that carry a state from token to token, against NumPy, and their bits however a sequence is split."""

import numpy as np
import pytest

from pyllm import _graph as ops
from tests.core.definitions import define
from tests.core.harness import EPSILON, Program, assert_same_bits, assert_within, each_backend, normal

TOKENS = 41


def uniform(random, low, high, *shape):
    return random.uniform(low, high, shape).astype(np.float32)


def check(name, function, arrays, roundings):
    """A state holds the errors of the tokens that it has not yet forgotten, so the bound is by the largest result."""
    (expected,) = define(function, *arrays)
    program = Program(name, lambda *tensors: function(ops, *tensors), *arrays)
    actual = program.run()
    assert_within(actual, expected, roundings * EPSILON * np.abs(expected).max())

    program = Program(name, lambda *tensors: function(ops, *tensors), *arrays, threads=3, fuse=False)
    program.run_on(*(np.full_like(array, np.nan) for array in arrays))  # the next sequence reuses its memory
    assert_same_bits(program.run_in_chunks([1, 1, 2, 17]), actual, "in chunks")
    # Three sequences that have come more and less far, and between them one of NaNs.
    spans, sequences = [(20, 21), (0, 9), (0, 4), (3, 25)], [program.new_sequence() for _ in range(4)]
    program.append(sequences[0], 0, 20)
    program.append(sequences[3], 0, 3)
    rows = np.concatenate([np.arange(*span) for span in spans])
    inputs = [array[rows] for array in arrays]
    inputs[0][10:14] = np.nan
    together = program.step(sequences, [stop - start for start, stop in spans], inputs)
    assert_same_bits(np.delete(together, np.s_[10:14], 0), np.delete(actual[rows], np.s_[10:14], 0), "together")
    assert_same_bits(program.append(sequences[3], 25, TOKENS), actual[25:], "afterwards")


@each_backend
@pytest.mark.parametrize("before", [1, 3, 16, 50])
@pytest.mark.parametrize("shape", [(), (17,), (2, 3, 5)], ids=str)
def test_neighbours(name, before, shape):
    x = normal(np.random.default_rng(before), TOKENS, *shape)
    check(name, lambda ops, x: ops.neighbours(x, before), [x], 0)


@each_backend
@pytest.mark.parametrize(("size", "channels"), [(1, 1), (16, 31), (3, 32), (17, 33), (128, 7), (16, 200)])
def test_ssm_scan(name, size, channels):
    random = np.random.default_rng(channels)
    rates, step = -np.exp(uniform(random, -2, 6, size, channels)), uniform(random, 0, 1, TOKENS, channels)
    step[5], step[30] = 0, 4  # a state that stays as it is, and one that is mostly forgotten
    arrays = [normal(random, TOKENS, channels), step, normal(random, TOKENS, size), normal(random, TOKENS, size)]
    check(name, lambda ops, x, step, write, read: ops.ssm_scan(x, step, rates, write, read), arrays, 4)


@each_backend
@pytest.mark.parametrize("read_first", [False, True], ids=["read last", "read first"])
@pytest.mark.parametrize("has_rate", [False, True], ids=["plain", "delta"])
@pytest.mark.parametrize("by_key", [False, True], ids=["one decay", "a decay for each key"])
def test_linear_attention(name, by_key, has_rate, read_first):
    def function(ops, queries, keys, values, decay, rate):
        return ops.linear_attention(
            queries, keys, values, decay, rate=rate if has_rate else None, read_first=read_first
        )

    random = np.random.default_rng(1)
    for key_heads, heads, key_size, value_size in (1, 1, 1, 1), (2, 6, 5, 33), (3, 3, 17, 31), (1, 2, 64, 64):
        queries, keys = normal(random, 2, TOKENS, key_heads, key_size)
        keys /= np.linalg.norm(keys, axis=-1, keepdims=True)  # or the delta rule would diverge
        decay = uniform(random, 0.5, 1, TOKENS, heads, key_size if by_key else 1)
        decay[5], decay[30] = 1, 0
        values, rate = normal(random, TOKENS, heads, value_size), uniform(random, 0, 1, TOKENS, heads)
        check(name, function, [queries, keys, values, decay, rate], 4)


@each_backend
def test_the_delta_rule_replaces_what_a_key_held(name):
    keys = np.eye(2, dtype=np.float32)[[0, 1, 0, 1], None]
    values, ones = np.float32([3, 5, 7, 11]).reshape(4, 1, 1), np.ones((4, 1, 1), np.float32)

    def function(keys, values, ones):
        options = [{}, {"rate": ones[:, 0]}, {"rate": ones[:, 0], "read_first": True}]
        return [ops.linear_attention(keys, keys, values, ones, **option)[:, 0, 0] for option in options]

    results = Program(name, function, keys, values, ones).run()
    assert [result.tolist() for result in results] == [[3, 5, 10, 16], [3, 5, 7, 11], [0, 0, 3, 5]]


@each_backend
def test_a_nan_stays_in_its_column_and_after_its_token(name):
    def function(x, y):
        scanned = ops.ssm_scan(x[:, 0], y[:, 0], -np.ones((2, 37)), y[:, :, 0], y[:, :, 1])
        return scanned, ops.linear_attention(y, y, x, y, rate=y[:, :, 0] / 64)[:, 0]

    random = np.random.default_rng(2)
    x, y = normal(random, 9, 2, 37), uniform(random, 0, 1, 9, 2, 37)
    program = Program(name, function, x, y)
    expected = np.array(program.run())
    x[4, 0, 33] = expected[:, 4:, 33] = np.nan
    assert_within(np.array(program.run()), expected, 0)
