"""Every op: the reference against NumPy, and each instruction set against the reference."""

import functools
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from tests.core.cases import CASES
from tests.core.definitions import define
from tests.core.harness import (
    EPSILON,
    TUNED,
    Program,
    assert_same_bits,
    assert_within,
    each_backend,
    evaluate,
    normal,
)

SIZES = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 65, 129, 257]
TOKENS, OUTPUT_ROWS = 5, [4, 0, 2, 2]
CAUSAL_CASES = {label: case for label, case in CASES.items() if not case.sees_ahead}
ACROSS_ROWS = "rope|attention|select|positions|neighbours|scan|group_norm"
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())


def sizes_for(case):
    return [size for size in SIZES if size * case.size_multiple <= 600]


@each_case
def test_the_reference_follows_numpy(case):
    for size in sizes_for(case):
        arguments = case.arguments(TOKENS, size)
        actual = evaluate("reference", case.on_tensors, *arguments, output_rows=OUTPUT_ROWS)
        for result, expected in zip(actual, define(case.function, *arguments, output_rows=OUTPUT_ROWS), strict=True):
            if case.roundings:  # it computes in doubles, but stores results and rounded activations as floats
                assert_within(result, expected, case.bound(expected, 1.5), size)
            else:
                assert_within(result, expected.astype(result.dtype), 0, size)


@each_case
def test_tuned_ops_follow_the_reference(case):
    for size in sizes_for(case):
        arguments = case.on_tensors, *case.arguments(TOKENS, size)
        expected = evaluate("reference", *arguments, output_rows=OUTPUT_ROWS)
        for name in TUNED:
            for result, wanted in zip(evaluate(name, *arguments, output_rows=OUTPUT_ROWS), expected, strict=True):
                assert_within(result, wanted, case.bound(wanted, case.roundings), (name, size))


# Each is a way to hide an array in a larger one, and the view that finds it again.
VIEWS = {
    "steps": (lambda x: np.insert(x, range(x.shape[2]), np.nan, 2), lambda x: x[..., 1::2]),
    "margins": (lambda x: np.pad(x, [(0, 0), (1, 1), (3, 2)], constant_values=np.nan), lambda x: x[:, 1:-1, 3:-2]),
    "offset": (lambda x: np.insert(x, 0, np.nan, 1), lambda x: x[:, 1:]),
    "swapped": (lambda x: x.swapaxes(1, 2), lambda x: x.swap_axes(1, 2)),
    "broadcast": (lambda x: x[:, :1], lambda x: x.broadcast_to(ops.TOKENS, 3, x.shape[2])),
}


@each_case
@each_backend
def test_strided_inputs_give_the_bits_of_dense_ones(name, case):
    x, y, *extras = case.arguments(TOKENS, max(sizes_for(case)[:10]))
    for label, (hide, find) in VIEWS.items():
        dense = [x[:, [0, 0, 0]], y[:, [0, 0, 0]]] if label == "broadcast" else [x, y]
        expected = evaluate(name, case.on_tensors, *dense, *extras, output_rows=OUTPUT_ROWS)

        def function(x, y, *extras, find=find):
            return case.on_tensors(find(x), find(y), *extras)

        assert_same_bits(evaluate(name, function, hide(x), hide(y), *extras, output_rows=OUTPUT_ROWS), expected, label)


@each_case
@each_backend
def test_threads_fusion_and_packing_change_no_bits(name, case):
    arguments = case.on_tensors, *case.arguments(19, max(sizes_for(case)[:10]))
    expected = evaluate(name, *arguments, output_rows=OUTPUT_ROWS)
    for options in {"threads": 2, "fuse": False}, {"threads": 3, "packed": False}, {"threads": 7, "max_tokens": 99}:
        assert_same_bits(evaluate(name, *arguments, output_rows=OUTPUT_ROWS, **options), expected, options)


@pytest.mark.parametrize("case", CAUSAL_CASES.values(), ids=CAUSAL_CASES.keys())
@each_backend
def test_chunks_change_no_bits(name, case):
    arguments = case.arguments(19, max(sizes_for(case)[:10]))
    program = Program(name, lambda *tensors: case.on_tensors(*tensors)[0], *arguments)
    sequence, parts = program.new_sequence(), []
    for start, stop in (0, 1), (1, 8), (8, 9), (9, 19):
        parts.append(program.append(sequence, start, stop, output_rows=range(stop - start)))
    assert_same_bits(np.concatenate(parts), program.run(output_rows=range(19)))


