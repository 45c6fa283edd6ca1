"""Tuned attention against the reference, and its bits however a sequence is split or surrounded."""

import functools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from tests.core.harness import (
    EPSILON,
    TUNED,
    Program,
    assert_same_bits,
    assert_within,
    each_backend,
    each_tuned_backend,
    evaluate,
    normal,
)
from tests.core.matrices import each_of

pytestmark = each_of([Type.F16, Type.F32])


def attend(window=0, scale=0.25):
    return functools.partial(ops.attention, scale=scale, window=window)


def random_heads(seed, tokens, heads=1, group=2, key_size=8, value_size=8):
    random = np.random.default_rng(seed)
    shapes = (heads * group, key_size), (heads, key_size), (heads, value_size)
    return [normal(random, tokens, *shape) for shape in shapes]


def check(kind, arrays, counts=None, window=0):
    """A result is a mean of values. Scores near 1 and sums of a few hundred terms cost it a few roundings of those."""
    function = attend(window, scale=arrays[0].shape[-1] ** -0.5)
    expected = evaluate("reference", function, *arrays, counts=counts, cache_type=kind)
    assert np.isfinite(expected).all()
    for name in TUNED:
        program = Program(name, function, *arrays, cache_type=kind)
        actual = program.run(counts)
        assert_within(actual, expected, 4 * EPSILON * np.abs(arrays[2]).max(), name)
        if not counts:
            assert_same_bits(program.run_in_chunks([1, 1, 1, 29]), actual, name)


@pytest.mark.parametrize("group", [*range(1, 10), 12, 13, 16, 24, 31, 47, 48, 49, 64, 71, 129])
def test_group_sizes(kind, group):
    check(kind, random_heads(group, 70 if group < 10 else 19, heads=2, group=group))


@pytest.mark.parametrize(
    ("key_size", "value_size"),
    [(1, 1), (3, 17), (15, 7), (16, 16), (17, 33), (40, 48), (64, 64), (65, 81), (96, 112), (128, 128), (259, 257)],
)
def test_head_sizes(kind, key_size, value_size):
    check(kind, random_heads(1, 67, heads=2, group=1 + key_size % 3, key_size=key_size, value_size=value_size))


def test_a_long_sequence(kind):
    check(kind, random_heads(2, 1040, group=1, key_size=4, value_size=3))


def test_several_sequences(kind):
    counts = [1, 63, 64, 2, 65, 1, 257, 17]
    check(kind, random_heads(3, sum(counts), heads=2), counts)


@pytest.mark.parametrize("window", [1, 2, 15, 16, 17, 63, 64, 65, 255, 256, 257, 2**31 - 1])
def test_windows(kind, window):
    check(kind, random_heads(4, 530, group=1 + window % 2, key_size=4), window=window)


@each_backend
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_beyond_the_range_of_halves(name, kind, sign):
    # Small integers make every score exact, and at least 2**17. Only the best keys so far get any weight.
    levels = np.random.default_rng(5).integers(1, 200, 530)
    queries = np.full((530, 1, 4), sign * 2.0**17, np.float32)
    keys = np.broadcast_to(levels[:, None, None], queries.shape).astype(np.float32)
    values = random_heads(5, 530)[2].astype(np.float16).astype(np.float32)
    scores = sign * levels
    expected = np.array([values[:end][scores[:end] == scores[:end].max()].mean(0, float) for end in range(1, 531)])
    actual = evaluate(name, attend(), queries, keys, values, cache_type=kind)
    assert_within(actual, expected, 2 * EPSILON * np.abs(values).max())


@each_backend
def test_only_a_cache_of_halves_saturates(name, kind):
    queries, keys, values = random_heads(6, 70, value_size=19)
    queries, keys, values = queries / 65536, keys * 65536, values * 65536
    clipped = keys.clip(-65504, 65504), values.clip(-65504, 65504)
    program = Program(name, attend(), queries, keys, values, cache_type=kind)
    actual = program.run()
    assert np.isfinite(actual).all()
    assert np.array_equal(actual, program.run_on(queries, *clipped)) == (kind == Type.F16)


@each_backend
@pytest.mark.parametrize("window", [0, 21])
def test_stale_nans_in_reused_pages_are_not_read(name, kind, window):
    arrays = random_heads(7, 270, value_size=11)
    program = Program(name, attend(window), *arrays, max_tokens=512, cache_type=kind)
    expected = program.run()
    for sizes in [270], [1, 5, 30]:
        program.run_on(*(np.full((512, *array.shape[1:]), np.nan, np.float32) for array in arrays))
        assert_same_bits(program.run_in_chunks(sizes), expected)


@each_backend
@pytest.mark.parametrize("poisoned", [1, 2], ids=["key", "value"])
def test_a_nan_reaches_only_the_tokens_that_see_it(name, kind, poisoned):
    arrays = random_heads(8, 40, group=1)
    program = Program(name, attend(window=10), *arrays, cache_type=kind)
    expected = program.run()
    arrays[poisoned][13] = expected[13:23] = np.nan
    assert_within(program.run_in_chunks([1]), expected, 0, "decoding")
    assert_within(program.run(), expected, 0, "as a prompt")


@each_tuned_backend
@pytest.mark.parametrize(("group", "window"), [(1, 0), (3, 0), (5, 100), (2, 300)])
def test_chunks_and_threads_give_the_same_bits(name, kind, group, window):
    # One key head leaves threads idle, unless they share out the positions.
    arrays = random_heads(9, 600, group=group, value_size=19)
    expected = evaluate(name, attend(window), *arrays, cache_type=kind)
    for threads, sizes in (1, [255, 1, 1, 64]), (2, [250, 7, 1]), (3, [1, 2, 3, 5, 8, 13, 41]), (7, [509, 1, 5, 11]):
        program = Program(name, attend(window), *arrays, threads=threads, cache_type=kind)
        assert_same_bits(program.run_in_chunks(sizes), expected, threads)


@each_tuned_backend
@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_neighbours_of_other_lengths_change_no_bits(name, kind, threads):
    lengths, counts = [520, 0, 255, 63], [1, 3, 2, 5]
    program = Program(name, attend(), *random_heads(10, 521, heads=2, group=1), threads=threads, cache_type=kind)
    sequences, tails, expected = [program.new_sequence() for _ in lengths], [], []
    for sequence, length, count in zip(sequences, lengths, counts, strict=True):
        arrays = random_heads(length, length + count, heads=2, group=1)
        expected.append(program.step([sequence], [length + count], arrays)[length:])
        sequence.rewind(length)
        tails.append([array[length:] for array in arrays])
    actual = program.step(sequences, counts, [np.concatenate(parts) for parts in zip(*tails, strict=True)])
    assert_same_bits(actual, np.concatenate(expected))


@each_backend
def test_layers_of_different_shapes_share_pages_without_overlap(name, kind):
    first, second = random_heads(11, 130, 2, 1, 5, 3), random_heads(12, 130, 1, 3, 7, 18)
    both = evaluate(name, lambda *x: [attend()(*x[:3]), attend(9)(*x[3:])], *first, *second, cache_type=kind, threads=2)
    apart = [evaluate(name, attend(), *first, cache_type=kind), evaluate(name, attend(9), *second, cache_type=kind)]
    assert_same_bits(both, apart)
