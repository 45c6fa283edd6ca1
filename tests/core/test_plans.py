"""Fusion, buffer planning and eval callbacks."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from pyllm.errors import ArgumentError, Error, StateError
from tests.core.graphs import WIDTH, random_graph
from tests.core.harness import INSTRUCTION_SETS, Program, assert_same_bits, each_backend, evaluate, normal
from tests.core.matrices import random_matrix


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs_give_the_same_bits_fused_unfused_and_observed(seed):
    names = ["reference", *INSTRUCTION_SETS]
    name, x = names[seed % len(names)], normal(np.random.default_rng(seed), 9, WIDTH)
    function, batch = random_graph(seed), {"counts": [6, 3], "output_rows": [8, 0, 5]}
    unfused = Program(name, function, x, fuse=False)
    expected = unfused.run(**batch)
    assert all(np.isfinite(result).all() for result in expected)
    fused = Program(name, function, x, threads=1 + seed % 3)
    fused.run_on(np.full_like(x, np.nan))
    assert_same_bits(fused.run(**batch), expected)

    # An output has a buffer of its own, so this plan shows what sharing memory must not change.
    labels, seen = list(unfused.graph.names), {}
    exposed = evaluate(name, lambda x: [*function(x), *x.graph.names.values()], x, **batch)
    observed = Program(name, function, x, observed=labels).run(
        **batch, on_eval=lambda index, values, _: seen.update({index: values})
    )
    assert_same_bits(observed, expected)
    assert_same_bits([*expected, *(seen[index] for index in range(len(labels)))], exposed)


def layers(depth):
    weight = random_matrix(np.random.default_rng(1), Type.Q8_0, WIDTH, WIDTH).weight()

    def function(x):
        for layer in range(depth):
            normed = ops.rms_norm(x, 1e-5)
            heads = [ops.matmul(weight, normed).reshape(ops.TOKENS, 4, -1) for _ in range(3)]
            attended = ops.attention(*heads, scale=0.25).reshape(ops.TOKENS, WIDTH).named(f"attended.{layer}")
            x = x + ops.matmul(weight, ops.silu(attended) * normed)
        return x

    return function


X = normal(np.random.default_rng(2), 70, WIDTH)


@each_backend
def test_fusion_reduces_the_stages(name):
    def stages(function, **options):
        return Program(name, function, X, **options).plan.stage_count

    def chain(x):
        return ops.softmax(ops.silu(x * 2).named("middle") + x)

    counts = stages(chain), stages(chain, observed=["middle"]), stages(chain, fuse=False)
    assert counts == ((3, 6, 6) if name == "cuda" else (1, 2, 4))  # A GPU's include those that copy to it and back.
    # A layer waits after its norm, its three products together, the cache write, attention, the gate and a product.
    assert stages(layers(5)) - stages(layers(4)) <= 6 < stages(layers(5), fuse=False) - stages(layers(4), fuse=False)


@each_backend
@pytest.mark.parametrize("fuse", [True, False])
def test_buffers_do_not_grow_with_depth(name, fuse):
    def size(depth, max_tokens=512):
        return Program(name, layers(depth), X, fuse=fuse, max_tokens=max_tokens).plan.buffer_bytes

    assert size(40) == size(4) < size(4, max_tokens=1024)


@each_backend
def test_a_replacement_flows_on_and_an_edit_in_place_does_not(name):
    def function(x):
        doubled = (x * 2).named("doubled")
        return doubled + 1, doubled, x.named("input") - x

    program = Program(name, function, X, observed=["input", "doubled"])
    actual = program.run(on_eval=lambda index, values, _: values * (3, 4)[index])
    assert_same_bits(actual, [X * 8 + 1, X * 8, X * 3 - X])
    assert_same_bits(program.run(on_eval=lambda index, values, _: values.fill(0)), [X * 2 + 1, X * 2, X - X])


def raising(error):
    def callback(index, values, _):
        raise error

    return callback


@each_backend
@pytest.mark.parametrize(
    ("callback", "error"),
    [
        (raising(KeyError("mine")), KeyError),
        (raising(KeyboardInterrupt()), KeyboardInterrupt),
        (lambda index, values, _: values[1:], ArgumentError),
        (lambda index, values, _: values.astype(np.float64), ArgumentError),
        (lambda index, values, _: 1.0, ArgumentError),
    ],
)
def test_a_failing_callback_undoes_the_step(name, callback, error):
    program = Program(name, layers(2), X, observed=["attended.1"])
    expected, sequence = program.run(), program.new_sequence()
    program.append(sequence, 0, 10)
    used = program.cache.used_bytes
    with pytest.raises(error):
        program.append(sequence, 5, 70, on_eval=callback)
    assert (len(sequence), program.cache.used_bytes) == (10, used)
    assert_same_bits(program.append(sequence, 10, 70), expected[10:])


def test_a_callback_cannot_run_its_own_plan():
    program = Program("reference", layers(1), X, observed=["attended.0"])
    with pytest.raises(StateError, match="already running"):
        program.run(on_eval=lambda index, values, _: program.run())


def test_a_callback_cannot_rewind_a_sequence_of_its_step():
    program = Program("reference", layers(1), X, observed=["attended.0"])
    sequence = program.new_sequence()
    program.append(sequence, 0, 10)
    with pytest.raises(Error):
        program.append(sequence, 10, 70, on_eval=lambda index, values, _: sequence.rewind(0))
    assert len(sequence) == 10


def test_a_graph_counts_its_operations_and_bytes():
    x = ops.Graph().input([ops.TOKENS, 4, 32])
    ops.matmul(ops.Weight(Type.Q8_0, [10, 32]), x)
    ops.matmul(ops.Weight(Type.F16, [4, 7, 32]), ops.select_outputs(x))
    ops.attention(x, x[:, :2], x[:, :2, :8], scale=1, window=6)
    operations, size = x.graph.cost(sequences=2, length=3, tokens=5, outputs=1, cache_type=(Type.F16, Type.F16))
    seen = 4 + 5 + 6 + 6 + 6
    assert operations == {Type.Q8_0: 2 * 40 * 320, Type.F16: 2 * 8 * 224, Type.F32: 2 * 2 * seen * 4 * (32 + 8)}
    assert size == 10 * 34 + 4 * 224 * 2 + 2 * 8 * 2 * (32 + 8) * 2


@pytest.mark.parametrize(("length", "tokens"), [(-(2**31), 5), (2**31 - 1, 5), (3, 2**31 - 1), (3, -5)])
def test_a_step_that_cannot_run_costs_nothing(length, tokens):
    x = ops.Graph().input([ops.TOKENS, 4, 32])
    ops.attention(x, x, x, scale=1)
    assert x.graph.cost(sequences=1, length=length, tokens=tokens, outputs=1, cache_type=(Type.F16, Type.F16)) == (
        {},
        0,
    )
