"""Every op of `pyllm._graph` again, in NumPy and float64, for one sequence that starts at position 0."""

import dataclasses
import math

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
    blocks = np.asarray(x, np.float32).reshape(-1, 256 if block_size(matrix.kind) == 256 else 32)
    magnitudes = np.abs(blocks).max(-1, keepdims=True)
    magnitudes = np.maximum(magnitudes, np.abs(blocks[:, ::2] + blocks[:, 1::2]).max(-1, keepdims=True))
    return (np.rint(blocks * (127 / magnitudes)) * (magnitudes.astype(float) / 127)).reshape(x.shape)


def best_first(scores):
    """NaN counts as minus infinity, and ties go to the lower index."""
    return np.argsort(-np.fmax(scores, -np.inf), axis=-1, kind="stable")


def extended(bias, reach):
    """A table of biases, continued in straight lines to a longer reach."""
    steps = np.arange(1, reach - bias.shape[1] // 2 + 1)
    earlier = bias[:, :1] + steps[::-1] * (bias[:, :1] - bias[:, 1:2])
    return np.concatenate([earlier, bias, bias[:, -1:] + steps * (bias[:, -1:] - bias[:, -2:-1])], 1)


@dataclasses.dataclass
class Memory:
    keys: np.ndarray
    values: np.ndarray
    visible: np.ndarray | bool = True  # [queries, keys]


class Definitions:
    copy, exp, log, floor, tanh = staticmethod(np.copy), np.exp, np.log, np.floor, np.tanh
    minimum, maximum = np.minimum, np.maximum

    def __init__(self, tokens, output_rows):
        self.tokens, self.output_rows = tokens, output_rows

    def constant(self, value):
        return np.asarray(value, float).view(Array)

    def positions(self):
        return np.arange(self.tokens)

    def to_float(self, x):
        return x.astype(float)

    def concat(self, a, b, axis):
        return np.concatenate([a, b], axis)

    def gather(self, matrix, ids):
        return matrix.values[ids]

    def select_outputs(self, x):
        return x[self.output_rows]

    def sigmoid(self, x):
        return np.exp(-np.logaddexp(0, -x))

    def softplus(self, x):
        return np.logaddexp(0, x)

    def relu(self, x):
        return np.maximum(x, 0)

    def silu(self, x):
        return x * self.sigmoid(x)

    def gelu(self, x):
        return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    def gelu_erf(self, x):
        return 0.5 * x * np.vectorize(math.erfc)(-x / np.sqrt(2))

    def softmax(self, x):
        terms = np.exp(x - x.max(-1, keepdims=True))
        return terms / terms.sum(-1, keepdims=True)

    def rms_norm(self, x, epsilon):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon)

    def layer_norm(self, x, epsilon):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)

    def group_norm(self, x, epsilon):
        return (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + epsilon)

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

    def remember(self, keys, values=None, *, window=0, block=1, value_size=0):
        query, key = np.ogrid[: self.tokens, : self.tokens]
        visible = (key // block <= query // block) & (np.abs(key - query) < (window or self.tokens))
        return Memory(keys, keys[..., :value_size] if values is None else values, visible)

    def attend(self, queries, memory, *, scale, softcap=0.0, sinks=None, bias=None):
        heads, length = queries.shape[1], len(memory.keys)
        keys, values = (np.repeat(x, heads // x.shape[1], 1).swapaxes(0, 1) for x in (memory.keys, memory.values))
        scores = scale * queries.swapaxes(0, 1) @ keys.swapaxes(1, 2)
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        if bias is not None:
            table = extended(bias.astype(float), max(length, self.tokens))
            scores += table[:, table.shape[1] // 2 + np.arange(length) - np.arange(self.tokens)[:, None]]
        extra = np.broadcast_to(-np.inf if sinks is None else sinks[:, None, None], (heads, self.tokens, 1))
        weights = self.softmax(np.concatenate([np.where(memory.visible, scores, -np.inf), extra], -1))
        return (weights[..., :-1] @ values).swapaxes(0, 1)

    def attention(self, queries, keys, values, *, scale, window=0):
        return self.attend(queries, self.remember(keys, values, window=window), scale=scale)

    def matmul(self, matrix, x):
        return (matrix.values.astype(float) @ rounded_for(matrix, x)[..., None])[..., 0]

    def moe_route(
        self, logits, used, *, sigmoid=False, normalize=False, bias=None, groups=1, groups_used=1, group_terms=2
    ):
        shares = self.sigmoid(logits) if sigmoid else self.softmax(logits)
        scores = shares + bias if bias is not None else shares if groups > 1 else logits
        if groups > 1:
            grouped = np.fmax(scores, -np.inf).reshape(len(scores), groups, -1)
            losers = best_first(np.sort(grouped)[..., -group_terms:].sum(-1))[:, groups_used:]
            np.put_along_axis(grouped, losers[..., None], -np.inf, 1)
            scores = grouped.reshape(scores.shape)
        choices = best_first(scores)[:, :used]
        weights = np.take_along_axis(shares, choices, -1)
        return choices, weights / np.fmax(weights.sum(-1, keepdims=True), 2.0**-14) if normalize else weights

    def expert_matmul(self, matrix, x, choices):
        vectors = rounded_for(matrix, x).reshape(self.tokens, -1, x.shape[-1], 1)
        return (matrix.values[choices] @ vectors)[..., 0]

    def neighbours(self, x, before, after=0):
        padded = np.pad(x, [(before, after)] + [(0, 0)] * (x.ndim - 1))
        return np.stack([padded[shift : shift + self.tokens] for shift in range(before + 1 + after)], 1)

    def ssm_scan(self, x, step, rates, write, read):
        state, results = np.zeros(rates.shape), []
        for token in range(self.tokens):
            state = np.exp(step[token] * rates) * state + np.outer(write[token], step[token] * x[token])
            results.append(read[token] @ state)
        return np.array(results)

    def linear_attention(self, queries, keys, values, decay, *, rate=None, read_first=False):
        queries, keys = (np.repeat(x, values.shape[1] // x.shape[1], 1)[:, :, None] for x in (queries, keys))
        state, results = np.zeros((values.shape[1], keys.shape[-1], values.shape[-1])), []
        for token in range(self.tokens):
            earlier, decayed, written = state, decay[token][..., None] * state, values[token][:, None]
            if rate is not None:
                written = rate[token][:, None, None] * (written - keys[token] @ decayed)
            state = decayed + keys[token].swapaxes(1, 2) @ written
            results.append(queries[token] @ (earlier if read_first else state))
        return np.array(results)[:, :, 0]


def define(function, *arguments, output_rows=()):
    """What `function(ops, *arguments)` means, as a list of arrays."""
    arrays = [x for x in arguments if isinstance(x, np.ndarray)]
    operands = [
        x.astype(float).view(Array) if isinstance(x, np.ndarray) and x.dtype == np.float32 else x for x in arguments
    ]
    with np.errstate(all="ignore"):
        results = function(Definitions(len(arrays[0]), list(output_rows)), *operands)
    return [np.asarray(result) for result in (results if isinstance(results, list | tuple) else [results])]
