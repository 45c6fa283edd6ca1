"""`nn.MLP` in each of its forms, against NumPy."""

import math

import numpy as np
import pytest

from pyllm import nn
from pyllm._graph import Backend, Graph
from pyllm._runtime import Cache, Plan, Sequence
from pyllm.engine.weight_loader import load_weights
from pyllm.formats import F32, Metadata, StoredTensor
from tests.support.forward import relative_error

WIDTH, HIDDEN, ROWS = 24, 40, 5
ACTIVATIONS = {
    "silu": (nn.ops.silu, lambda x: x / (1 + np.exp(-x))),
    "gelu": (nn.ops.gelu, lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    "gelu_erf": (nn.ops.gelu_erf, lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))),
    "relu": (nn.ops.relu, lambda x: np.maximum(x, 0)),
    "relu_squared": (nn.relu_squared, lambda x: np.maximum(x, 0) ** 2),
}
SHAPES = {
    "parallel": {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH)},
    "merged": {"up": (2 * HIDDEN, WIDTH)},
    "sequential": {"gate": (HIDDEN, HIDDEN), "up": (HIDDEN, WIDTH)},
    None: {"up": (HIDDEN, WIDTH)},
}


def random_tensors(random, gate, extras):
    tensors = {"ffn.act.scales": random.uniform(0.5, 2, HIDDEN)} if "scales" in extras else {}
    for part, shape in (SHAPES[gate] | {"down": (WIDTH, HIDDEN)}).items():
        optional = {"bias": random.normal(0, 0.5, shape[0]), "scale": random.uniform(0.5, 2, 1)}
        tensors[f"ffn_{part}.weight"] = random.normal(0, shape[1] ** -0.5, shape)
        tensors |= {f"ffn_{part}.{name}": values for name, values in optional.items() if name in extras}
    return tensors


def expected(tensors, x, gate, activation):
    def linear(part, x):
        product = x @ tensors[f"ffn_{part}.weight"].T
        return product * tensors.get(f"ffn_{part}.scale", 1) + tensors.get(f"ffn_{part}.bias", 0)

    up = linear("up", x)
    activated, factor = {
        "parallel": lambda: (linear("gate", x), up),
        "merged": lambda: np.split(up, 2, axis=1),
        "sequential": lambda: (linear("gate", up), 1),
        None: lambda: (up, 1),
    }[gate]()
    return linear("down", activation(activated) / tensors.get("ffn.act.scales", 1) * factor)


def computed(tensors, x, **options):
    stored = {name: StoredTensor.from_floats(name, values) for name, values in tensors.items()}
    weights = nn.Weights(stored, lambda tensor: tensor.type)
    config = nn.Config(Metadata({"context_length": ROWS, "embedding_length": WIDTH, "block_count": 1}), 1)
    graph, backend = Graph(), Backend(threads=1)
    output = nn.MLP(config, weights, HIDDEN, **options)(graph.input([nn.TOKENS, WIDTH]))
    assert not weights.unused
    load_weights(weights.claims.values(), backend, repack=True, check=False, progress=None)
    sequence = Sequence(Cache(graph, F32.code, 1))
    return Plan(graph, backend, [output], ROWS).run([sequence], [ROWS], [x.astype(np.float32)])[0]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gate", SHAPES)
def test_each_form_with_and_without_biases_and_scales(gate, activation):
    random, (ours, theirs) = np.random.default_rng(0), ACTIVATIONS[activation]
    for extras in [[], ["bias"], ["scale"], ["scales"], ["bias", "scale", "scales"]]:
        tensors, x = random_tensors(random, gate, extras), random.normal(0, 1.5, (ROWS, WIDTH))
        result = computed(tensors, x, gate=gate, activation=ours)
        assert relative_error(result, expected(tensors, x, gate, theirs)) < 2e-6, extras
