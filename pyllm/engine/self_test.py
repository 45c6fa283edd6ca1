"""Runs one small graph on a GPU and on the CPU, and compares the results."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm import _graph as ops
from pyllm._graph import CPU, TOKENS, Backend, Graph, Tensor, Weight
from pyllm._runtime import Cache, Plan, Sequence
from pyllm.formats import BF16, F16, F32, TENSOR_TYPES, TensorType
from pyllm.samplers import Dist, Greedy, SamplerChain, Temperature, TopK, TopP

_TYPES = [kind.name for kind in TENSOR_TYPES.values() if ops.supports_type(kind.code)]
_WIDTH, _ROWS, _EXPERTS, _HEAD_SIZE, _STATE_SIZE = 256, 32, 4, 32, 16
# A prompt that goes beyond one span of attention, a few tokens, and enough single ones for a step to be replayed.
_STEPS = [130, 3, 1, 1, 1]
# As a share of the largest value. Attention rounds to F16 on a GPU, which costs a tenth of this.
_TOLERANCE = 5e-3


def find_fault(device: int) -> str | None:
    """What the GPU gets wrong, if anything."""
    expected, found = _results(CPU), _results(device)
    for (name, tokens, ours), (_, _, theirs) in zip(expected, found, strict=True):
        allowed = _TOLERANCE * np.abs(ours).max() if ours.dtype.kind == "f" else 0
        with np.errstate(all="ignore"):
            if not (np.abs(theirs - ours) <= allowed).all():
                return f"it differs from the CPU in {name}, in a step of {tokens} token{'s' * (tokens > 1)}"
    return None


def _results(device: int) -> list[tuple[str, int, NDArray[Any]]]:
    backend, random = Backend(threads=1), np.random.default_rng(0)
    graph = Graph()
    graph.continue_on(device)
    checks = _checks(graph.input([TOKENS, _WIDTH]), _Matrices(backend, device, random))
    plan = Plan(graph, backend, list(checks.values()), max(_STEPS))
    sequence = Sequence(Cache(graph, F16.code, 1 << 30, backend))
    chains = [SamplerChain([TopK(40), TopP(0.9), Temperature(0.8), Dist(seed=1)]), SamplerChain([Greedy()])]
    results = []
    for tokens, chain in zip(_STEPS, itertools.cycle(chains)):
        rows = random.standard_normal((tokens, _WIDTH), np.float32)
        sampling = chain._bind(_WIDTH, None).begin()
        outputs = plan.run([sequence], [tokens], [rows], [tokens - 1], samplings=[sampling])
        results += [(name, tokens, values) for name, values in zip(checks, outputs, strict=True)]
    return results


class _Matrices:
    """Random ones, on a device."""

    def __init__(self, backend: Backend, device: int, random: np.random.Generator) -> None:
        self._backend, self._device, self._random = backend, device, random

    def __call__(self, type_name: str, *shape: int) -> Weight:
        kind = TensorType.named(type_name)
        weight = Weight(kind.code, shape)
        weight.place(self._device)
        weight.pack(self._backend, self._data(kind, shape))
        return weight

    def _data(self, kind: TensorType, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        if kind in (F32, F16, BF16):
            values = self._random.standard_normal(shape, np.float32)
            if kind == BF16:
                return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
            return values.astype(np.float16 if kind == F16 else np.float32).view(np.uint8)
        data = self._random.integers(256, size=(*shape[:-1], kind.row_bytes(shape[-1])), dtype=np.uint8)
        if kind.name == "MXFP4":
            data[..., :: kind.block_bytes] = 126 + data[..., :: kind.block_bytes] % 4  # The exponents of the blocks.
        else:
            data[..., 1::2] = data[..., 1::2] & 0x8F | 0x30  # Whichever two bytes are a scale, it is from 1/8 to 2.
        return data


def _checks(x: Tensor, matrix: _Matrices) -> dict[str, Tensor]:
    """Each starts from the input itself, so that rounding in one cannot tip a choice in another."""
    checks = {f"products in {name}": ops.matmul(matrix(name, _ROWS, _WIDTH), x) for name in _TYPES}

    choices, shares = ops.moe_route(x[:, :_EXPERTS], 2, normalize=True)
    experts = ops.expert_matmul(matrix("Q4_K", _EXPERTS, _ROWS, _WIDTH), x, choices)
    checks["experts"] = (experts * shares[..., None]).sum(axis=-2)

    heads = x.reshape(TOKENS, -1, _HEAD_SIZE)
    table = ops.rope_table(x.graph.constant(np.geomspace(1, 1e-4, _HEAD_SIZE // 2)))
    queries, keys = (ops.rope(part, table, interleaved=False) for part in (heads[:, :2], heads[:, 2:3]))
    checks["attention"] = ops.attention(queries, keys, heads[:, 3:4], scale=_HEAD_SIZE**-0.5)

    checks["a lookup"] = ops.gather(matrix("Q8_0", sum(_STEPS), _WIDTH), x.graph.positions())
    rates = x.graph.constant(np.full((_STATE_SIZE, _HEAD_SIZE), -1.0))
    step, mixing = ops.sigmoid(x[:, -_HEAD_SIZE:]), x[:, _HEAD_SIZE : _HEAD_SIZE + _STATE_SIZE]
    checks["a scan"] = ops.ssm_scan(x[:, :_HEAD_SIZE], step, rates, mixing, mixing)

    checks["norms"] = ops.rms_norm(x + 1, 1e-5) * np.linspace(0.5, 1.5, _WIDTH) + ops.layer_norm(x, 1e-5)
    checks["activations"] = ops.silu(x[:, : _WIDTH // 2]) * x[:, _WIDTH // 2 :]
    checks["sampling"] = ops.sample(ops.select_outputs(x))
    return checks
