"""LLaDA-MoE."""

import json

import gguf
from safetensors.numpy import save_file


def write_folder(test_data, folder, **settings):
    """The fixture's weights under their published names."""
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(test_data / "fixtures/llada-moe.gguf").tensors}
    names = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
    block = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "mlp.gate": "ffn_gate_inp"}
    block |= {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"} | {"self_attn.o_proj": "attn_output"}
    block |= {f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"}
    names |= {f"model.layers.{layer}.{old}": f"blk.{layer}.{new}" for layer in range(2) for old, new in block.items()}
    tensors = {f"{old}.weight": stored[f"{new}.weight"] for old, new in names.items()}
    tensors |= {
        f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight": matrix
        for layer in range(2)
        for part in ("gate", "up", "down")
        for expert, matrix in enumerate(stored[f"blk.{layer}.ffn_{part}_exps.weight"])
    }
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "llada", "architectures": ["LLaDAMoEModel"], "vocab_size": 160, "hidden_size": 64}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 500}
    config |= {"num_experts": 8, "num_experts_per_tok": 2, "expert_intermediate_size": 24, "rms_norm_eps": 0.02}
    config |= {"dense_intermediate_size": 96, "qk_layernorm": True, "clip_qkv": None, "norm_topk_prob": None}
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder
