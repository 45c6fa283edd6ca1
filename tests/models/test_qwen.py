import pytest

import pyllm
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support import checkpoints
from tests.support.checkpoints import ROTARY, ROTARY_KEYS, edit_folder, edited_gguf, error, fixture_error, save_random

WINDOW = {"use_sliding_window": True, "sliding_window": 9}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}


@pytest.mark.parametrize("suffix", ["gguf", "hf"])
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "qwen3moe"])
def test_fixtures(test_data, each_backend, name, suffix):
    assert fixture_error(test_data, name, test_data / "fixtures" / f"{name}.{suffix}") < 2e-5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2", WINDOW | {"max_window_layers": 1}),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
        ("qwen2_moe", SHARED),
        ("qwen2_moe", SHARED | {"norm_topk_prob": True, "decoder_sparse_step": 2, "fused": True}),
        ("qwen3_moe", EXPERTS | WINDOW | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    ],
)
def test_variants_match_transformers(transformers, tmp_path, model_type, settings):
    expected = save_random(transformers, tmp_path, model_type, **ROTARY, **settings)
    assert error(tmp_path, expected) < 2e-5
    assert error(edit_folder(tmp_path, {"layer_types": None}), expected) < 2e-5


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_the_text_model_of_one_that_sees(transformers, tmp_path, model_type):
    text = ROTARY | {"head_dim": 16, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}
    vision |= dict.fromkeys(["embed_dim", "intermediate_size", "out_hidden_size"], 32)
    kind = "AutoModelForImageTextToText"
    expected = save_random(transformers, tmp_path, model_type, kind, text_config=text, vision_config=vision)
    assert error(tmp_path, expected) < 2e-5


@pytest.mark.parametrize("name", ["qwen2", "qwen3moe"])
def test_a_window_that_is_switched_off(test_data, tmp_path, name):
    folder = checkpoints.copy_folder(test_data / "fixtures" / f"{name}.hf", tmp_path)
    edit_folder(folder, {"sliding_window": 4, "max_window_layers": 0, "layer_types": None})
    assert fixture_error(test_data, name, folder) < 2e-5


def test_an_early_qwen2moe_file_without_the_experts_widths(transformers, tmp_path):
    expected = save_random(transformers, tmp_path, "qwen2_moe", **ROTARY, **SHARED)
    keys = ROTARY_KEYS | {"attention.layer_norm_rms_epsilon": 1e-6, "expert_count": 6, "expert_used_count": 3}
    path = checkpoints.converted(tmp_path, "qwen2moe", keys)
    assert error(path, expected) < 2e-5
    checkpoints.check_chunks_rewinds_and_quantizing(path, expected)
    with pytest.raises(UnsupportedError, match="use_sliding_window"):
        pyllm.load(edit_folder(tmp_path, WINDOW))


@pytest.mark.parametrize(
    ("key", "value"),
    [("expert_count", None), ("expert_count", 0), ("expert_used_count", 9), ("attention.head_count_kv", 3)],
)
def test_inconsistent_metadata(test_data, tmp_path, key, value):
    with pytest.raises(ModelFileError, match=key):
        pyllm.load(edited_gguf(test_data / "fixtures/qwen3moe.gguf", tmp_path / "model.gguf", {key: value}))
