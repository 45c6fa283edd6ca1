"""Grok against llama.cpp's outputs, and against NumPy where its table for GELU would hide small errors."""

import numpy as np
import pytest

import pyllm
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support.blocks import Blocks, softcap, softmax
from tests.support.forward import random_ids, relative_error
from tests.support.layouts.grok import LAYOUTS, split_among_devices, write_folder
from tests.support.variants import Contents, all_logits, edit_config

IDS = random_ids(40, 160)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def numpy_logits(contents, ids):
    model, keys = Blocks(contents), contents.keys
    frequencies, magnitude = model.frequencies(keys["rope.freq_base"]), 1
    if factor := keys.get("rope.scaling.factor"):
        turns = np.array([keys.get("rope.scaling.yarn_beta_fast", 8), keys.get("rope.scaling.yarn_beta_slow", 1)])
        wavelengths = keys["rope.scaling.original_context_length"] / (2 * np.pi * turns)
        low, high = model.head_size / 2 * np.log(wavelengths) / np.log(keys["rope.freq_base"])
        kept = np.interp(np.arange(len(frequencies)), [np.floor(low), np.ceil(high)], [1, 0])
        kept *= keys.get("rope.scaling.yarn_ext_factor", 1)
        frequencies, magnitude = frequencies * (kept + (1 - kept) / factor), 1 + 0.1 * np.log(factor)
    options = {"scale": keys.get("attention.output_scale", 0.08838834764831845), "magnitude": magnitude}
    options["limit"] = keys.get("attn_logit_softcapping", 30)

    x = model.weights["token_embd"][ids] * keys.get("embedding_scale", 78.38367176906169)
    for block in (f"blk.{layer}" for layer in range(keys["block_count"])):
        attended = model.attention(block, model.norm(f"{block}.attn_norm", x), frequencies, **options)
        x = x + model.norm(f"{block}.attn_output_norm", attended)
        h = model.norm(f"{block}.ffn_norm", x)
        y = model.experts(block, h, softmax(model.linear(f"{block}.ffn_gate_inp", h)), gelu)
        if f"{block}.ffn_up" in model.weights:
            inner = gelu(model.linear(f"{block}.ffn_gate", h)) * model.linear(f"{block}.ffn_up", h)
            x = x + model.norm(f"{block}.post_ffw_norm", (y + model.linear(f"{block}.ffn_down", inner)) / np.sqrt(2))
        else:
            x = x + model.norm(f"{block}.layer_output_norm", y)
    return softcap(model.output(x) * keys.get("logit_scale", 0.5773502691896257), keys.get("final_logit_softcapping"))


@pytest.mark.parametrize("name", ["grok1", "grok1-legacy", "grok2"])
def test_fixtures(test_data, name):
    path, expected = test_data / f"fixtures/{name}.gguf", np.load(test_data / f"fixtures/{name}.npz")
    logits = all_logits(path, expected["tokens"])
    assert relative_error(logits, expected["logits"]) < 5e-3
    assert relative_error(logits, numpy_logits(Contents.read(path), expected["tokens"])) < 2e-5


@pytest.mark.parametrize(
    "keys",
    [
        dict.fromkeys(f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow", "ext_factor")),
        {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 4.0, "rope.scaling.yarn_ext_factor": 0.5},
        {"attn_logit_softcapping": 0.0, "final_logit_softcapping": None},
        {"attention.temperature_length": 4, "router_logit_softcapping": 0.5, "rope.scaling.yarn_attn_factor": 2.0},
    ],
)
def test_other_keys(test_data, tmp_path, keys):
    contents = Contents.read(test_data / "fixtures/grok2.gguf").edited(keys)
    assert relative_error(all_logits(contents.write(tmp_path), IDS), numpy_logits(contents, IDS)) < 2e-5


@pytest.mark.parametrize("keys", [{"expert_count": None}, {"expert_used_count": 9}, {"logit_scale": -1.0}])
def test_bad_keys_are_named(test_data, tmp_path, keys):
    with pytest.raises(ModelFileError, match=f"grok.{next(iter(keys))}"):
        pyllm.load(Contents.read(test_data / "fixtures/grok1.gguf").edited(keys).write(tmp_path))


@pytest.mark.parametrize("model_type", LAYOUTS)
def test_a_folder_gives_the_bits_of_its_gguf(test_data, tmp_path, model_type):
    path = write_folder(test_data, tmp_path, model_type)
    assert np.array_equal(all_logits(tmp_path, IDS), all_logits(path, IDS))


@pytest.mark.parametrize(
    "settings", [{"architectures": ["GitForCausalLM"]}, {"rope_type": "yarn_log"}, {"sliding_window_size": 8}]
)
def test_other_models_are_refused(test_data, tmp_path, settings):
    write_folder(test_data, tmp_path, "git")
    edit_config(tmp_path, **settings)
    with pytest.raises(UnsupportedError, match=next(iter(settings))):
        pyllm.load(tmp_path)


def test_tensor_parallel_files_are_joined(test_data, tmp_path):
    path = write_folder(test_data, tmp_path, "git")
    split_among_devices(tmp_path)
    assert np.array_equal(all_logits(tmp_path, IDS), all_logits(path, IDS))


@pytest.mark.parametrize(
    ("lost", "message"),
    [("00007-TP-001", "00007-TP-001"), ("00006-TP-003", "00006-TP-003"), ("*-TP-003", "ffn_gate_exps")],
)
def test_a_missing_slice_is_noticed(test_data, tmp_path, lost, message):
    write_folder(test_data, tmp_path, "git")
    split_among_devices(tmp_path)
    for path in tmp_path.glob(f"pytorch_model-{lost}.safetensors"):
        path.unlink()
    with pytest.raises(ModelFileError, match=message):
        pyllm.load(tmp_path)
