"""Choosing experts, and products with the chosen ones."""

import functools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from pyllm.errors import ArgumentError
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
    product_bound,
)
from tests.core.matrices import TYPES, Matrix, block_size, each_of, random_matrix

each_expert_count = pytest.mark.parametrize("experts", [1, 2, 3, 8, 17, 32, 64, 128, 129, 256, 384])


@each_backend
@each_expert_count
def test_routing(name, experts):
    # Multiples of 1/64 subtract exactly, and tie often.
    logits = np.round(64 * normal(np.random.default_rng(experts), 9, experts)) / 64
    logits[0], logits[1], logits[2] = 0, np.sign(logits[1]), logits[2] - 30
    logits[3, 1::2], logits[4, ::3], logits[5], logits[6] = -np.inf, np.nan, np.nan, -np.inf
    for used in {1, min(2, experts), min(8, experts), min(17, experts), experts}:
        for sigmoid, normalize in (False, False), (False, True), (True, False), (True, True):
            check_route(name, logits, used=used, sigmoid=sigmoid, normalize=normalize)


@each_backend
@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize(
    ("experts", "groups", "groups_used", "group_terms"),
    [(7, 1, 1, 1), (6, 6, 2, 1), (6, 2, 2, 3), (34, 2, 1, 17), (160, 8, 3, 1), (256, 8, 4, 2), (384, 1, 1, 2)],
)
def test_routing_with_a_bias_and_groups(name, sigmoid, experts, groups, groups_used, group_terms):
    random, size = np.random.default_rng(experts), experts // groups
    logits = np.round(64 * normal(random, 30, experts)) / 64
    logits[0], logits[1], logits[2] = 0, np.sign(logits[1]), np.resize(logits[2, :size], experts)  # ties
    logits[3, 1::2], logits[4, ::3], logits[5], logits[6, :size] = -np.inf, np.nan, np.nan, np.nan
    options = {"sigmoid": sigmoid, "groups": groups, "groups_used": groups_used, "group_terms": group_terms}
    # Negative scores must still beat those of the groups that lost.
    for bias in None, normal(random, experts) / 8, np.resize(normal(random, size), experts) - 3:
        for used in 1, min(8, size * groups_used), size * groups_used:
            check_route(name, logits, used=used, bias=bias, normalize=used % 2 == 0, **options)


@each_backend
def test_the_bias_and_the_groups_choose_but_do_not_weigh(name):
    shares = np.float32([[0.9, 0.1, 0.6, 0.5, 0.4, 0.3]])

    def route(**options):
        function = functools.partial(ops.moe_route, used=2, sigmoid=True, **options)
        choices, weights = evaluate(name, function, np.log(shares / (1 - shares)))
        assert_within(weights, shares[0, choices], 4 * EPSILON)
        return choices[0].tolist()

    assert route() == [0, 2]
    assert route(groups=3, group_terms=1) == [0, 1]
    assert route(groups=3, group_terms=2) == [2, 3]
    assert route(groups=3, bias=np.float32([0, 0, 0, 0, 0, 0.5])) == [5, 4]


def check_route(name, logits, **options):
    choices, weights = define(lambda ops, x: ops.moe_route(x, **options), logits)
    actual = evaluate(name, functools.partial(ops.moe_route, **options), logits)
    assert_within(actual[0], choices, 0, options)
    # An exponential is within 2.5 epsilons, and a weight is the ratio of one to a sum of others.
    # Tied terms all round one way in that sum: half an epsilon each at worst, in 4 lanes or more.
    assert_within(actual[1], weights, (5 + logits.shape[1] / 8) * EPSILON * weights, options)


def check(stack, x, choices):
    expected = evaluate("reference", ops.expert_matmul, stack, x, choices)
    bound = product_bound(stack.values[choices], x.reshape(len(x), -1, x.shape[-1]))
    for name in TUNED:
        program = Program(name, ops.expert_matmul, stack, x, choices)
        actual = program.run()
        assert_within(actual, expected, bound, name)
        assert_same_bits(program.run_in_chunks([1, 2, 30]), actual, name)
        assert_same_bits(evaluate(name, ops.expert_matmul, stack, x, choices, packed=False, threads=3), actual, name)


@each_expert_count
@pytest.mark.parametrize("tokens", [1, 70])
def test_expert_counts(experts, tokens):
    random, used = np.random.default_rng(experts), min(experts, 8)
    choices = np.int32([random.permutation(experts)[:used] for _ in range(tokens)])
    choices[0, 0] = experts - 1
    stack = random_matrix(random, Type.Q4_0, experts, 19, 64)
    check(stack, normal(random, tokens, 64), choices)
    check(stack, normal(random, tokens, used, 64), choices)


@each_of(TYPES)
def test_types(kind):
    random, columns = np.random.default_rng(1), max(37, 3 * block_size(kind))
    choices = random.integers(0, 5, (13, 2), np.int32)
    check(random_matrix(random, kind, 5, 35, columns), normal(random, 13, 2, columns), choices)


@each_backend
@pytest.mark.parametrize("expert", [0, 3, 6])
def test_all_tokens_to_one_expert_is_a_plain_product(name, expert):
    random = np.random.default_rng(2)
    stack, x = random_matrix(random, Type.Q8_0, 7, 19, 64), normal(random, 300, 2, 64)
    actual = evaluate(name, ops.expert_matmul, stack, x, np.full((300, 2), expert, np.int32))
    assert_same_bits(actual, evaluate(name, ops.matmul, Matrix(stack.kind, stack.data[expert]), x))


@each_backend
@pytest.mark.parametrize("op", ["expert_matmul", "gather"])
@pytest.mark.parametrize("bad", [-1, 7, 2**31 - 1, -(2**31)])
def test_an_index_out_of_range_is_a_clean_error(name, op, bad):
    random = np.random.default_rng(3)
    shape, vectors = ((7, 19, 64), [normal(random, 5, 64)]) if op == "expert_matmul" else ((7, 64), [])
    ids = random.integers(0, 7, (5, 2), np.int32)
    program = Program(name, getattr(ops, op), random_matrix(random, Type.Q8_0, *shape), *vectors, ids, threads=2)
    expected, sequence, bad_ids = program.run(), program.new_sequence(), ids.copy()
    bad_ids[4, 1] = bad
    with pytest.raises(ArgumentError, match=f"^{op}: an index is outside"):
        program.step([sequence], [5], [*vectors, bad_ids])
    assert len(sequence) == 0
    assert_same_bits(program.append(sequence, 0, 5), expected)