@each_case
@each_backend
def test_other_sequences_change_no_bits(name, case):
    program = Program(name, case.on_tensors, *case.arguments(19, max(sizes_for(case)[:10])), threads=2)
    assert program.graph.block == (ops.WHOLE_SEQUENCE if case.sees_ahead else 1)
    apart = [
        program.append(program.new_sequence(), start, stop, output_rows=range(stop - start))
        for start, stop in [(0, 7), (7, 8), (8, 19)]
    ]
    expected = [np.concatenate(parts) for parts in zip(*apart, strict=True)]
    assert_same_bits(program.run([7, 1, 11], output_rows=range(19)), expected)


@each_case
@each_backend
def test_no_sequences(name, case):
    program = Program(name, case.on_tensors, *case.arguments(TOKENS, 2), threads=2)
    expected = program.run(output_rows=OUTPUT_ROWS)
    assert all(len(result) == 0 for result in program.step([], [], [array[:0] for array in program.inputs]))
    assert_same_bits(program.run(output_rows=OUTPUT_ROWS), expected)


@each_backend
@pytest.mark.parametrize("label", [label for label in CASES if not re.search(ACROSS_ROWS, label)])
def test_ops_on_some_output_rows_or_on_none(name, label):
    def function(*operands):
        return CASES[label].on_tensors(*(ops.select_outputs(x) if isinstance(x, ops.Tensor) else x for x in operands))

    arguments = CASES[label].arguments(TOKENS, 2)
    whole, program = evaluate(name, CASES[label].on_tensors, *arguments), Program(name, function, *arguments)
    for rows in [], OUTPUT_ROWS:
        assert_same_bits(program.run(output_rows=rows), [result[rows] for result in whole], rows)


# The roundings that each may be off by, and an error that is allowed besides. Kernels flush results near the smallest
# normal float. GELU's 1 + tanh cancels far below 0, also in doubles, and the normal distribution is within 1e-7.
FUNCTIONS = {
    "exp": (3, 2e-38),
    "log": (3, 0),
    "floor": (0, 0),
    "sigmoid": (4, 2e-38),
    "softplus": (5, 2e-38),
    "tanh": (6, 0),
    "relu": (0, 0),
    "silu": (4, 2e-36),
    "gelu": (4, 2e-8),
    "gelu_erf": (4, 3e-7),
}


@each_backend
@pytest.mark.parametrize("op", FUNCTIONS)
def test_functions_over_their_whole_range(name, op):
    roundings, floor = FUNCTIONS[op]
    edges = np.float32([*2.0 ** np.arange(-149, 128), *range(1, 9), 0.5**0.5, 2**0.5, np.finfo(np.float32).max])
    edges = [*edges, *np.nextafter(edges, 0), *np.nextafter(edges[:-1], np.inf), np.inf, np.nan]
    magnitudes = np.concatenate([np.linspace(0, 110, 20_001), np.geomspace(1e-44, 3e38, 5000), edges])
    x = np.float32([magnitudes, -magnitudes])
    with np.errstate(over="ignore"):
        expected = define(lambda ops, x: getattr(ops, op)(x), x)[0].astype(np.float32)
    bound = roundings * EPSILON * np.abs(np.nan_to_num(expected)) + floor
    assert_within(evaluate(name, getattr(ops, op), x), expected, bound)


@each_backend
@pytest.mark.parametrize("op", ["minimum", "maximum"])
def test_extremes_of_every_pair_of_special_values(name, op):
    magnitudes = np.float32([0, 1e-45, 3e-45, 1.2e-38, 1, 3e38, np.inf, np.nan])
    values = np.concatenate([magnitudes, -magnitudes, [2]], dtype=np.float32)
    column, rows = values[:, None], np.tile(values, (len(values), 1))
    for a, b in (rows, rows.T), (rows, column), (column, rows):
        assert_within(evaluate(name, getattr(ops, op), a, b), getattr(np, op)(a, b), 0)


@each_backend
def test_integers_round_to_the_nearest_float(name):
    edges = [0, 1, 2**24 - 1, 2**24 + 1, 2**24 + 3, 2**31 - 1]
    x = np.int32([[*edges, *np.negative(edges), -(2**31), *np.random.default_rng(1).integers(-(2**31), 2**31, 99)]])
    assert_same_bits(evaluate(name, ops.to_float, x), x.astype(np.float32))


@each_backend
def test_positions_go_on_from_each_sequence(name):
    program = Program(name, lambda x: x.graph.positions(), np.zeros(300, np.float32))
    first, second = program.new_sequence(), program.new_sequence()
    program.append(second, 0, 300)
    second.rewind(257)
    assert program.step([second, first], [2, 3], [program.inputs[0][:5]]).tolist() == [257, 258, 0, 1, 2]


