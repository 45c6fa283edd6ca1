"""A file that lacks a tensor of its family is refused, also where other families do without that tensor."""

import re

import pytest
from safetensors.numpy import load_file

import pyllm
from pyllm.errors import ModelFileError
from tests.support.checkpoints import ROTARY, copy_folder, edit_folder, error, save_random
from tests.support.variants import Contents

# What llama.cpp's loader lets each fixture do without.
OPTIONAL = {
    "bailingmoe2": "exp_probs_b",
    "bert": "token_types",
    "gemma4": r"layer_output_scale|attn_[kv]\b|attn_k_norm",
    "gpt-oss": None,
    "llada-moe": None,
    "mamba": "^output.weight",
    "mamba2": "^output.weight",
    "rwkv6": "lerp_fused",
    "rwkv6qwen2": "lerp_fused|(key|value|receptance).bias",
    "wavtokenizer-dec": None,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "bloom": {},
    "gemma2": {"attention_bias": True},
    "glm4_moe": EXPERTS | {"n_routed_experts": 2, "first_k_dense_replace": 0, "attention_bias": True},
    "gpt2": {},
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mamba": {"use_bias": True},
    "qwen2_moe": EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 16},
    "qwen3": {"attention_bias": True},
}


def one_of_each_kind(names):
    return {re.sub(r"\d+\.", "", name, count=1): name for name in names}.values()


def without(name):
    return lambda tensors: {key: values for key, values in tensors.items() if key != name}


@pytest.mark.parametrize("fixture", OPTIONAL)
def test_a_file_needs_its_tensors(test_data, tmp_path, fixture):
    contents = Contents.read(test_data / f"fixtures/{fixture}.gguf")
    for name in one_of_each_kind(contents.tensors):
        if not re.search(OPTIONAL[fixture] or "^$", name):
            with pytest.raises(ModelFileError, match=f"lacks the tensor '{name.replace('qkv', 'q')}'"):
                pyllm.load(contents.edited(tensors={name: None}).write(tmp_path))


@pytest.mark.parametrize("model_type", MODELS)
def test_a_folder_needs_the_tensors_that_its_settings_call_for(transformers, tmp_path, model_type):
    save_random(transformers, tmp_path / "whole", model_type, **ROTARY | MODELS[model_type])
    for name in one_of_each_kind(load_file(tmp_path / "whole/model.safetensors")):
        folder = edit_folder(copy_folder(tmp_path / "whole", tmp_path / "less"), tensors=without(name))
        with pytest.raises(ModelFileError, match=r"lacks the tensor|is missing|no 'lm_head|the metadata calls for"):
            pyllm.load(folder)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt_oss", {"num_local_experts": 4, "attention_bias": False, "tie_word_embeddings": True}),
        ("mamba", {"use_conv_bias": False}),
        ("qwen2_moe", MODELS["qwen2_moe"] | {"qkv_bias": False, "tie_word_embeddings": True}),
    ],
)
def test_a_folders_settings_can_waive_a_tensor(transformers, tmp_path, model_type, settings):
    expected = save_random(transformers, tmp_path, model_type, **ROTARY | settings)
    assert error(tmp_path, expected) < 2e-5
