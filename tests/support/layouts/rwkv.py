"""RWKV6, and its hybrid with Qwen2."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import save_file

SIZES = {"vocab_size": 160, "hidden_size": 64, "num_hidden_layers": 3, "intermediate_size": 96}
CONFIGS = {
    "rwkv6": {"architectures": ["Rwkv6ForCausalLM"], "head_size": 16, "layer_norm_epsilon": 0.02, "rescale_every": 2},
    "rwkv6qwen2": {"architectures": ["RWKV6Qwen2ForCausalLM"], "num_attention_heads": 4, "num_key_value_heads": 2}
    | {"rms_norm_eps": 0.02, "lora_rank_tokenshift": 8, "lora_rank_decay": 24},
}
MIXES = {"lerp_": "time_maa_", r"\.(?=w[12])": ".time_maa_", r"\.decay": ".time_decay"}
# Applied in order, these lead from GGUF's names to the published ones.
RENAMINGS = {
    "rwkv6": {"token_embd_norm": "blk.0.pre_ln", "token_embd": "rwkv.embeddings", "output_norm": "rwkv.ln_out"}
    | {"^output": "head", "blk": "rwkv.blocks", "attn_norm_2": "ln2", "attn_norm": "ln1", "mix_ln": "mix_ln_x"}
    | {"time_mix_": "attention.", "channel_mix_": "feed_forward.", "first": "time_faaaa", **MIXES},
    "rwkv6qwen2": {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "^output": "lm_head"}
    | {"blk": "model.layers", "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    | {r"ffn_(\w+)": r"mlp.\1_proj", "time_mix_": "self_attn.", "receptance": "q_proj", "key": "k_proj"}
    | {"value": "v_proj", "output": "o_proj", **MIXES},
}


def with_separate_blends(tensors):
    for name in [name for name in tensors if "lerp_fused" in name]:
        tensors |= {name.replace("fused", mix): row for mix, row in zip("wkvrg", tensors.pop(name), strict=True)}
    return {name: data.reshape(1, 1, -1) if "lerp" in name else data for name, data in tensors.items()}


def published_name(architecture, name):
    for pattern, replacement in RENAMINGS[architecture].items():
        name = re.sub(pattern, replacement, name)
    return name.removesuffix(".weight") if ".time_" in name else name


def write_folder(test_data, architecture, folder):
    """The fixture as it would have been before llama.cpp's converter."""
    reader, tensors = gguf.GGUFReader(test_data / "fixtures" / f"{architecture}.gguf"), {}
    for name, data in with_separate_blends({each.name: each.data for each in reader.tensors}).items():
        if architecture == "rwkv6qwen2" and name.endswith(("mix_w1.weight", "mix_w2.weight")):
            data = data.reshape(5, -1)[[3, 1, 2, 0, 4]].reshape(data.shape)
        if architecture == "rwkv6" and name in ("blk.2.time_mix_output.weight", "blk.2.channel_mix_value.weight"):
            data = data * 2
        if name.endswith(("w1.weight", "w2.weight")):
            data = data.swapaxes(-1, -2)
        data = data.reshape(1, 1, -1) if name.endswith("decay.weight") else data
        tensors[published_name(architecture, name)] = np.array(data, order="C")
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": architecture} | SIZES | CONFIGS[architecture]))
    return folder
