"""Tiny seeded random models, written with the `gguf` package."""

import gguf
import numpy as np

from tests.support.vocabulary import VOCAB_SIZE, bpe_metadata

PAGE_BYTES = 64 * 2 * 2 * (16 + 16) * 2  # Of the default model: tokens, layers, KV heads, key and value, F16.

_GRANITE_SCALES = {"embedding_scale": 3.0, "residual_scale": 0.5, "attention.scale": 0.125, "logit_scale": 2.0}

# The gguf package cannot encode K-quants, so their blocks are random bytes with these F16 scales: {offset: scale}.
_K_SCALES = {"Q4_K": {0: 1 / 260, 2: 7.5 / 260}, "Q5_K": {0: 1 / 530, 2: 15.5 / 530}, "Q6_K": {208: 1 / 1370}}


def write_gguf(
    path,
    architecture="llama",
    vocabulary=True,
    *,
    layers=2,
    width=64,
    hidden=96,
    heads=4,
    kv_heads=2,
    head_size=16,
    experts=None,
    shared_hidden=0,
    merged_experts=False,
    biases=False,
    tied=False,
    vocab_size=VOCAB_SIZE,
    context_length=512,
    types="F32",
    keys=None,
    metadata=None,
    tensors=None,
    tensors_per_file=0,
    seed=0,
):
    """Write a model and return its path, which for a split model is that of the first part.

    `hidden`, `heads` and `kv_heads` may be per-layer lists. `experts` defaults to 4 for granitemoe, and makes llama
    Mixtral. `types` is the matrices' type, or a list that they take in turn. `keys` (without the architecture's
    prefix), `metadata` (full keys) and `tensors` replace or add entries, and None removes one.
    """
    experts = 4 * (architecture == "granitemoe") if experts is None else experts
    hyperparameters = {
        "vocab_size": vocab_size,
        "context_length": context_length,
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 0.01,
        "rope.freq_base": 500.0,
        "expert_count": experts or None,
        "expert_used_count": min(experts, 2) or None,
        "expert_shared_feed_forward_length": shared_hidden or None,
        **(_GRANITE_SCALES if architecture.startswith("granite") else {}),
        **(keys or {}),
    }
    values = {f"{architecture}.{key}": value for key, value in hyperparameters.items()}
    values |= bpe_metadata() if vocabulary else {"tokenizer.ggml.model": "none"}

    shapes = {"token_embd": (vocab_size, width), "output_norm": (width,)}
    shapes |= {} if tied else {"output": (vocab_size, width)}
    for layer in range(layers):
        inner, queries, pairs = (int(np.broadcast_to(size, layers)[layer]) for size in (hidden, heads, kv_heads))
        block = _attention_shapes(width, queries * head_size, pairs * head_size)
        block |= _mlp_shapes(width, inner, "_exps", experts) if experts else _mlp_shapes(width, inner)
        block |= {"ffn_gate_inp": (experts, width)} if experts else {}
        block |= _mlp_shapes(width, shared_hidden, "_shexp") if shared_hidden else {}
        if merged_experts:
            del block["ffn_gate_exps"], block["ffn_up_exps"]
            block["ffn_gate_up_exps"] = (experts, 2 * inner, width)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}

    random, types = np.random.default_rng(seed), [types] if isinstance(types, str) else types
    contents = {}
    for index, (name, shape) in enumerate(shapes.items()):
        if len(shape) == 1:
            contents[f"{name}.weight"] = random.uniform(0.5, 1.5, shape).astype(np.float32)
            continue
        kind = "F32" if name.endswith("ffn_gate_inp") else types[index % len(types)]
        # Logits this wide make greedy choices clear, and still leave sampling something to choose from.
        deviation = {"token_embd": 0.3, "output": 2 * width**-0.5}.get(name, shape[-1] ** -0.5)
        contents[f"{name}.weight"] = (_random_matrix(random, shape, kind, deviation), kind)
        if biases and len(shape) == 2 and name.startswith("blk") and not name.endswith(("_inp", "_shexp")):
            contents[f"{name}.bias"] = random.normal(0, 0.3, shape[0]).astype(np.float32)
    return write_file(path, architecture, values | (metadata or {}), contents | (tensors or {}), tensors_per_file)


def write_file(path, architecture, metadata, tensors, tensors_per_file=0):
    """Write any keys and tensors that are not None. A tensor is an array of floats, or (data, type's name)."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_file)
    for key, value in metadata.items():
        if value is not None:
            is_count = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0] if tensors_per_file else path


def _attention_shapes(width, queries, keys):
    projections = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    return {"attn_norm": (width,), **projections, "attn_output": (width, queries), "ffn_norm": (width,)}


def _mlp_shapes(width, hidden, suffix="", *stack):
    shapes = {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    return {name + suffix: (*stack, *shape) for name, shape in shapes.items()}


def _random_matrix(random, shape, kind, deviation):
    element = gguf.GGMLQuantizationType[kind]
    if kind not in _K_SCALES:
        return gguf.quantize(random.standard_normal(shape, np.float32) * np.float32(deviation), element)
    size, block_bytes = gguf.GGML_QUANT_SIZES[element]
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // size, block_bytes), np.uint8)
    for offset, scale in _K_SCALES[kind].items():
        blocks[..., offset : offset + 2] = np.array([scale * deviation], np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)
