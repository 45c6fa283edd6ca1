import json
import math

import pytest

import pyllm
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support.checkpoints import copy_folder, edit_folder, edited_gguf, error, fixture_error, save_random

TINY = {"vocab_size": 96, "hidden_size": 40, "num_hidden_layers": 2, "state_size": 6}
HEADS = {"num_heads": 10, "head_dim": 8, "n_groups": 1, "chunk_size": 16}


@pytest.mark.parametrize("suffix", ["gguf", "hf"])
@pytest.mark.parametrize("name", ["mamba", "mamba-falcon", "mamba2"])
def test_fixtures(test_data, each_backend, name, suffix):
    assert fixture_error(test_data, name, test_data / "fixtures" / f"{name}.{suffix}") < 2e-5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mamba", {"use_bias": True, "use_conv_bias": False, "conv_kernel": 3, "expand": 3}),
        ("falcon_mamba", {"mixer_rms_eps": 0.3, "tie_word_embeddings": False}),
        ("mamba2", HEADS | {"use_bias": True, "tie_word_embeddings": True}),
        ("mamba2", HEADS | {"n_groups": 5, "time_step_limit": (0.5, 0.9)}),
    ],
)
def test_variants_match_transformers(transformers, tmp_path, model_type, settings):
    expected = save_random(transformers, tmp_path, model_type, **TINY, **settings)
    assert error(tmp_path, expected) < 2e-5
    assert error(edit_folder(tmp_path, {"time_step_rank": "auto", "intermediate_size": None}), expected) < 2e-5


@pytest.mark.parametrize(
    ("name", "settings", "prefix"),
    [("mamba-falcon", {"expand": 16}, ""), ("mamba2", {"time_step_limit": [0.0, math.inf]}, "model.")],
)
def test_folders_as_published(test_data, tmp_path, name, settings, prefix):
    folder = copy_folder(test_data / "fixtures" / f"{name}.hf", tmp_path)
    edit_folder(folder, settings, lambda tensors: {prefix + key: data for key, data in tensors.items()})
    assert fixture_error(test_data, name, folder) < 2e-5


def test_an_early_file_without_optional_keys(test_data, tmp_path):
    keys = {"ssm.dt_b_c_rms": None, "vocab_size": None}
    path = edited_gguf(test_data / "fixtures/mamba.gguf", tmp_path / "model.gguf", keys)
    assert fixture_error(test_data, "mamba", path) < 2e-5


def test_the_layout_of_the_original_code_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"d_model": 768, "n_layer": 24, "ssm_cfg": {}}))
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ModelFileError, match="model_type"):
        pyllm.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mamba", "ssm.state_size", 0),
        ("mamba", "ssm.conv_kernel", None),
        ("mamba2", "ssm.time_step_rank", 7),
        ("mamba2", "ssm.group_count", 3),
    ],
)
def test_inconsistent_metadata(test_data, tmp_path, name, key, value):
    with pytest.raises(ModelFileError, match=key):
        pyllm.load(edited_gguf(test_data / "fixtures" / f"{name}.gguf", tmp_path / "model.gguf", {key: value}))


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("hidden_act", "gelu", UnsupportedError),
        ("time_step_limit", [1, 0.5], ModelFileError),
        ("time_step_limit", "none", ModelFileError),
    ],
)
def test_unusable_settings(test_data, tmp_path, key, value, problem):
    with pytest.raises(problem, match=key):
        pyllm.load(edit_folder(copy_folder(test_data / "fixtures/mamba2.hf", tmp_path), {key: value}))
