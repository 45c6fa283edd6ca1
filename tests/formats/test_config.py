import json
import math

import numpy as np
import pytest

from pyllm.errors import Error
from pyllm.formats import open_folder
from pyllm.models.granite import GRANITE, GRANITE_MOE
from pyllm.models.llama import LLAMA

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 32.0}


@pytest.fixture
def settings_of(write_folder):
    return lambda prefix, **config: dict(open_folder(write_folder(**config), LLAMA).metadata.scoped(prefix))


@pytest.mark.parametrize(
    "config",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_scaling": None, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
        {
            "rope_scaling": {"type": "linear", "factor": 2},
            "rope_parameters": {"rope_type": "default", "rope_theta": 500},
        },
    ],
)
def test_rope_spellings(settings_of, config):
    expected = {"freq_base": 500.0, "dimension_count": 8, "scaling.type": "linear", "scaling.factor": 2.0}
    assert settings_of("llama.rope.", **config) == expected


def test_yarn_keys(settings_of):
    rope = YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.0}
    assert settings_of("llama.rope.scaling.", rope_scaling=rope) == {
        "type": "yarn",
        "factor": 4.0,
        "original_context_length": 512,
        "attn_factor": pytest.approx(1 / 1.138629436),
        "yarn_beta_fast": 16.0,
        "yarn_beta_slow": 2.0,
        "yarn_truncate": False,
    }


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"factor": None},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
        LLAMA3,
    ],
)
def test_rope_scaling_agrees_with_transformers(transformers, write_folder, rope):
    folder = write_folder(rope_scaling=rope)
    compute = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[rope["rope_type"]]
    frequencies, magnitude = compute(transformers.AutoConfig.from_pretrained(folder))
    checkpoint = open_folder(folder, LLAMA)
    scaling = checkpoint.metadata.scoped("llama.rope.scaling.")
    assert scaling.number("attn_factor", 1) * (1 + 0.1 * math.log(scaling.number("factor", 1))) == pytest.approx(
        magnitude
    )
    if rope is LLAMA3:
        divisors = checkpoint.tensors["rope_freqs.weight"].to_float32()
        np.testing.assert_allclose(1e4 ** -(np.arange(4) / 4) / divisors, frequencies, rtol=1e-6)


@pytest.mark.parametrize(
    ("table", "model_type"), [(table, name) for table in (LLAMA, GRANITE, GRANITE_MOE) for name in table.model_types]
)
def test_defaults_are_those_of_transformers(transformers, write_folder, table, model_type):
    folder = write_folder({"lm_head.weight": np.ones((4, 16), np.float32)})
    results = []
    for config in ({"model_type": model_type}, transformers.AutoConfig.for_model(model_type).to_dict()):
        (folder / "config.json").write_text(json.dumps(config))
        keys = dict(open_folder(folder, table).metadata)
        assert np.all(keys.pop("llama.attention.sliding_window_pattern", True))  # Without it, too, all layers slide.
        results.append({key: value for key, value in keys.items() if value != 0})
    assert results[0] == results[1]


def test_sliding_windows(settings_of):
    prefix = "llama.attention.sliding_"
    assert settings_of(prefix, model_type="mistral") == {"window": 4096}
    assert settings_of(prefix, model_type="mistral", sliding_window=None) == {}
    kinds = ["full_attention", "sliding_attention"]
    layered = settings_of(prefix, model_type="ministral", sliding_window=8, layer_types=kinds)
    assert (layered["window"], layered["window_pattern"].tolist()) == (8, [False, True])


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"eos_token_id": 2}, {}),
        (
            {"temperature": 0.5, "top_k": 20, "top_p": 1, "min_p": 0.25},
            {"temp": 0.5, "top_k": 20, "top_p": 1, "min_p": 0.25},
        ),
        ({"do_sample": False, "temperature": 0.5}, {"temp": 0.0}),
    ],
)
def test_sampling_settings(settings_of, tmp_path, generation, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    assert settings_of("general.sampling.") == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": None}, "'model_type'"),
        ({"model_type": "bert"}, "model type 'bert'"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "method 'awq'"),
        ({"hidden_act": "gelu"}, "'hidden_act' to 'gelu'"),
        ({"hidden_size": "16"}, r"config\.json', 'hidden_size' must be an integer, not '16'"),
        ({"hidden_size": {"value": 16}}, "'hidden_size'"),
        ({"num_attention_heads": 0}, "'num_attention_heads' must be between"),
        ({"head_dim": 7}, "cannot pair the 7"),
        ({"rope_theta": -1}, "'rope_theta' must be positive"),
        ({"rope_scaling": "yarn"}, "'rope_scaling' must be an object"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "lacks the key 'rope_scaling.factor'"),
        ({"rope_scaling": {"factor": 2}}, "lacks the key 'rope_scaling.rope_type'"),
        ({"rope_parameters": {"full_attention": YARN}}, "each kind of layer"),
        ({"tie_word_embeddings": False}, "no 'lm_head.weight'"),
    ],
)
def test_refusals_name_the_setting(write_folder, config, cause):
    with pytest.raises(Error, match=cause):
        open_folder(write_folder(**config), LLAMA)
