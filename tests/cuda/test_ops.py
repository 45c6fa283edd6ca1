"""What is particular to GPUs: fusions, splits and the limits of kernels. tests/core runs every op on them too."""

import functools
import itertools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from pyllm._runtime import Cache, Plan, Sequence
from pyllm.errors import ArgumentError, DeviceError
from tests.core.cases import CASES, ramp
from tests.core.graphs import WIDTH, random_graph
from tests.core.harness import EPSILON, Program, assert_same_bits, assert_within, evaluate, normal, product_bound
from tests.core.matrices import each_of, random_matrix
from tests.support.devices import GPUS

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_no_op_stays_on_the_cpu(case):
    program = Program("cuda", case.on_tensors, *case.arguments(3, 2))
    assert {device for _, device, _ in program.graph.operations} <= {GPUS[-1]}


def normed_rope_and_write(x, y, matrix):
    table = ops.rope_table(x.graph.constant(ramp(32) ** -9))
    x, y = (each.reshape(ops.TOKENS, -1, 64) for each in (x, y))
    queries, keys = (ops.rope(ops.rms_norm(each, 1e-6) * ramp(64), table, interleaved=False) for each in (x, y[:, :4]))
    return ops.attention(queries, keys, y[:, 4:8], scale=0.125)


def residual_and_norm(x, y, matrix):
    return ops.matmul(matrix, ops.rms_norm(x + y, 1e-6) * ramp(x.shape[1]))


def gate_and_up(x, y, matrix):
    return ops.matmul(matrix, ops.silu(x) * y)


def routing(x, y, matrix):
    options = {"sigmoid": True, "normalize": True, "bias": ramp(256), "groups": 8, "groups_used": 4}
    choices, weights = ops.moe_route((x + y)[:, :256], 8, **options)
    return ops.concat(ops.to_float(choices), weights * 2.5, 1)


# The stages are those of the inputs, the chain, any wide op, and the output. RoPE's table needs its constant first.
@pytest.mark.parametrize(
    ("function", "stages"), [(normed_rope_and_write, 4), (residual_and_norm, 4), (gate_and_up, 4), (routing, 3)]
)
@pytest.mark.parametrize("width", [512, 2304, 14336])  # in shared memory, in slices, and too wide for shared memory
def test_a_fusion_is_one_launch_with_the_bits_of_the_unfused_graph(function, stages, width):
    random = np.random.default_rng(width)
    arguments = function, normal(random, 5, width), normal(random, 5, width), random_matrix(random, Type.Q4_K, 3, width)
    fused, unfused = (Program("cuda", *arguments, fuse=fuse) for fuse in (True, False))
    assert fused.plan.stage_count == stages < unfused.plan.stage_count
    expected = unfused.run()
    assert np.isfinite(expected).all()
    assert_same_bits(fused.run(), expected)
    assert_same_bits(fused.run_in_chunks([1]), expected)


@each_of([Type.Q4_K, Type.Q8_0, Type.F16])
def test_rows_of_more_segments_than_shared_memory_takes(kind):
    matrix, x = random_matrix(RANDOM, kind, 17, 130 * 256), normal(RANDOM, 9, 130 * 256)
    program = Program("cuda", ops.matmul, matrix, x)
    actual = program.run()
    assert_within(actual, evaluate("reference", ops.matmul, matrix, x), product_bound(matrix.values, x))
    assert_same_bits(program.run_in_chunks([8, 1]), actual)


