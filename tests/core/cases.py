"""Small uses of every op, each written once for both `pyllm._graph` and its NumPy definitions."""

import dataclasses
from collections.abc import Callable

import numpy as np
from gguf import GGMLQuantizationType as Type

from pyllm import _graph
from tests.core.harness import EPSILON, normal
from tests.core.matrices import random_matrix


@dataclasses.dataclass
class Case:
    """`function(ops, x, y)` gets two tensors of [tokens, 3, size], and then what `extras(random, tokens, size)` makes.

    A tuned result may differ from the reference by `roundings` times float32's epsilon, relative to the largest
    result of its token. With 0 it must be equal. A case that `sees_ahead` takes each sequence in one step.
    """

    function: Callable
    roundings: float = 0
    extras: Callable = lambda random, tokens, size: []
    size_multiple: int = 1
    sees_ahead: bool = False

    def arguments(self, tokens, size):
        random, size = np.random.default_rng(size), size * self.size_multiple
        return [normal(random, tokens, 3, size), normal(random, tokens, 3, size), *self.extras(random, tokens, size)]

    def on_tensors(self, *tensors):
        results = self.function(GraphOps(tensors[0].graph), *tensors)
        return [results] if isinstance(results, _graph.Tensor) else results

    def bound(self, expected, roundings):
        peaks = np.abs(expected).max(tuple(range(1, expected.ndim)), keepdims=True)
        return roundings * EPSILON * peaks


class GraphOps:
    def __init__(self, graph):
        self.constant, self.positions = graph.constant, graph.positions

    def __getattr__(self, name):
        return getattr(_graph, name)


def ramp(*shape):
    return np.linspace(0.5, 2, np.prod(shape), dtype=np.float32).reshape(shape)


