"""Llama, Mixtral and Granite in float64 NumPy, over the `gguf` package's reader. It shares nothing with pyllm."""

import math

import gguf
import numpy as np

from tests.support.blocks import softmax


def relative_error(logits, expected):
    """The largest difference, as a share of the expected values' range."""
    assert logits.shape == expected.shape
    return float(np.abs(logits - expected).max() / np.ptp(expected))


def random_ids(count, vocabulary_size=256, seed=0):
    return np.random.default_rng(seed).integers(vocabulary_size, size=count).tolist()


def expected_logits(path, ids):
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    prefix = f"{architecture}."
    keys = {name.removeprefix(prefix): field.contents() for name, field in reader.fields.items() if prefix in name}
    weights = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type).astype(float) for tensor in reader.tensors}

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        mean_square = (x**2).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + keys["attention.layer_norm_rms_epsilon"]) * weights[f"{name}.weight"]

    def mlp(block, x, suffix=""):
        inner = _silu(linear(f"{block}.ffn_gate{suffix}", x)) * linear(f"{block}.ffn_up{suffix}", x)
        return linear(f"{block}.ffn_down{suffix}", inner)

    def experts(block, x):
        if (merged := weights.get(f"{block}.ffn_gate_up_exps.weight")) is not None:
            gates, ups = np.split(merged, 2, axis=1)
        else:
            gates, ups = weights[f"{block}.ffn_gate_exps.weight"], weights[f"{block}.ffn_up_exps.weight"]
        downs, result = weights[f"{block}.ffn_down_exps.weight"], np.zeros_like(x)
        for token, shares in enumerate(softmax(linear(f"{block}.ffn_gate_inp", x))):
            best = np.argsort(-shares)[: keys["expert_used_count"]]
            for expert in best:
                inner = _silu(gates[expert] @ x[token]) * (ups[expert] @ x[token])
                result[token] += shares[expert] / shares[best].sum() * (downs[expert] @ inner)
        return result + (mlp(block, x, "_shexp") if keys.get("expert_shared_feed_forward_length") else 0)

    def attention(block, layer, x):
        heads = np.broadcast_to(keys["attention.head_count"], keys["block_count"])[layer]
        size = keys.get("attention.key_length", keys["embedding_length"] // heads)
        q, k, v = (linear(f"{block}.attn_{name}", x).reshape(len(x), -1, size) for name in "qkv")
        if architecture != "granite" or keys.get("rope.scaling.finetuned", True):
            q, k = (_rope(each, keys, weights.get("rope_freqs.weight", 1)) for each in (q, k))
        k, v = (each.repeat(heads // each.shape[1], axis=1) for each in (k, v))
        scores = np.einsum("qhd,khd->hqk", q, k) * (keys.get("attention.scale") or size**-0.5)
        age = np.arange(len(x))[:, None] - np.arange(len(x))
        scores[:, (age < 0) | (age >= _window(keys, layer))] = -np.inf
        return linear(f"{block}.attn_output", np.einsum("hqk,khd->qhd", softmax(scores), v).reshape(len(x), -1))

    residual_scale = keys.get("residual_scale") or 1
    x = weights["token_embd.weight"][ids] * (keys.get("embedding_scale") or 1)
    for layer in range(keys["block_count"]):
        block = f"blk.{layer}"
        x = x + residual_scale * attention(block, layer, norm(f"{block}.attn_norm", x))
        x = x + residual_scale * (experts if "expert_count" in keys else mlp)(block, norm(f"{block}.ffn_norm", x))
    output = "output" if "output.weight" in weights else "token_embd"
    return linear(output, norm("output_norm", x)) / keys.get("logit_scale", 1)


def _window(keys, layer):
    pattern = keys.get("attention.sliding_window_pattern", [True] * keys["block_count"])
    slides = pattern[layer] if isinstance(pattern, list) else layer % pattern < pattern - 1
    return keys.get("attention.sliding_window", math.inf) if slides else math.inf


def _rope(x, keys, divisors):
    size, base = keys.get("rope.dimension_count", x.shape[-1]), keys.get("rope.freq_base", 10000)
    kind, factor = keys.get("rope.scaling.type", "linear"), keys.get("rope.scaling.factor", 1)
    pairs, magnitude = np.arange(size // 2), keys.get("rope.scaling.attn_factor", 1)
    frequencies = base ** (-2 * pairs / size) / divisors
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        length = keys.get("rope.scaling.original_context_length", keys["context_length"])
        fast, slow = (size * math.log(length / (2 * math.pi * beta)) / (2 * math.log(base)) for beta in (32, 1))
        low, high = max(0, math.floor(fast)), min(size - 1, math.ceil(slow))
        kept = 1 - np.clip((pairs - low) / max(0.001, high - low), 0, 1)
        frequencies *= kept + (1 - kept) / factor
        magnitude *= 1 + 0.1 * math.log(factor)
    turns = magnitude * np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
    turned = (x[..., 0:size:2] + 1j * x[..., 1:size:2]) * turns
    return np.concatenate([np.ascontiguousarray(turned).view(float), x[..., size:]], axis=-1)


def _silu(x):
    return x / (1 + np.exp(-x))
