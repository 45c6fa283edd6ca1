"""Runs a function of tensors on a backend, with guard zones round every buffer that the core is given."""

import functools
import math

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from pyllm._runtime import Cache, Plan, Sequence
from tests.core.matrices import Matrix
from tests.support.devices import GPUS, ON_HARDWARE

INSTRUCTION_SETS = ops.instruction_sets()
TUNED = ["cuda"] if ON_HARDWARE else [*INSTRUCTION_SETS, "cuda"]
EPSILON = float(np.finfo(np.float32).eps)
GUARD_WORDS = 256
GUARD = 0x7FC5A5A5  # a NaN, so a result that was never written, or that read past an input, is wrong too

each_tuned_backend = pytest.mark.parametrize("name", TUNED)
each_backend = pytest.mark.parametrize("name", ["reference", *TUNED])

_cpu_backend = functools.cache(ops.Backend)


def get_backend(name, threads=1):
    """That for "cuda" is always new, so that the GPU's memory goes with it."""
    return ops.Backend(None, 1) if name == "cuda" else _cpu_backend(name, threads)


def device_of(name):
    return GPUS[-1] if name == "cuda" else ops.CPU


def new_graph(name):
    graph = ops.Graph()
    graph.continue_on(device_of(name))
    return graph


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def guarded(shape, dtype):
    """An array, and the words of memory that it is in the middle of."""
    words = np.full(math.prod(shape) + 2 * GUARD_WORDS, GUARD, np.uint32)
    return words[GUARD_WORDS:-GUARD_WORDS].view(dtype).reshape(shape), words


class Program:
    """A plan of `function`. It gets a weight for each `Matrix` argument, and an input shaped like each other one."""

    def __init__(
        self,
        name,
        function,
        *arguments,
        threads=1,
        packed=True,
        fuse=True,
        observed=(),
        max_tokens=None,
        cache_type=Type.F32,
        cache_bytes=1 << 30,
    ):
        backend = self.backend = get_backend(name, threads)
        self.graph = new_graph(name)
        self.inputs = [argument for argument in arguments if not isinstance(argument, Matrix)]
        operands = [
            argument.weight(backend if packed or name == "cuda" else None, device_of(name))
            if isinstance(argument, Matrix)
            else self.graph.input((ops.TOKENS, *argument.shape[1:]), integer=argument.dtype == np.int32)
            for argument in arguments
        ]
        results = function(*operands)
        self.has_one_output = isinstance(results, ops.Tensor)
        self.outputs = [results] if self.has_one_output else list(results)
        self.plan = Plan(self.graph, backend, self.outputs, max_tokens or len(self.inputs[0]), observed, fuse)
        self.cache = Cache(self.graph, cache_type, cache_bytes, backend)

    def new_sequence(self):
        return Sequence(self.cache)

    def step(self, sequences, counts, inputs, output_rows=(), on_eval=None, marks=()):
        sizes = {ops.TOKENS: sum(counts), ops.OUTPUTS: len(output_rows)}
        sources = [guarded(array.shape, array.dtype)[0] for array in inputs]
        for source, array in zip(sources, inputs, strict=True):
            source[...] = array
        targets = [
            guarded([sizes.get(size, size) for size in tensor.shape], np.int32 if "I32" in repr(tensor) else np.float32)
            for tensor in self.outputs
        ]
        outputs = [array for array, _ in targets]
        results = self.plan.run(sequences, counts, sources, output_rows, on_eval, outputs, marks=marks)
        for _, words in targets:
            assert (words[:GUARD_WORDS] == GUARD).all(), "the core wrote before an output"
            assert (words[-GUARD_WORDS:] == GUARD).all(), "the core wrote past an output"
        assert_same_bits(sources, inputs)
        return results[0] if self.has_one_output else results

    def append(self, sequence, start, stop, **options):
        """Adds some rows of the arguments to one sequence."""
        return self.step([sequence], [stop - start], [array[start:stop] for array in self.inputs], **options)

    def run_on(self, *inputs):
        """Runs other rows than the arguments', as one new sequence."""
        return self.step([self.new_sequence()], [len(inputs[0])], inputs)

    def run(self, counts=None, **options):
        """Runs all rows of the arguments, as one new sequence or as several."""
        counts = counts or [len(self.inputs[0])]
        return self.step([self.new_sequence() for _ in counts], counts, self.inputs, **options)

    def run_in_chunks(self, sizes):
        """Feeds all rows to one sequence, in chunks of these sizes in turn. There must be one output."""
        sequence, parts, total = self.new_sequence(), [], len(self.inputs[0])
        while (start := len(sequence)) < total:
            parts.append(self.append(sequence, start, min(total, start + sizes[len(parts) % len(sizes)])))
        return np.concatenate(parts)


def evaluate(name, function, *arguments, counts=None, output_rows=(), **options):
    return Program(name, function, *arguments, **options).run(counts, output_rows=output_rows)


def assert_same_bits(actual, expected, label=""):
    """Of two arrays, or of two lists of them."""
    pairs = [(actual, expected)] if isinstance(actual, np.ndarray) else zip(actual, expected, strict=True)
    for first, second in pairs:
        if first.shape != second.shape or first.tobytes() != second.tobytes():
            np.testing.assert_array_equal(first.view(np.uint32), second.view(np.uint32), str(label), strict=True)


def assert_within(actual, expected, bound, label=""):
    """Every element is within its `bound`, or is the same infinity, or is NaN on both sides."""
    assert actual.shape == expected.shape, label
    with np.errstate(invalid="ignore"):
        error = np.abs(actual.astype(np.float64) - expected)
    good = ((error <= bound) & np.isfinite(expected)) | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if not good.all():
        at = tuple(np.argwhere(~good)[0].tolist())
        pytest.fail(
            f"{label}: {(~good).sum()} of {good.size} elements are wrong. At {at} there is {actual[at]}, "
            f"not {expected[at]} within {np.broadcast_to(bound, good.shape)[at]:.3g}"
        )


def product_bound(weights, x):
    """Backends round activations alike, so only float sums differ: by two roundings of the largest possible sum.

    That uses a row's largest weight, because kernels sum unsigned codes and subtract their offset afterwards.
    """
    return 2 * EPSILON * np.abs(x).sum(-1, np.float64, keepdims=True) * np.abs(weights).max(-1)