def rope(interleaved, share):
    def function(ops, x, y):
        table = ops.rope_table(ops.constant(ramp(max(1, x.shape[-1] // share)) ** -9), 1.25)
        return ops.rope(x, table, interleaved=interleaved)

    return Case(function, 3, size_multiple=2)


def route(**options):
    return Case(lambda ops, x, y: ops.moe_route(x[:, 1], min(x.shape[-1], 9), **options), 4)


def grouped_route(ops, x, y):
    logits = x.reshape(x.shape[0], -1)
    bias = ramp(logits.shape[1]) / 8
    return ops.moe_route(logits, 2, sigmoid=True, bias=bias, groups=3, groups_used=2, group_terms=1)


def rich_attention(ops, x, y):
    memory = ops.remember(clipped(ops, y)[:, 1:2], value_size=(x.shape[2] + 1) // 2, window=4)
    return ops.attend(x, memory, scale=2.0**-5, softcap=2.0, sinks=ramp(3), bias=ramp(3, 5))


def bidirectional_attention(ops, x, y):
    return ops.attend(x, ops.remember(y, ops.relu(x), block=_graph.WHOLE_SEQUENCE), scale=2.0**-5)


def clipped(ops, x):
    """Positive, so that terms do not cancel, and small enough for a decay."""
    return ops.minimum(ops.maximum(x, 0.125), 0.5)


def ssm_scan(ops, x, y):
    x, y = clipped(ops, x), clipped(ops, y)
    return ops.ssm_scan(x[:, 0], y[:, 0], -ramp(3, x.shape[2]), x[:, :, 0], y[:, :, -1])


def linear_attention(ops, x, y):
    x, y = clipped(ops, x), clipped(ops, y)
    return ops.linear_attention(x[:, :1, :5], y[:, :1, :5], x, y[..., -5:])


def matrix_of(kind, *rows):
    return lambda random, tokens, size: [random_matrix(random, kind, *rows, size)]


def with_ids(kind, *rows):
    def extras(random, tokens, size):
        return [random_matrix(random, kind, *rows, size), random.integers(0, rows[0], (tokens, 3), np.int32)]

    return extras


CASES = {
    "copy": Case(lambda ops, x, y: ops.copy(x)),
    "the same output twice": Case(lambda ops, x, y: [x + y] * 2 + [x]),
    "slices": Case(lambda ops, x, y: [x[:, ::2, ::3], x[:, 1:, -2:], x[:, :, ::2][:, 1:, ::2], x[:, :9, ::999]]),
    "indices": Case(lambda ops, x, y: [x[:, 1], x[..., -1], x[:, -1, 0], x[:, None, 2, ..., None], x[...]]),
    "swap_axes": Case(lambda ops, x, y: [x.swap_axes(1, 2), x[:, None].swap_axes(-1, 1)[:, ::2]]),
    "broadcast_to": Case(lambda ops, x, y: x[:, :, None, :1].broadcast_to(x.shape[0], 2, 3, 4, 5)),
    "reshape": Case(lambda ops, x, y: [x.reshape(x.shape[0], -1, 3), x[:, 1:].reshape(x.shape[0], -1)]),
    "reshape of a strided view": Case(lambda ops, x, y: x.swap_axes(1, 2)[:, ::2].reshape(x.shape[0], 3, -1)),
    "concat": Case(lambda ops, x, y: [ops.concat(x, y[:, :2], 1), ops.concat(x[..., ::2], y, -1)]),
    "select_outputs": Case(lambda ops, x, y: ops.select_outputs(x) * ops.select_outputs(y)),
    "arithmetic": Case(lambda ops, x, y: [x + y, x - y, x * y, x / y, -x]),
    "arithmetic with numbers": Case(lambda ops, x, y: [x + 2, 2 + x, x - 2, 2 - x, x * 3, 3 * x, x / 3, 3 / x]),
    "arithmetic with arrays": Case(lambda ops, x, y: [x * ramp(x.shape[2]), ramp(3, 1) / x, x - ramp(*x.shape[1:])]),
    "broadcasting": Case(lambda ops, x, y: [x[..., :1] - y, x / y[:, 1:2], x[:, :1] * y[..., -1:], x + y[:, :1, :1]]),
    "four axes": Case(lambda ops, x, y: x[:, :, None, None] - y.swap_axes(1, 2)[:, None, :2, :, None]),
    "one value a token": Case(lambda ops, x, y: ops.relu(x[:, 0, 0] / y[:, 2, -1])),
    "ops on constants": Case(lambda ops, x, y: x * ops.relu(ops.constant(ramp(x.shape[2], 3) - 1).swap_axes(0, 1))),
    "minimum and maximum": Case(lambda ops, x, y: [ops.minimum(x, y), ops.maximum(x, y[..., :1]), ops.maximum(x, 0.5)]),
    "positions": Case(lambda ops, x, y: [ops.to_float(ops.positions())[:, None, None] - x, ops.positions()]),
    "to_float": Case(lambda ops, x, y, table, ids: ops.to_float(ids[:, ::2]), 0, with_ids(Type.F16, 37)),
    "floor": Case(lambda ops, x, y: ops.floor(x * 4)),
    "log": Case(lambda ops, x, y: ops.log(ops.maximum(x, 0.125)), 3),
    "softplus": Case(lambda ops, x, y: ops.softplus(x), 4),
    "gelu_erf": Case(lambda ops, x, y: ops.gelu_erf(ops.maximum(x, -1.0)), 6),
    "exp": Case(lambda ops, x, y: ops.exp(x), 3),
    "sigmoid": Case(lambda ops, x, y: ops.sigmoid(x), 3),
    "tanh": Case(lambda ops, x, y: ops.tanh(x), 4),
    "relu": Case(lambda ops, x, y: ops.relu(x)),
    "silu": Case(lambda ops, x, y: ops.silu(x), 3),
    "gelu": Case(lambda ops, x, y: ops.gelu(x), 4),
    "sum": Case(lambda ops, x, y: [ops.relu(x).sum(1), ops.relu(x[..., :40]).sum(-1), x[:, None].sum(1)], 3),
    "softmax": Case(lambda ops, x, y: [ops.softmax(x), ops.softmax(x * 256)], 4),
    "rms_norm": Case(lambda ops, x, y: [ops.rms_norm(x, 0.0), ops.rms_norm(x, 0.25)], 3),
    "layer_norm": Case(lambda ops, x, y: ops.layer_norm(x, 0.25), 4),
    "group_norm": Case(lambda ops, x, y: ops.group_norm(x, 0.25), 4, sees_ahead=True),
    "rope_table": Case(lambda ops, x, y: ops.rope_table(ops.constant(ramp(x.shape[2]) ** 9), 0.75), 2),
    "rope of halves": rope(False, 2),
    "rope of neighbours": rope(True, 2),
    "partial rope of halves": rope(False, 5),
    "partial rope of neighbours": rope(True, 5),
    "attention": Case(lambda ops, x, y: ops.attention(x, y[:, :1], y[:, 2:, ::2], scale=2.0**-5), 4),
    "windowed attention": Case(lambda ops, x, y: ops.attention(x, y, x[..., :7], scale=2.0**-5, window=3), 4),
    "attention with every option": Case(rich_attention, 6),
    "bidirectional attention": Case(bidirectional_attention, 4, sees_ahead=True),
    "earlier neighbours": Case(lambda ops, x, y: [ops.neighbours(x * 2, 3), ops.neighbours(y[:, 0, 0], 1) * 2]),
    "no neighbours": Case(lambda ops, x, y: ops.neighbours(x, 0)),
    "later neighbours": Case(lambda ops, x, y: [ops.neighbours(x, 2, 1), ops.neighbours(-y, 0, 7)], sees_ahead=True),
    "ssm_scan": Case(ssm_scan, 4),
    "linear_attention": Case(linear_attention, 4),
    "gather": Case(lambda ops, x, y, table, ids: ops.gather(table, ids[:, ::2]), 0, with_ids(Type.F16, 37)),
    "matmul": Case(lambda ops, x, y, matrix: ops.matmul(matrix, x), 8, matrix_of(Type.BF16, 19)),
    "quantized matmul": Case(lambda ops, x, y, matrix: ops.matmul(matrix, x), 8, matrix_of(Type.Q5_1, 19), 32),
    "matmul in large blocks": Case(lambda ops, x, y, matrix: ops.matmul(matrix, x), 8, matrix_of(Type.Q6_K, 19), 256),
    "matmul for each head": Case(lambda ops, x, y, stack: ops.matmul(stack, x), 8, matrix_of(Type.MXFP4, 3, 19), 32),
    "moe_route": route(),
    "grouped moe_route": Case(grouped_route, 4),
    "normalized moe_route": route(normalize=True),
    "sigmoid moe_route": route(sigmoid=True),
    "normalized sigmoid moe_route": route(sigmoid=True, normalize=True),
    "expert_matmul": Case(
        lambda ops, x, y, stack, ids: [
            ops.expert_matmul(stack, x, ids),
            ops.expert_matmul(stack, y[:, 1], ids[:, ::2]),
        ],
        8,
        with_ids(Type.Q4_0, 5, 19),
        32,
    ),
}