@each_backend
def test_group_norm_of_long_zero_shifted_and_nan_groups(name):
    x = normal(np.random.default_rng(4), 150, 4, 21) * np.float32([[1], [0], [1], [1]])
    x[:, 2] += 1000
    x[77, 3, 20] = np.nan
    (expected,) = define(lambda ops, x: ops.group_norm(x, 2.0**-17), x)
    actual = evaluate(name, lambda x: ops.group_norm(x, 2.0**-17), x, threads=3)
    assert_within(actual, expected, 2 * EPSILON * (np.abs(expected) + np.float32([[1], [0], [1000], [1]])))


@each_backend
def test_softmax_of_masked_huge_and_nan_scores(name):
    x = normal(np.random.default_rng(1), 5, 37)
    x[0, ::2], x[1], x[2], x[3, 36], x[4] = -np.inf, x[1] * 1e30, x[2] - 1e4, np.nan, -np.inf
    (expected,) = define(lambda ops, x: ops.softmax(x), x)
    assert_within(evaluate(name, ops.softmax, x), expected, 4 * EPSILON * expected)


@each_backend
def test_norms_of_long_zero_and_shifted_rows(name):
    def function(ops, x):
        return ops.rms_norm(x, 2.0**-17), ops.layer_norm(x, 2.0**-17)

    x = normal(np.random.default_rng(2), 4, 8191) * np.float32([[1], [0], [1e15], [1]])
    x[3] += 1000  # a variance taken as a difference of squares would lose all its digits
    for actual, expected in zip(evaluate(name, functools.partial(function, ops), x), define(function, x), strict=True):
        # 4 lanes add 2,048 terms each, for an error near the root of that over 4. The mean is off by as much of 1,000.
        assert_within(actual, expected, 12 * EPSILON * (np.abs(expected) + np.float32([[1], [0], [1], [1000]])))


@each_backend
def test_rope_tables_follow_positions_in_each_sequence(name):
    frequencies = np.geomspace(1, 1e-6, 5, dtype=np.float32)
    program = Program(name, lambda x: ops.rope_table(x.graph.constant(frequencies)), np.zeros(40_000, np.float32))
    (expected,) = define(lambda ops, x: ops.rope_table(frequencies), program.inputs[0])
    assert_within(program.run([3, 39_997]), np.concatenate([expected[:3], expected[:-3]]), EPSILON)


def test_the_reference_rounds_keys_and_values_to_a_cache_of_halves():
    random = np.random.default_rng(3)
    queries, keys, values = normal(random, 70, 4, 5), normal(random, 70, 2, 5), normal(random, 70, 2, 3)
    rounded = [array.astype(np.float16).astype(np.float32) for array in (keys, values)]
    (expected,) = define(lambda ops, *x: ops.attention(*x, scale=0.5), queries, *rounded)
    function = functools.partial(ops.attention, scale=0.5)
    actual = evaluate("reference", function, queries, keys, values, cache_type=Type.F16)
    assert_within(actual, expected, EPSILON * np.abs(expected))


def test_every_op_has_a_case(monkeypatch):
    not_ops = {"default_threads", "memory_bytes", "instruction_sets", "supports_type", "can_quantize"}
    not_ops |= {"gpu_count", "describe_gpu", "gpu_ceilings"}
    not_ops |= {"named", "__init__", "__new__", "__repr__", "__bool__", "_pybind11_conduit_v1_"}
    not_ops |= {"attend_expanded", "sample"}  # These need more than a case gives, and have test files of their own.
    unused = set()
    for owner in ops, ops.Tensor:
        for label, function in list(vars(owner).items()):
            if label not in not_ops and callable(function) and not inspect.isclass(function):

                def spy(*arguments, label=label, function=function, **options):
                    unused.discard(label)
                    return function(*arguments, **options)

                unused.add(label)
                monkeypatch.setattr(owner, label, spy)
    offered = set(unused)
    for case in CASES.values():
        Program("reference", case.on_tensors, *case.arguments(1, 1))
    assert not unused

    header = (Path(__file__).parents[2] / "csrc/include/pyllm.h").read_text()
    indirect = {"input", "positions", "weight", "view", "cache_write", "round", "transfer", "count"}
    indirect |= {"add", "subtract", "multiply", "divide", "expanded_attention", "sample"}
    assert {op.lower() for op in re.findall(r"PYLLM_OP_(\w+)", header)} - offered == indirect
