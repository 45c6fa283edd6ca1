"""Grok against llama.cpp's outputs, and against NumPy where its table for GELU would hide small errors."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pyllm
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support.blocks import Blocks, softcap, softmax
from tests.support.forward import random_ids, relative_error
from tests.support.variants import Contents, all_logits, edit_config

IDS = random_ids(40, 160)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def numpy_logits(contents, ids):
    model, keys = Blocks(contents), contents.keys
    frequencies, magnitude = model.frequencies(keys["rope.freq_base"]), 1
    if factor := keys.get("rope.scaling.factor"):
        turns = np.array([keys.get("rope.scaling.yarn_beta_fast", 8), keys.get("rope.scaling.yarn_beta_slow", 1)])
        wavelengths = keys["rope.scaling.original_context_length"] / (2 * np.pi * turns)
        low, high = model.head_size / 2 * np.log(wavelengths) / np.log(keys["rope.freq_base"])
        kept = np.interp(np.arange(len(frequencies)), [np.floor(low), np.ceil(high)], [1, 0])
        kept *= keys.get("rope.scaling.yarn_ext_factor", 1)
        frequencies, magnitude = frequencies * (kept + (1 - kept) / factor), 1 + 0.1 * np.log(factor)
    options = {"scale": keys.get("attention.output_scale", 0.08838834764831845), "magnitude": magnitude}
    options["limit"] = keys.get("attn_logit_softcapping", 30)

    x = model.weights["token_embd"][ids] * keys.get("embedding_scale", 78.38367176906169)
    for block in (f"blk.{layer}" for layer in range(keys["block_count"])):
        attended = model.attention(block, model.norm(f"{block}.attn_norm", x), frequencies, **options)
        x = x + model.norm(f"{block}.attn_output_norm", attended)
        h = model.norm(f"{block}.ffn_norm", x)
        y = model.experts(block, h, softmax(model.linear(f"{block}.ffn_gate_inp", h)), gelu)
        if f"{block}.ffn_up" in model.weights:
            inner = gelu(model.linear(f"{block}.ffn_gate", h)) * model.linear(f"{block}.ffn_up", h)
            x = x + model.norm(f"{block}.post_ffw_norm", (y + model.linear(f"{block}.ffn_down", inner)) / np.sqrt(2))
        else:
            x = x + model.norm(f"{block}.layer_output_norm", y)
    return softcap(model.output(x) * keys.get("logit_scale", 0.5773502691896257), keys.get("final_logit_softcapping"))


@pytest.mark.parametrize("name", ["grok1", "grok1-legacy", "grok2"])
def test_fixtures(test_data, name):
    path, expected = test_data / f"fixtures/{name}.gguf", np.load(test_data / f"fixtures/{name}.npz")
    logits = all_logits(path, expected["tokens"])
    assert relative_error(logits, expected["logits"]) < 5e-3
    assert relative_error(logits, numpy_logits(Contents.read(path), expected["tokens"])) < 2e-5


@pytest.mark.parametrize(
    "keys",
    [
        dict.fromkeys(f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow", "ext_factor")),
        {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 4.0, "rope.scaling.yarn_ext_factor": 0.5},
        {"attn_logit_softcapping": 0.0, "final_logit_softcapping": None},
        {"attention.temperature_length": 4, "router_logit_softcapping": 0.5, "rope.scaling.yarn_attn_factor": 2.0},
    ],
)
def test_other_keys(test_data, tmp_path, keys):
    contents = Contents.read(test_data / "fixtures/grok2.gguf").edited(keys)
    assert relative_error(all_logits(contents.write(tmp_path), IDS), numpy_logits(contents, IDS)) < 2e-5


@pytest.mark.parametrize("keys", [{"expert_count": None}, {"expert_used_count": 9}, {"logit_scale": -1.0}])
def test_bad_keys_are_named(test_data, tmp_path, keys):
    with pytest.raises(ModelFileError, match=f"grok.{next(iter(keys))}"):
        pyllm.load(Contents.read(test_data / "fixtures/grok1.gguf").edited(keys).write(tmp_path))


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


@pytest.mark.parametrize("model_type", LAYOUTS)
def test_a_folder_gives_the_bits_of_its_gguf(test_data, tmp_path, model_type):
    path = write_folder(test_data, tmp_path, model_type)
    assert np.array_equal(all_logits(tmp_path, IDS), all_logits(path, IDS))


@pytest.mark.parametrize(
    "settings", [{"architectures": ["GitForCausalLM"]}, {"rope_type": "yarn_log"}, {"sliding_window_size": 8}]
)
def test_other_models_are_refused(test_data, tmp_path, settings):
    write_folder(test_data, tmp_path, "git")
    edit_config(tmp_path, **settings)
    with pytest.raises(UnsupportedError, match=next(iter(settings))):
        pyllm.load(tmp_path)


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


def test_tensor_parallel_files_are_joined(test_data, tmp_path):
    path = write_folder(test_data, tmp_path, "git")
    split_among_devices(tmp_path)
    assert np.array_equal(all_logits(tmp_path, IDS), all_logits(path, IDS))


@pytest.mark.parametrize(
    ("lost", "message"),
    [("00007-TP-001", "00007-TP-001"), ("00006-TP-003", "00006-TP-003"), ("*-TP-003", "ffn_gate_exps")],
)
def test_a_missing_slice_is_noticed(test_data, tmp_path, lost, message):
    write_folder(test_data, tmp_path, "git")
    split_among_devices(tmp_path)
    for path in tmp_path.glob(f"pytorch_model-{lost}.safetensors"):
        path.unlink()
    with pytest.raises(ModelFileError, match=message):
        pyllm.load(tmp_path)