@pytest.mark.parametrize("shape", [(4100, 4096), (2, 4112, 4096), (2, 4001, 4096)], ids=str)
def test_a_weight_that_goes_up_in_several_pieces(shape):
    stack = random_matrix(RANDOM, Type.Q8_0, *shape)
    if len(shape) == 2:
        ids = np.int32([0, 3839, 3840, 3855, 3856, 4099])
        assert_same_bits(evaluate("cuda", ops.gather, stack, ids), evaluate("reference", ops.gather, stack, ids))
        return
    arguments = ops.expert_matmul, stack, normal(RANDOM, 1, 4096), np.int32([[1]])
    expected = evaluate(None, *arguments)
    assert_within(evaluate("cuda", *arguments), expected, 1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("tokens", [1, 70])
def test_products_that_share_a_launch(tokens):
    shapes = [(35, 512), (3, 512), (130, 256), (16, 256), (17, 512)]
    matrices, x = [random_matrix(RANDOM, Type.Q5_K, *shape) for shape in shapes], normal(RANDOM, tokens, 512)

    def products(x, *weights):
        return [ops.matmul(weight, x[:, : weight.shape[1]]) for weight in weights]

    assert_same_bits(evaluate("cuda", products, x, *matrices), evaluate("cuda", products, x, *matrices, fuse=False))


class Spread:
    """A graph whose weights go to some devices in turn."""

    def __init__(self, devices, function, tokens, observed=False, fuse=True):
        self.backend, self.graph, self.devices = ops.Backend(None, 1), ops.Graph(), itertools.cycle(devices)
        self.graph.continue_on(devices[0])
        outputs = function(self.weight)(self.graph.input((ops.TOKENS, WIDTH)))
        named = [name for name in self.graph.names if name in self.graph] if observed else []
        self.plan = Plan(self.graph, self.backend, outputs, tokens, named, fuse)
        self.cache = Cache(self.graph, Type.F32, 1 << 30, self.backend)

    def weight(self, matrix):
        return matrix.weight(self.backend, next(self.devices))

    def run(self, x, **options):
        return self.plan.run([Sequence(self.cache), Sequence(self.cache)], [6, 3], [x], [8, 0, 5], **options)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_give_the_same_bits_on_any_gpus_fused_or_observed(seed):
    function, x = functools.partial(random_graph, seed), normal(np.random.default_rng(seed), 9, WIDTH)
    expected = Spread(GPUS[:1], function, 9, fuse=False).run(x)
    assert all(np.isfinite(result).all() for result in expected)
    spread = Spread(GPUS[::-1], function, 9)
    spread.run(np.full_like(x, np.nan))
    for _ in range(2):  # captured, and replayed
        assert_same_bits(spread.run(x), expected)
    assert_same_bits(Spread(GPUS, function, 9, observed=True).run(x, on_eval=lambda index, values, _: values), expected)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_over_the_cpu_and_gpus_follow_the_cpu(seed):
    # With quantized weights, a rounding's worth of difference could move an activation by a whole step.
    function = functools.partial(random_graph, seed, kinds=[Type.F16, Type.F32])
    x, devices = normal(np.random.default_rng(seed), 9, WIDTH), np.roll([ops.CPU, *GPUS], seed).tolist()
    actual = Spread(devices, function, 9).run(x)
    for result, expected in zip(actual, Spread([ops.CPU], function, 9).run(x), strict=True):
        assert_within(result, expected, 1e-4 * np.abs(expected).max())
    assert_same_bits(Spread(devices, function, 9, fuse=False).run(x), actual)


def test_ops_follow_their_weights_and_a_callback_changes_what_a_gpu_reads():
    matrix = random_matrix(RANDOM, Type.F32, WIDTH, WIDTH)

    def layers(weight):
        def function(x):
            for layer in range(3):
                x = (x + ops.relu(ops.matmul(weight(matrix), x))).named(str(layer))
            return [x]

        return function

    spread, x = Spread([ops.CPU, GPUS[0], GPUS[-1]], layers, 9, observed=True), normal(RANDOM, 9, WIDTH)
    assert [device for _, device, _ in spread.graph.operations] == np.repeat([ops.CPU, GPUS[0], GPUS[-1]], 3).tolist()
    assert spread.plan.split_count == 1 + len({GPUS[0], GPUS[-1]})
    (actual,) = spread.run(x, on_eval=lambda index, values, _: x if index == 1 else None)
    assert_within(actual, x + np.maximum(x @ matrix.values.T.astype(float), 0), product_bound(matrix.values, x))


@pytest.mark.parametrize(("size", "device"), [(512, GPUS[-1]), (513, ops.CPU)])
def test_a_state_that_is_too_long_stays_on_the_cpu_and_says_why(size, device):
    def function(x, key):
        return ops.linear_attention(key, key, x, ops.sigmoid(key))

    arguments = function, normal(RANDOM, 3, 1, 5), normal(RANDOM, 3, 1, size)
    program, expected = Program("cuda", *arguments), evaluate("reference", *arguments)
    _, where, reason = program.graph.operations[-1]
    assert (where, "too long" in reason) == (device, device == ops.CPU)
    assert_within(program.run_in_chunks([2]), expected, 16 * EPSILON * np.abs(expected).max())


def test_what_cannot_be_placed_is_refused():
    matrix, x = random_matrix(RANDOM, Type.F32, 4, 4), normal(RANDOM, 2, 4)
    with pytest.raises(ArgumentError, match="has to be packed"):
        matrix.weight(None, GPUS[0])
    with pytest.raises(ArgumentError, match="numbered from 0 to 16"):
        matrix.weight(ops.Backend(), 17)
    with pytest.raises(DeviceError, match=f"no cuda:{len(GPUS)}: the last GPU is cuda:{len(GPUS) - 1}"):
        matrix.weight(ops.Backend(), len(GPUS) + 1)
    with pytest.raises(ArgumentError, match="cannot read a packed"):
        evaluate("cuda", lambda x, weight: x[:, None] * weight, x, matrix)

    program = Program("cuda", lambda x: ops.neighbours(x, 1), x)
    with pytest.raises(ArgumentError, match="needs a backend"):
        Cache(program.graph, Type.F32, 1 << 20)
    with pytest.raises(ArgumentError, match="made for another backend"):
        program.step([Sequence(Cache(program.graph, Type.F32, 1 << 20, ops.Backend()))], [2], [x])


def test_a_step_that_did_not_wait_is_reported_by_the_next():
    def function(table, ids):
        return ops.select_outputs(ops.neighbours(ops.gather(table, ids), 1))

    program = Program("cuda", function, random_matrix(RANDOM, Type.F16, 7, 8), np.int32([1, 2]))
    expected, sequence = program.run(output_rows=[1]), program.new_sequence()
    program.plan.run([sequence], [1], [np.int32([7])], more_follows=True)
    with pytest.raises(ArgumentError, match=r"gather: an index is outside a weight of F16 \[7, 8\]"):
        program.append(sequence, 1, 2, output_rows=[0])
    sequence.rewind(0)
    program.plan.run([sequence], [1], [np.int32([1])], more_follows=True)
    assert_same_bits(program.append(sequence, 1, 2, output_rows=[0]), expected)
