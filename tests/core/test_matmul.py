"""Tuned products against the reference. The sizes sweep every plausible tile, panel, piece and batch boundary."""

import numpy as np
import pytest

from pyllm import _graph as ops
from tests.core.definitions import define
from tests.core.harness import (
    TUNED,
    Program,
    assert_same_bits,
    assert_within,
    each_backend,
    each_tuned_backend,
    evaluate,
    normal,
    product_bound,
)
from tests.core.matrices import QUANTIZED_TYPES, SIZES, TYPES, Matrix, block_size, each_of, from_blocks, random_matrix

TOKEN_COUNTS = [*range(1, 19), 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 95, 97, 127, 128, 129, 193, 256, 257]


def check(matrix, x, label):
    """All rows at once and the first alone, packed and borrowed, on each instruction set."""
    expected, bound = evaluate("reference", ops.matmul, matrix, x), product_bound(matrix.values, x)
    for name in TUNED:
        packed, borrowed = (Program(name, ops.matmul, matrix, x, packed=packed) for packed in (True, False))
        actual = packed.run()
        assert_within(actual, expected, bound, (name, label))
        assert_same_bits(borrowed.run(), actual, (name, label, "borrowed"))
        for program in packed, borrowed:
            assert_same_bits(program.run_in_chunks([1, len(x)]), actual, (name, label, "one token"))


@each_of(TYPES)
def test_row_counts(kind):
    random = np.random.default_rng(1)
    columns = max(2 * block_size(kind), 35)
    for rows in 1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 49, 63, 64, 65, 129, 531:
        check(random_matrix(random, kind, rows, columns), normal(random, 5, columns), f"{rows} rows")


@each_of(TYPES)
def test_column_counts(kind):
    random = np.random.default_rng(2)
    size = block_size(kind)
    near_powers = {2**power + step * size for power in range(14) for step in (-1, 0, 1)}
    for columns in sorted(near_powers | {5 * size, 6 * size, 7 * size, 1536, 2816, 8960}):
        if columns > 0 and columns % size == 0:
            check(random_matrix(random, kind, 35, columns), normal(random, 3, columns), f"{columns} columns")


@each_of(TYPES)
def test_many_tokens_with_long_rows(kind):
    random = np.random.default_rng(3)
    columns = 2048 + block_size(kind)
    check(random_matrix(random, kind, 19, columns), normal(random, 41, columns), "long rows")


@each_of(TYPES)
def test_token_counts_give_the_same_bits(kind):
    random = np.random.default_rng(4)
    columns = max(block_size(kind), 64) + (block_size(kind) == 1)
    matrix, x = random_matrix(random, kind, 35, columns), normal(random, 300, columns)
    expected = evaluate("reference", ops.matmul, matrix, x)
    for name in TUNED:
        program = Program(name, ops.matmul, matrix, x)
        whole = program.run()
        assert_within(whole, expected, product_bound(matrix.values, x), name)
        for count in TOKEN_COUNTS:
            assert_same_bits(program.run_on(x[-count:]), whole[-count:], (name, count))


@each_tuned_backend
@each_of(TYPES)
def test_thread_counts_give_the_same_bits(name, kind):
    random = np.random.default_rng(5)
    for tokens, rows, columns in (1, 523, 1024), (7, 139, 1280), (261, 37, 256):
        arguments = ops.matmul, random_matrix(random, kind, rows, columns), normal(random, tokens, columns)
        expected = evaluate(name, *arguments)
        for threads, packed in (2, True), (3, False), (7, True):
            assert_same_bits(evaluate(name, *arguments, threads=threads, packed=packed), expected, (tokens, threads))


@each_of(TYPES)
def test_several_vectors_in_a_row(kind):
    random = np.random.default_rng(6)
    check(random_matrix(random, kind, 19, 256), normal(random, 7, 2, 3, 256), "vectors")


@each_backend
@each_of(TYPES)
def test_a_matrix_for_each_head(name, kind):
    random, columns = np.random.default_rng(9), max(37, 2 * block_size(kind))
    for tokens, heads, rows in (1, 1, 1), (1, 128, 3), (5, 3, 35), (131, 2, 17):
        stack, x = random_matrix(random, kind, heads, rows, columns), normal(random, tokens, heads, columns)
        actual = evaluate(name, ops.matmul, stack, x)
        (expected,) = define(lambda ops, *operands: ops.matmul(*operands), stack, x)
        assert_within(actual, expected, product_bound(stack.values, x), heads)
        assert_same_bits(Program(name, ops.matmul, stack, x, packed=False, threads=3).run_in_chunks([1, 99]), actual)
        assert_same_bits(evaluate(name, ops.matmul, Matrix(kind, stack.data[-1]), x[:, -1]), actual[:, -1])


@each_of(QUANTIZED_TYPES)
def test_extreme_codes_and_scales_do_not_overflow(kind):
    # Each row repeats one byte for its codes and one for its last bytes, where Q6_K has its signed scales.
    size, block_bytes = SIZES[kind]
    fills = [(codes, last) for codes in (0x00, 0x7F, 0x80, 0xFF) for last in (codes, 0x7F, 0x80)]
    blocks = np.empty((len(fills), 1024 // size, block_bytes), np.uint8)
    for row, (codes, last) in zip(blocks, fills, strict=True):
        row[:, :-18], row[:, -18:] = codes, last
    signs = np.array([np.resize(np.repeat([1, -1], run), 1024) for run in (1024, 1, 2, 4, 16, 32)], np.float32)
    for factor in 2.0**-24, 1.0, 2.0**15:  # the least and the greatest power of two that a half can be
        matrix = from_blocks(kind, blocks.copy(), factor)
        check(matrix, 127 * np.concatenate([signs, -signs]), factor)


@each_of(TYPES)
def test_zero_tiny_and_huge_activations(kind):
    random = np.random.default_rng(7)
    x = normal(random, 8, 768)
    x *= np.float32([1, 0, 1e-25, 1e30, 1, 1, 1, 1])[:, None]
    for row, scale in (0, 0), (4, 1e-31), (5, 1e-37), (6, 1e-43):
        x[row, 256:512] *= np.float32(scale)
    x[7, -1] = 1e4  # last, or every later addition would round at its scale
    check(random_matrix(random, kind, 19, 768), x, "scaled")


@each_of(TYPES)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_non_finite_activation_spoils_its_own_token_only(kind, poison):
    random = np.random.default_rng(8)
    matrix, clean = random_matrix(random, kind, 19, 512), normal(random, 7, 512)
    x = clean.copy()
    x[[0, 3, 6], [0, 301, 511]] = poison
    for name in "reference", *TUNED:
        program = Program(name, ops.matmul, matrix, x)
        for actual in program.run(), program.run_in_chunks([1]):
            assert not np.isfinite(actual[::3]).any(), name
            assert_same_bits(actual[[1, 2, 4, 5]], program.run_on(clean)[[1, 2, 4, 5]], name)
