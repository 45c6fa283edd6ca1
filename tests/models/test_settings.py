"""Settings that all families treat alike."""

import json

import pytest

import pyllm
from pyllm import formats, models
from pyllm.errors import UnsupportedError
from tests.support.checkpoints import edited_gguf


def checked(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return formats.checked_config(folder, models.by_model_type(formats.read_config(folder)["model_type"]).table)


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("SmallThinkerForCausalLM", "smallthinker"),
        ("Qwen2MoeForCausalLM", "qwen2_moe"),
        ("Qwen3_5ForConditionalGeneration", "qwen3_5"),
        ("GPT2LMHeadModel", "gpt2"),
        ("T5EncoderModel", "t5"),
    ],
)
def test_the_class_stands_in_for_a_missing_model_type(tmp_path, name, model_type):
    assert checked(tmp_path, architectures=[name])["model_type"] == model_type


def test_a_model_type_outranks_the_class(tmp_path):
    assert checked(tmp_path, model_type="qwen2", architectures=["LlamaForCausalLM"])["model_type"] == "qwen2"
    with pytest.raises(UnsupportedError, match="'unheard'"):
        checked(tmp_path, architectures=["UnheardForCausalLM"])


@pytest.mark.parametrize("model_type", ["granite", "granitemoe", "qwen2", "phi3", "gemma2", "gpt_oss"])
def test_a_causal_family_refuses_a_folder_that_sees_ahead(tmp_path, model_type):
    checked(tmp_path, model_type=model_type, is_causal=True)
    with pytest.raises(UnsupportedError, match="is_causal"):
        checked(tmp_path, model_type=model_type, is_causal=False)


@pytest.mark.parametrize("name", ["granite", "grok1"])
def test_a_causal_family_refuses_a_file_that_sees_ahead(test_data, tmp_path, name):
    path = edited_gguf(test_data / f"fixtures/{name}.gguf", tmp_path / "model.gguf", {"attention.causal": False})
    with pytest.raises(UnsupportedError, match=r"attention\.causal"):
        pyllm.load(path)
