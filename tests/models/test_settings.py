"""Settings that all families treat alike."""

import json

import numpy as np
import pytest

import pyllm
from pyllm import formats, models
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support.checkpoints import IDS, copy_folder, edit_folder, edited_gguf, fixture_error
from tests.support.variants import Contents, all_logits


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


@pytest.mark.parametrize("model_type", ["granite", "granitemoe", "qwen2", "phi3", "gemma3", "gpt_oss", "gpt2", "bloom"])
def test_a_causal_family_refuses_a_folder_that_sees_ahead(tmp_path, model_type):
    checked(tmp_path, model_type=model_type, is_causal=True)
    with pytest.raises(UnsupportedError, match="is_causal"):
        checked(tmp_path, model_type=model_type, is_causal=False)


@pytest.mark.parametrize("name", ["granite", "grok1"])
def test_a_causal_family_refuses_a_file_that_sees_ahead(test_data, tmp_path, name):
    path = edited_gguf(test_data / f"fixtures/{name}.gguf", tmp_path / "model.gguf", {"attention.causal": False})
    with pytest.raises(UnsupportedError, match=r"attention\.causal"):
        pyllm.load(path)


def test_only_a_layer_without_attention_may_have_no_heads(test_data, tmp_path):
    contents = Contents.read(test_data / "fixtures/qwen35.gguf")
    attends = np.array(
        [f"blk.{layer}.attn_q.weight" in contents.tensors for layer in range(contents.keys["block_count"])]
    )
    counts = {key: contents.keys[key] for key in ("attention.head_count", "attention.head_count_kv")}
    sparse = contents.edited({key: (count * attends).tolist() for key, count in counts.items()})
    assert fixture_error(test_data, "qwen35", sparse.write(tmp_path)) < 2e-5
    for key, count in counts.items():
        with pytest.raises(ModelFileError, match=f"{key}' must be positive for layer {attends.argmax()}"):
            pyllm.load(contents.edited({key: (count * ~attends).tolist()}).write(tmp_path))


@pytest.mark.parametrize("name", ["gpt-oss", "granitemoe", "llama-mixtral"])
def test_a_zero_width_is_refused_where_it_is_that_of_the_experts(test_data, tmp_path, name):
    folder = edit_folder(copy_folder(test_data / f"fixtures/{name}.hf", tmp_path), {"intermediate_size": 0})
    with pytest.raises(ModelFileError, match="feed_forward_length' must be positive"):
        pyllm.load(folder)


def test_a_zero_width_is_harmless_where_no_layer_has_it(test_data, tmp_path):
    path = edited_gguf(test_data / "fixtures/qwen3moe.gguf", tmp_path / "model.gguf", {"feed_forward_length": 0})
    assert fixture_error(test_data, "qwen3moe", path) < 2e-5


@pytest.mark.parametrize("name", ["gemma2", "smallthinker-swa"])
def test_naming_the_base_of_sliding_layers_keeps_their_scaling(test_data, tmp_path, name):
    contents = Contents.read(test_data / f"fixtures/{name}.gguf")
    scaled = contents.edited({"rope.freq_base": 500.0, "rope.scaling.type": "linear", "rope.scaling.factor": 4.0})
    named, unnamed = (scaled.edited({"rope.freq_base_swa": base}) for base in (500.0, None))
    assert np.array_equal(all_logits(named.write(tmp_path), IDS), all_logits(unnamed.write(tmp_path), IDS))
