import gguf
import numpy as np
import pytest

from pyllm.errors import Error
from pyllm.formats import (
    DECODER,
    HuggingFaceTable,
    latent_rope_settings,
    layered_rope_settings,
    open_folder,
    read_config,
    rope_settings,
)

LONG = {"long_factor": [1, 2, 3, 4], "short_factor": [1, 1, 1.5, 2], "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def rope_of(folder, group):
    """The group's keys and tensors."""
    types = {read_config(folder)["model_type"]: {}}
    table = HuggingFaceTable(architecture="test", model_types=types, defaults=DECODER.defaults, groups={"rope": group})
    checkpoint = open_folder(folder, table)
    tensors = {name: tensor.to_float32().tolist() for name, tensor in checkpoint.tensors.items() if "rope" in name}
    return dict(checkpoint.metadata.scoped("test.rope.")) | tensors


@pytest.mark.parametrize(
    ("name", "group", "implied"),
    [
        ("phi3", rope_settings, {}),
        ("phi3-short", rope_settings, {}),
        ("qwen35", rope_settings, {}),
        ("gemma3", layered_rope_settings, {"dimension_count": 32}),
        ("gemma4-moe", layered_rope_settings, {}),
        ("deepseek2-v3", latent_rope_settings, {}),
    ],
)
def test_groups_give_the_converters_keys(test_data, name, group, implied):
    converted = gguf.GGUFReader(test_data / "fixtures" / f"{name}.gguf")
    expected = {key.split(".rope.")[1]: field.contents() for key, field in converted.fields.items() if ".rope." in key}
    expected |= {tensor.name: tensor.data.tolist() for tensor in converted.tensors if "rope" in tensor.name}
    expected.pop("dimension_sections", None)
    assert rope_of(test_data / "fixtures" / f"{name}.hf", group) == expected | implied


def test_the_older_spelling_for_two_kinds_of_layer(write_folder):
    linear = {"rope_type": "linear", "factor": 8}
    old = rope_of(write_folder(rope_theta=500, rope_local_base_freq=100, rope_scaling=linear), layered_rope_settings)
    kinds = {"full_attention": linear | {"rope_theta": 500}, "sliding_attention": {"rope_theta": 100}}
    assert rope_of(write_folder(rope_parameters=kinds), layered_rope_settings) == old
    assert (old["freq_base"], old["freq_base_swa"], old["scaling.factor"]) == (500, 100, 8)


@pytest.mark.parametrize(
    "rope",
    [
        {"type": "su"},
        {"type": "yarn"},
        {"rope_type": "longrope", "factor": 3.0},
        {"rope_type": "longrope", "factor": 0.5},
        {"rope_type": "longrope", "attention_factor": 1.5},
    ],
)
def test_longrope_agrees_with_transformers(transformers, write_folder, rope):
    lengths = {"max_position_embeddings": 256, "original_max_position_embeddings": 32}
    folder = write_folder(model_type="phi3", rope_scaling=LONG | rope, **lengths)
    ours, config = rope_of(folder, rope_settings), transformers.AutoConfig.from_pretrained(folder)
    for name, length in [("short", 32), ("long", 33)]:
        frequencies, magnitude = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["longrope"](
            config, seq_len=length
        )
        np.testing.assert_allclose(1e4 ** -(np.arange(4) / 4) / ours[f"rope_factors_{name}.weight"], frequencies, 1e-6)
        assert ours["scaling.attn_factor"] == pytest.approx(magnitude)


@pytest.mark.parametrize(
    "rope",
    [{}, {"mscale_all_dim": 0.5}, {"mscale": 2.0, "mscale_all_dim": 0.5}, {"mscale": 0.7, "mscale_all_dim": 0.7}],
)
def test_latent_yarn_agrees_with_transformers(transformers, write_folder, rope):
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    sizes = {"qk_rope_head_dim": 4, "qk_nope_head_dim": 12, "q_lora_rank": 4, "kv_lora_rank": 4}
    folder = write_folder(model_type="deepseek_v3", num_key_value_heads=2, rope_scaling=YARN | rope, **sizes)
    ours, config = rope_of(folder, latent_rope_settings), transformers.AutoConfig.from_pretrained(folder)
    multiplier = ours["scaling.yarn_log_multiplier"]
    assert multiplier > 0 and ours["dimension_count"] == 4
    assert (1 + multiplier * np.log(4)) ** 2 / 4 == pytest.approx(deepseek.DeepseekV3Attention(config, 0).scaling)
    magnitude = deepseek.DeepseekV3RotaryEmbedding(config).attention_scaling
    assert ours.get("scaling.attn_factor", 1) == pytest.approx(magnitude)


@pytest.mark.parametrize(
    ("group", "rope", "cause"),
    [
        (rope_settings, LONG | {"type": "longrope", "long_factor": [1]}, "long_factor' must be 4 positive"),
        (layered_rope_settings, {"sliding_attention": YARN}, "'yarn' is not supported in sliding layers"),
        (layered_rope_settings, {"sliding_attention": 3}, "sliding_attention' must be an object"),
        (layered_rope_settings, YARN, "each kind of layer"),
        (layered_rope_settings, {}, "lacks the key 'rope_local_base_freq'"),
    ],
)
def test_refusals_name_the_setting(write_folder, group, rope, cause):
    with pytest.raises(Error, match=cause):
        rope_of(write_folder(rope_parameters=rope), group)
