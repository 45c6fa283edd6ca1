import numpy as np
import pytest

import pyllm
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support.checkpoints import (
    SIZES,
    check_chunks_rewinds_and_quantizing,
    copy_folder,
    edit_folder,
    edited_gguf,
    error,
    fixture_error,
    save_random,
    torch_logits,
)

TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
TEXT |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
TEXT |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
DENSE = TEXT | {"intermediate_size": 96}
MOE = TEXT | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
MOE |= {"shared_expert_intermediate_size": 64}
VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 64}


@pytest.mark.parametrize("suffix", ["gguf", "hf"])
@pytest.mark.parametrize("name", ["qwen35", "qwen35-merged"])
def test_fixtures(test_data, each_backend, name, suffix):
    assert fixture_error(test_data, name, test_data / "fixtures" / f"{name}.{suffix}") < 2e-5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_5_text", DENSE | {"rms_norm_eps": 0.05, "attention_bias": True}),
        ("qwen3_5_text", DENSE | {"linear_num_value_heads": 2, "tie_word_embeddings": True}),
        ("qwen3_5_moe_text", MOE),
        ("qwen3_5_moe_text", MOE | {"fused": True}),
    ],
)
def test_variants_match_transformers(transformers, tmp_path, model_type, settings):
    expected = save_random(transformers, tmp_path, model_type, **settings)
    assert error(tmp_path, expected) < 2e-5
    assert error(edit_folder(tmp_path, {"layer_types": None, "full_attention_interval": 2}), expected) < 2e-5


@pytest.mark.parametrize(("model_type", "text"), [("qwen3_5", DENSE), ("qwen3_5_moe", MOE)])
def test_the_text_model_of_one_that_sees(transformers, tmp_path, model_type, text):
    kind = "AutoModelForImageTextToText"
    expected = save_random(transformers, tmp_path, model_type, kind, text_config=text, vision_config=VISION)
    edit_folder(tmp_path, {}, lambda tensors: tensors | {"mtp.layers.0.input_layernorm.weight": np.ones(64)})
    assert error(tmp_path, expected) < 2e-5


def test_chunks_rewinds_and_quantizing_with_experts(transformers, tmp_path):
    save_random(transformers, tmp_path, "qwen3_5_moe_text", **MOE)
    # These norms add 1 to their weights. At the full size, each branch would swamp the stream and double its errors.
    edit_folder(tmp_path, {}, lambda tensors: {name: data / 3 for name, data in tensors.items()})
    check_chunks_rewinds_and_quantizing(tmp_path, torch_logits(transformers, tmp_path))


@pytest.mark.parametrize(
    "keys",
    [
        {"attention.recurrent_layers": None, "full_attention_interval": None},
        {"full_attention_interval": 2},
        {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, True, True, False, False]},
    ],
)
def test_which_layers_are_recurrent(test_data, tmp_path, keys):
    path = edited_gguf(test_data / "fixtures/qwen35.gguf", tmp_path / "model.gguf", keys)
    assert fixture_error(test_data, "qwen35", path) < 2e-5


def test_attention_with_merged_projections(test_data, tmp_path):
    def merged(tensors):
        parts = [tensors.pop(f"blk.3.attn_{part}.weight") for part in "qkv"]
        return tensors | {"blk.3.attn_qkv.weight": np.concatenate(parts)}

    path = edited_gguf(test_data / "fixtures/qwen35.gguf", tmp_path / "model.gguf", {}, merged)
    assert fixture_error(test_data, "qwen35", path) < 2e-5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("ssm.group_count", 3),
        ("ssm.time_step_rank", 6),
        ("ssm.state_size", 0),
        ("attention.recurrent_layers", [True, False]),
        ("attention.head_count_kv", 3),
    ],
)
def test_inconsistent_metadata(test_data, tmp_path, key, value):
    with pytest.raises(ModelFileError, match=key):
        pyllm.load(edited_gguf(test_data / "fixtures/qwen35.gguf", tmp_path / "model.gguf", {key: value}))


@pytest.mark.parametrize(("key", "value"), [("attn_output_gate", False), ("output_gate_type", "sigmoid")])
def test_settings_that_are_not_implemented(test_data, tmp_path, key, value):
    with pytest.raises(UnsupportedError, match=key):
        pyllm.load(edit_folder(copy_folder(test_data / "fixtures/qwen35.hf", tmp_path), {key: value}))
