import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.checkpoints import ROTARY, ROTARY_KEYS, edit_folder, error, save_random

GLM = ROTARY | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "head_dim": 32}
KEYS = ROTARY_KEYS | {"attention.key_length": 32, "attention.value_length": 32, "rope.dimension_count": 16}
KEYS |= {"expert_count": 8, "expert_used_count": 3, "expert_feed_forward_length": 32, "expert_shared_count": 1}
KEYS |= {"attention.layer_norm_rms_epsilon": 1e-5, "leading_dense_block_count": 1}
KEYS |= {"block_count": 4, "nextn_predict_layers": 1}

# Each is transformers' settings, and GGUF's keys for them.
VARIANTS = {
    "air": ({"attention_bias": True}, {"expert_weights_norm": True, "expert_gating_func": 2}),
    "head norms and groups": (
        {"use_qk_norm": True, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "norm_topk_prob": False},
        {"expert_group_count": 4, "expert_group_used_count": 2, "expert_weights_scale": 2.5},
    ),
}


def with_a_prediction_block(tensors):
    block = {name.replace("layers.2.", "layers.3."): tensors[name] for name in tensors if "layers.2." in name}
    shapes = {"eh_proj": (64, 128), "enorm": 64, "hnorm": 64, "shared_head.norm": 64, "embed_tokens": (96, 64)}
    block |= {f"model.layers.3.{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    return tensors | block


def with_bias_suffixes(tensors):
    return {name.replace("correction_bias", "correction.bias"): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", VARIANTS)
def test_both_formats_match_transformers(transformers, tmp_path, name):
    settings, keys = VARIANTS[name]
    expected = save_random(transformers, tmp_path, "glm4_moe", **GLM, **settings)
    assert error(edit_folder(tmp_path, tensors=with_a_prediction_block), expected) < 2e-5
    path = checkpoints.converted(tmp_path, "glm4moe", KEYS | keys, with_bias_suffixes)
    assert error(path, expected) < 2e-5
    checkpoints.check_chunks_rewinds_and_quantizing(path, expected)


def test_the_text_model_of_one_that_sees(transformers, tmp_path):
    text = GLM | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 64}
    kind = "AutoModelForImageTextToText"
    expected = save_random(transformers, tmp_path, "glm4v_moe", kind, text_config=text, vision_config=vision)
    assert error(tmp_path, expected) < 2e-5
