"""Every op of `pyllm._graph` again, in NumPy and float64, for one sequence that starts at position 0."""

import numpy as np

from tests.core.matrices import QUANTIZED_TYPES, block_size


class Array(np.ndarray):
    """An array with the methods of a tensor."""

    def swap_axes(self, first, second):
        return self.swapaxes(first, second)

    def broadcast_to(self, rows, *shape):
        padded = self.reshape(rows, *[1] * (1 + len(shape) - self.ndim), *self.shape[1:])
        return np.broadcast_to(padded, (rows, *shape), subok=True)


def rounded_for(matrix, x):
    """A quantized matrix meets activations of 8 bits. The codes are chosen in float32."""
    if matrix.kind not in QUANTIZED_TYPES:
        return x
    blocks = np.asarray(x, np.float32).reshape(-1, block_size(matrix.kind))
    magnitudes = np.abs(blocks).max(-1, keepdims=True)
    magnitudes = np.maximum(magnitudes, np.abs(blocks[:, ::2] + blocks[:, 1::2]).max(-1, keepdims=True))
    return (np.rint(blocks * (127 / magnitudes)) * (magnitudes.astype(float) / 127)).reshape(x.shape)


class Definitions:
    copy, exp, tanh = staticmethod(np.copy), np.exp, np.tanh

    def __init__(self, tokens, output_rows):
        self.tokens, self.output_rows = tokens, output_rows

    def constant(self, value):
        return np.asarray(value, float).view(Array)

    def concat(self, a, b, axis):
        return np.concatenate([a, b], axis)

    def gather(self, matrix, ids):
        return matrix.values[ids]

    def select_outputs(self, x):
        return x[self.output_rows]

    def sigmoid(self, x):
        return np.exp(-np.logaddexp(0, -x))

    def relu(self, x):
        return np.maximum(x, 0)

    def silu(self, x):
        return x * self.sigmoid(x)

    def gelu(self, x):
        return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    def softmax(self, x):
        terms = np.exp(x - x.max(-1, keepdims=True))
        return terms / terms.sum(-1, keepdims=True)

    def rms_norm(self, x, epsilon):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon)

    def layer_norm(self, x, epsilon):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)

    def rope_table(self, frequencies, magnitude=1.0):
        angles = np.outer(np.arange(self.tokens), frequencies).astype(np.float32).astype(float)
        return magnitude * np.stack([np.cos(angles), np.sin(angles)], 1)

    def rope(self, x, table, *, interleaved):
        pairs = table.shape[-1]
        order = np.arange(2 * pairs)
        real, imaginary = order.reshape(pairs, 2).T if interleaved else order.reshape(2, pairs)
        turned = (x[..., real] + 1j * x[..., imaginary]) * (table[:, None, 0] + 1j * table[:, None, 1])
        result = x.copy()
        result[..., real], result[..., imaginary] = turned.real, turned.imag
        return result

    def attention(self, queries, keys, values, *, scale, window=0):
        keys, values = (np.repeat(x, queries.shape[1] // x.shape[1], 1) for x in (keys, values))
        age = np.subtract.outer(np.arange(self.tokens), np.arange(self.tokens))
        visible = (age >= 0) & (age < (window or self.tokens))
        scores = np.where(visible, scale * np.einsum("qhi,khi->hqk", queries, keys), -np.inf)
        return np.einsum("hqk,khi->qhi", self.softmax(scores), values)

    def matmul(self, matrix, x):
        return rounded_for(matrix, x) @ matrix.values.T.astype(float)

    def moe_route(self, logits, used, *, sigmoid=False, normalize=False):
        choices = np.argsort(-np.fmax(logits, -np.inf), axis=-1, kind="stable")[:, :used]
        weights = np.take_along_axis(self.sigmoid(logits) if sigmoid else self.softmax(logits), choices, -1)
        return choices, weights / np.fmax(weights.sum(-1, keepdims=True), 2.0**-14) if normalize else weights

    def expert_matmul(self, matrix, x, choices):
        vectors = rounded_for(matrix, x).reshape(self.tokens, -1, x.shape[-1], 1)
        return (matrix.values[choices] @ vectors)[..., 0]


def define(function, *arguments, output_rows=()):
    """What `function(ops, *arguments)` means, as a list of arrays."""
    arrays = [x for x in arguments if isinstance(x, np.ndarray)]
    operands = [
        x.astype(float).view(Array) if isinstance(x, np.ndarray) and x.dtype == np.float32 else x for x in arguments
    ]
    with np.errstate(all="ignore"):
        results = function(Definitions(len(arrays[0]), list(output_rows)), *operands)
    return [np.asarray(result) for result in (results if isinstance(results, list | tuple) else [results])]
