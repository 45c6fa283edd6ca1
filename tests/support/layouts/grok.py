"""Grok's three layouts, and its files for several devices."""

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.variants import Contents

COMMON = {"vocab_size": 160, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
COMMON |= {"num_key_value_heads": 2, "rms_norm_eps": 0.02, "rope_theta": 500, "num_experts_per_tok": 2}
GROK1 = COMMON | {"intermediate_size": 24, "max_position_embeddings": 256, "attn_output_multiplier": 0.4}
GROK1 |= {"embedding_multiplier_scale": 6, "output_multiplier_scale": 0.8, "max_attn_value": 4}
GROK2 = COMMON | {"intermediate_size": 96, "moe_intermediate_size": 24, "max_position_embeddings": 1024}
GROK2 |= {"embedding_multiplier_scale": 5, "output_multiplier_scale": 0.5, "residual_moe": True, "head_dim": 16}
GROK2 |= {"attn_logit_softcapping": 4, "final_logit_softcapping": 5, "router_logit_softcapping": 30}
GROK2 |= {"rope_type": "original", "original_max_position_embeddings": 256, "scaling_factor": 4, "beta_fast": 8}
GROK2 |= {"beta_slow": 1, "extrapolation_factor": 1, "attn_factor": 1, "sliding_window_size": -1}
GROK2 |= {"attn_temperature_len": 1024}
# GGUF's name, then that in each model type's checkpoint.
NAMES = """
    token_embd         transformer.in_out_embed     model.embed_tokens             model.embed_tokens
    output_norm        transformer.rms_norm         model.norm.scale               model.norm
    output             -                            -                              lm_head
    attn_norm          rms_norm                     pre_attn_norm.scale            pre_attn_norm
    attn_output_norm   rms_norm_1                   post_attn_norm.scale           post_attn_norm
    ffn_norm           rms_norm_2                   pre_moe_norm.scale             pre_moe_norm
    layer_output_norm  rms_norm_3                   post_moe_norm.scale            -
    post_ffw_norm      -                            -                              post_moe_norm
    attn_q             multi_head_attention.query   attn.q_proj                    self_attn.q_proj
    attn_k             multi_head_attention.key     attn.k_proj                    self_attn.k_proj
    attn_v             multi_head_attention.value   attn.v_proj                    self_attn.v_proj
    attn_output        multi_head_attention.linear  attn.o_proj                    self_attn.o_proj
    ffn_gate_inp       router                       moe_block.gate                 block_sparse_moe.gate
    ffn_gate_exps      moe.{}.linear                moe_block.experts.{}.linear    block_sparse_moe.experts.{}.w1
    ffn_down_exps      moe.{}.linear_1              moe_block.experts.{}.linear_1  block_sparse_moe.experts.{}.w2
    ffn_up_exps        moe.{}.linear_v              moe_block.experts.{}.linear_v  block_sparse_moe.experts.{}.w3
    ffn_gate           -                            -                              mlp.gate_proj
    ffn_down           -                            -                              mlp.down_proj
    ffn_up             -                            -                              mlp.up_proj
"""
LAYOUTS = {
    "grok": ("grok1", "transformer.decoder_layer", GROK1 | {"architectures": ["GrokForCausalLM"]}),
    "grok-1": ("grok1", "model.layers", GROK1 | {"architectures": ["Grok1ModelForCausalLM"], "num_experts": 8}),
    "git": ("grok2", "model.layers", GROK2 | {"architectures": ["Grok1ForCausalLM"], "num_local_experts": 8}),
}


def write_folder(test_data, folder, model_type):
    """Returns the GGUF file whose tensors it has."""
    fixture, blocks, config = LAYOUTS[model_type]
    names = {row[0]: row[1 + list(LAYOUTS).index(model_type)] for row in map(str.split, NAMES.strip().splitlines())}
    path = test_data / f"fixtures/{fixture}.gguf"
    Contents.read(path).write_folder(folder, config | {"model_type": model_type}, names, blocks, names)
    return path


def split_among_devices(folder, devices=4):
    """As Grok-2 is published: no index, and a slice of every expert in each device's files."""
    files = {}
    for name, values in load_file(folder / "model.safetensors").items():
        if ".experts." not in name:
            files.setdefault("00000-TP-common", {})[name] = values
            continue
        matrix = int(name.removesuffix(".weight")[-1])
        for rank, part in enumerate(np.split(values, devices, axis=int(matrix == 2))):
            files.setdefault(f"{5 + matrix:05}-TP-{rank:03}", {})[name] = part.copy()
    (folder / "model.safetensors").unlink()
    for name, tensors in files.items():
        save_file(tensors, folder / f"pytorch_model-{name}.safetensors")
