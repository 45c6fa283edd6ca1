"""Attention and experts in float64 NumPy, for the families that transformers lacks."""

import numpy as np


def softcap(x, limit):
    return limit * np.tanh(x / limit) if limit else x


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


class Blocks:
    """The parts of a model, over the `Contents` of its file."""

    def __init__(self, contents):
        self.keys = contents.keys
        self.weights = {name.removesuffix(".weight"): each.astype(float) for name, each in contents.tensors.items()}
        self.head_size = len(self.weights["blk.0.attn_q"]) // self.keys["attention.head_count"]

    def linear(self, name, x):
        return x @ self.weights[name].T

    def norm(self, name, x):
        mean_square = (x**2).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + self.keys["attention.layer_norm_rms_epsilon"]) * self.weights[name]

    def output(self, x):
        return self.linear("output" if "output" in self.weights else "token_embd", self.norm("output_norm", x))

    def frequencies(self, base):
        return base ** -(np.arange(0, self.head_size, 2) / self.head_size)

    def attention(self, block, x, frequencies, *, scale, magnitude=1, window=np.inf, limit=0):
        """RoPE pairs the two halves of a head."""
        positions = np.arange(len(x))
        q, k, v = (self.linear(f"{block}.attn_{part}", x).reshape(len(x), -1, self.head_size) for part in "qkv")
        turns = magnitude * np.exp(1j * positions[:, None, None] * frequencies)
        q, k = ((first + 1j * second) * turns for first, second in (np.split(each, 2, -1) for each in (q, k)))
        k, v = (each.repeat(q.shape[1] // each.shape[1], axis=1) for each in (k, v))
        scores = softcap(np.einsum("qhd,khd->hqk", q, k.conj()).real * scale, limit)
        age = positions[:, None] - positions
        scores[:, (age < 0) | (age >= window)] = -np.inf
        return self.linear(f"{block}.attn_output", np.einsum("hqk,khd->qhd", softmax(scores), v).reshape(len(x), -1))

    def experts(self, block, x, shares, activation):
        """The best `shares` are renormalised."""
        shares = shares * (shares >= np.sort(shares)[:, -self.keys["expert_used_count"], None])
        gate, up, down = (self.weights[f"{block}.ffn_{part}_exps"] for part in ("gate", "up", "down"))
        inner = activation(np.einsum("efd,td->tef", gate, x)) * np.einsum("efd,td->tef", up, x)
        return np.einsum("edf,tef,te->td", down, inner, shares / shares.sum(-1, keepdims=True))
