import numpy as np
import pytest

import pyllm
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support.checkpoints import ROTARY, copy_folder, edit_folder, edited_gguf, error, fixture_error, save_random

# With these names, transformers' GLM-4.5 is the same network.
FROM_GLM = {
    "embed_tokens": "word_embeddings",
    "self_attn.q_proj": "attention.query_key_value",
    "self_attn.o_proj": "attention.dense",
    "self_attn.q_norm": "attention.query_layernorm",
    "self_attn.k_norm": "attention.key_layernorm",
    "e_score_correction_bias": "expert_bias",
}


@pytest.mark.parametrize("suffix", ["gguf", "hf"])
def test_fixture(test_data, each_backend, suffix):
    assert fixture_error(test_data, "bailingmoe2", test_data / f"fixtures/bailingmoe2.{suffix}") < 2e-5


def with_a_fourth_block(tensors):
    return tensors | {name.replace(".2.", ".3.", 1): tensors[name] for name in tensors if name.split(".", 2)[1] == "2"}


def test_a_prediction_block_is_skipped(test_data, tmp_path):
    keys = {"block_count": 4, "nextn_predict_layers": 1}
    path = edited_gguf(test_data / "fixtures/bailingmoe2.gguf", tmp_path / "model.gguf", keys, with_a_fourth_block)
    assert fixture_error(test_data, "bailingmoe2", path) < 2e-5

    folder = copy_folder(test_data / "fixtures/bailingmoe2.hf", tmp_path / "folder")
    extra = {"model.layers.3.eh_proj.weight": np.ones((64, 128), np.float32)}
    edit_folder(folder, {"num_nextn_predict_layers": 1}, lambda tensors: tensors | extra)
    assert fixture_error(test_data, "bailingmoe2", folder) < 2e-5


def test_the_shared_width_comes_from_the_tensor(test_data, tmp_path):
    path = edited_gguf(test_data / "fixtures/bailingmoe2.gguf", tmp_path / "model.gguf", {"expert_shared_count": 2})
    assert fixture_error(test_data, "bailingmoe2", path) < 2e-5


def as_bailing(tensors):
    result = {}
    for name in [name for name in tensors if "k_proj" not in name and "v_proj" not in name]:
        parts = [name.replace("q_proj", f"{part}_proj") for part in "qkv"] if "q_proj" in name else [name]
        for old, new in FROM_GLM.items():
            name = name.replace(old, new)
        result[name] = np.concatenate([tensors[part] for part in parts])
    return result


@pytest.mark.parametrize("switch", [False, True])
def test_variants_match_transformers(transformers, tmp_path, switch):
    settings = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 2}
    settings |= {"use_qk_norm": switch, "attention_bias": switch, "norm_topk_prob": not switch}
    expected = save_random(transformers, tmp_path, "glm4_moe", **ROTARY, **settings)
    renamed = {"model_type": "bailing_moe", "num_experts": 6, "num_shared_experts": 2}
    assert error(edit_folder(tmp_path, renamed, as_bailing), expected) < 2e-5


@pytest.mark.parametrize(
    ("key", "value"), [("expert_gating_func", None), ("expert_group_count", 3), ("nextn_predict_layers", 3)]
)
def test_inconsistent_metadata(test_data, tmp_path, key, value):
    with pytest.raises(ModelFileError, match=key):
        pyllm.load(edited_gguf(test_data / "fixtures/bailingmoe2.gguf", tmp_path / "model.gguf", {key: value}))


@pytest.mark.parametrize(
    ("key", "value"), [("architectures", ["BailingMoeForCausalLM"]), ("norm_head", True), ("score_function", "tanh")]
)
def test_other_networks_are_refused(test_data, tmp_path, key, value):
    with pytest.raises(UnsupportedError, match=key):
        pyllm.load(edit_folder(copy_folder(test_data / "fixtures/bailingmoe2.hf", tmp_path), {key: value}))
