"""Random graphs."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from tests.core.harness import normal
from tests.core.matrices import Matrix, random_matrix

WIDTH = 64


def random_graph(seed, make_weight=Matrix.weight, kinds=(Type.F16, Type.Q8_0, Type.Q4_1)):
    """A function of [tokens, WIDTH]. Operands come from anywhere earlier, so lifetimes overlap in every way."""

    def function(x):
        random = np.random.default_rng(seed)

        def pick(items):
            return items[random.integers(len(items))]

        def weight(*rows):
            return make_weight(random_matrix(random, pick(kinds), *rows, WIDTH))

        def split(x):
            return x.reshape(x.shape[0], 4, -1)

        def join(x):
            return x.reshape(x.shape[0], WIDTH)

        def experts(a, b):
            choices, weights = ops.moe_route(b[:, 3:8], 2)
            return ops.tanh((ops.expert_matmul(weight(5, WIDTH), a, choices) * weights[..., None]).sum(1))

        by_row = [
            lambda a, b: a + b,
            lambda a, b: ops.sigmoid(a) * b[:, 5:6],
            lambda a, b: ops.silu(a) - ops.exp(a.graph.constant(normal(random, WIDTH))),
            lambda a, b: join(ops.rms_norm(split(a), 1e-5)),
            lambda a, b: join(ops.softmax(split(a).swap_axes(1, 2))),
            lambda a, b: ops.concat(a[:, 1::2], b[:, WIDTH // 2 :], 1),
            lambda a, b: a[:, 7:8].broadcast_to(a.shape[0], WIDTH),
            lambda a, b: ops.layer_norm(ops.matmul(weight(WIDTH), a), 1e-5),
            lambda a, b: ops.matmul(weight(3 * WIDTH), a)[:, 1::3] / 8,
            experts,
        ]
        table = ops.rope_table(x.graph.constant(normal(random, 6)))
        by_token = [
            lambda a, b: join(ops.rope(split(a), table, interleaved=True)),
            lambda a, b: join(ops.attention(split(a), split(b)[:, :2], split(b)[:, 2:], scale=0.25)),
        ]
        tokens, outputs = [x], []
        for number in range(random.integers(5, 40)):
            if random.random() < 0.1:
                outputs.append(ops.select_outputs(pick(tokens)))
            pool, choices = (outputs, by_row) if outputs and random.random() < 0.3 else (tokens, by_row + by_token)
            pool.append(pick(choices)(pick(pool[-3:]), pick(pool)))
            if number % 4 == 0:
                pool[-1] = pool[-1].named(str(number))
        return [tokens[-1], *outputs[-1:], pick(tokens), pick(tokens + outputs)]

    return function
