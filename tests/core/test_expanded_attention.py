"""Latent attention by expanding the cache, against NumPy."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from pyllm.errors import ArgumentError
from tests.core.harness import Program, assert_same_bits, each_backend, each_tuned_backend, normal
from tests.core.matrices import random_matrix


def arguments(tokens, heads, rank, size, rest, value_size, kind=Type.F32):
    random = np.random.default_rng(1)
    latents = normal(random, tokens, 1, rank + rest).astype(np.float16).astype(np.float32)
    matrices = random_matrix(random, kind, heads, rank, size), random_matrix(random, kind, heads, value_size, rank)
    return normal(random, tokens, heads, size + rest), latents, *matrices


def scale_for(to_keys):
    """Keeps the scores near 1."""
    return 1 / float(np.linalg.norm(to_keys.values[0]) + 2)


def program(name, given, window=0, **options):
    def function(queries, latents, to_keys, to_values):
        memory = ops.remember(latents, value_size=to_keys.shape[1], window=window)
        return ops.attend_expanded(queries, memory, to_keys, to_values, scale=scale_for(given[2]))

    return Program(name, function, *given, **options)


def defined(queries, latents, to_keys, to_values, window=0):
    rank, size = to_keys.values.shape[1:]
    latent, rest = np.split(latents[:, 0].astype(float), [rank], axis=1)
    scores = queries[..., :size].swapaxes(0, 1) @ (latent @ to_keys.values).swapaxes(1, 2)
    scores += queries[..., size:].swapaxes(0, 1) @ rest.T
    age = np.subtract.outer(np.arange(len(latent)), np.arange(len(latent)))
    weights = np.exp(scores * scale_for(to_keys)) * ((age >= 0) & (age < (window or len(latent))))
    return (weights / weights.sum(-1, keepdims=True) @ latent @ to_values.values.swapaxes(1, 2)).swapaxes(0, 1)


@each_backend
@pytest.mark.parametrize(("cache_type", "limit"), [(Type.F32, 2e-6), (Type.F16, 2e-3)])
@pytest.mark.parametrize(
    ("sizes", "window"),
    [
        ((270, 2, 7, 3, 2, 5), 0),
        ((330, 1, 17, 19, 0, 33), 70),
        ((70, 3, 32, 64, 8, 20, Type.Q8_0), 0),
        ((9, 1, 2, 300, 1, 1, Type.BF16), 0),
    ],
)
def test_results(name, cache_type, limit, sizes, window):
    given = arguments(*sizes)
    expected = defined(*given, window)
    actual = program(name, given, window, cache_type=cache_type, threads=3).run_in_chunks([130, 1, 190])
    assert np.abs(actual - expected).max() < limit * np.ptp(expected)


@each_tuned_backend
def test_sequences_and_tasks_do_not_affect_each_other(name):
    given = arguments(2200, 2, 3, 2, 1, 2)
    together = program(name, given, window=40, threads=2)
    alone = program(name, given, window=40, packed=False)
    first, second = np.split(together.run([2100, 100]), [2100])
    assert_same_bits(first, alone.run_in_chunks([700])[:2100])
    assert_same_bits(second, alone.run_on(given[0][2100:], given[1][2100:]))


@pytest.mark.parametrize(
    ("heads", "latent", "to_keys", "to_values", "message"),
    [
        (2, True, (3, 4, 5), (3, 7, 4), "not one head of latent memory"),
        (1, False, (3, 4, 5), (3, 7, 4), "not one head of latent memory"),
        (1, True, (2, 4, 5), (3, 7, 4), "do not fit"),
        (1, True, (3, 4, 6), (3, 7, 4), "do not fit"),
        (1, True, (3, 3, 5), (3, 7, 4), "do not fit"),
        (1, True, (3, 4, 5), (3, 7, 5), "do not fit"),
        (1, True, (3, 4, 5), (7, 4), "do not fit"),
    ],
)
def test_misshapen_inputs(heads, latent, to_keys, to_values, message):
    graph = ops.Graph()
    keys = graph.input([ops.TOKENS, heads, 6])
    memory = ops.remember(keys, value_size=4) if latent else ops.remember(keys, keys)
    with pytest.raises(ArgumentError, match=f"^attend_expanded: .*{message}"):
        ops.attend_expanded(graph.input([ops.TOKENS, 3, 7]), memory, np.ones(to_keys), np.ones(to_values), scale=1)
