"""Times single kernels, each beside the machine's ceiling for its kind of work."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm import _graph as ops
from pyllm._runtime import Cache, Plan, Sequence
from pyllm.debug.ceilings import STREAMED_BYTES
from pyllm.formats import F16, TENSOR_TYPES, TensorType

_TYPES = [kind.name for kind in TENSOR_TYPES.values() if ops.supports_type(kind.code)]
_HEADS, _KEY_HEADS, _HEAD_SIZE = 32, 8, 128
_EXPERTS, _EXPERTS_USED = 32, 8


@dataclass(frozen=True)
class Workload:
    """The sizes to time. By default, the feed-forward matrix and the attention of a model of 8B parameters."""

    rows: int = 4096
    columns: int = 14336
    prompt: int = 512
    depth: int = 4096
    streamed_bytes: int = STREAMED_BYTES
    runs: int = 5


@dataclass(frozen=True)
class Timing:
    """The best of several runs. The ceilings are in the same units as the rates."""

    kernel: str
    type: str
    tokens: int
    operations_per_second: float
    multiply_ceiling: float
    bytes_per_second: float
    read_ceiling: float


def time_kernels(backend: ops.Backend, workload: Workload) -> Iterator[Timing]:
    """Matmul in every type, for one token, a few and a prompt. Then experts and attention."""

    def timing(kernel: str, kind: TensorType, tokens: int, products: int, size: int, seconds: float) -> Timing:
        # Measured again each time, because a shared machine's speed drifts.
        ceiling, read_ceiling = backend.multiply_ceiling(kind.code), backend.read_ceiling(workload.streamed_bytes)
        return Timing(kernel, kind.name, tokens, 2 * products / seconds, ceiling, size / seconds, read_ceiling)

    for kind in map(TensorType.named, _TYPES):
        for measured in _matmul(backend, workload, kind):
            yield timing("matmul", kind, *measured)
    kind = TensorType.named("Q4_K")
    yield timing("experts", kind, workload.prompt, *_experts(backend, workload, kind))
    for tokens in (1, workload.prompt):
        yield timing("attention", F16, tokens, *_attention(backend, workload, tokens))


def _matmul(backend: ops.Backend, workload: Workload, kind: TensorType) -> Iterator[tuple[int, int, int, float]]:
    shape = workload.rows, workload.columns
    size = workload.rows * kind.row_bytes(workload.columns)
    weights = _weights(backend, kind, shape, math.ceil(workload.streamed_bytes / size))
    for tokens, used in ((1, weights), (8, weights), (workload.prompt, weights[:1])):
        x = ops.Graph().input([ops.TOKENS, workload.columns])
        step = _stepper(backend, [ops.matmul(weight, x) for weight in used], tokens)
        yield tokens, len(used) * math.prod(shape) * tokens, len(used) * size, _best(step, workload)


def _experts(backend: ops.Backend, workload: Workload, kind: TensorType) -> tuple[int, int, float]:
    rows = math.ceil(workload.rows / _EXPERTS_USED)
    [weight] = _weights(backend, kind, (_EXPERTS, rows, workload.columns), 1)
    x = ops.Graph().input([ops.TOKENS, workload.columns])
    choices, _ = ops.moe_route(x[:, :_EXPERTS], _EXPERTS_USED)
    seconds = _best(_stepper(backend, [ops.expert_matmul(weight, x, choices)], workload.prompt), workload)
    products = workload.prompt * _EXPERTS_USED * rows * workload.columns
    return products, _EXPERTS * rows * kind.row_bytes(workload.columns), seconds


def _attention(backend: ops.Backend, workload: Workload, tokens: int) -> tuple[int, int, float]:
    size = F16.row_bytes(2 * workload.depth * _KEY_HEADS * _HEAD_SIZE)
    layers = math.ceil(workload.streamed_bytes / size) if tokens == 1 else 1
    queries = ops.Graph().input([ops.TOKENS, _HEADS, _HEAD_SIZE])
    keys = queries[:, :_KEY_HEADS]
    results = [ops.attention(queries, keys, keys, scale=_HEAD_SIZE**-0.5) for _ in range(layers)]
    seconds = _best(_stepper(backend, results, tokens, workload.depth), workload)
    seen = tokens * workload.depth + tokens * (tokens + 1) // 2
    return layers * seen * 2 * _HEADS * _HEAD_SIZE, layers * size, seconds


def _weights(backend: ops.Backend, kind: TensorType, shape: tuple[int, ...], count: int) -> list[ops.Weight]:
    owner = ops.Backend(backend.name, backend.threads)  # so that the memory goes with the weights
    # Any byte is a valid code or scale, and these are also small, normal floats of every width.
    row = np.random.default_rng(0).integers(0x28, 0x38, kind.row_bytes(shape[-1]), np.uint8)
    data = np.tile(row, math.prod(shape[:-1]))
    weights = [ops.Weight(kind.code, shape) for _ in range(count)]
    for weight in weights:
        weight.pack(owner, data)
    return weights


def _stepper(backend: ops.Backend, results: list[ops.Tensor], tokens: int, depth: int = 0) -> Callable[[], object]:
    """A function that computes `results` for some tokens, after `depth` others."""
    graph = results[0].graph
    sequence = Sequence(Cache(graph, F16.code, 2**62))

    def random_rows(count: int) -> list[NDArray[Any]]:
        return [np.random.default_rng(0).standard_normal((count, *graph.inputs[0].shape[1:]), np.float32)]

    if depth:  # A plan without outputs only fills the cache.
        Plan(graph, backend, [], depth).run([sequence], [depth], random_rows(depth))
    plan, inputs = Plan(graph, backend, results, tokens), random_rows(tokens)
    outputs = plan.run([sequence], [tokens], inputs)

    def step() -> object:
        sequence.rewind(depth)
        return plan.run([sequence], [tokens], inputs, outputs=outputs)

    return step


def _best(step: Callable[[], object], workload: Workload) -> float:
    best = math.inf
    for _ in range(workload.runs):
        started = time.perf_counter()
        step()
        best = min(best, time.perf_counter() - started)
    return best
