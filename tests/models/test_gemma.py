"""Gemma 2, 3 and 4 and EmbeddingGemma, against llama.cpp's outputs and against transformers."""

import shutil

import numpy as np
import pytest

import pyllm
from pyllm.errors import ModelFileError
from tests.support.checkpoints import save_random, torch_logits, torch_model
from tests.support.forward import random_ids, relative_error
from tests.support.variants import SIZES, Contents, all_logits, edit_config

IDS = random_ids(40, 96)
FIXTURES = ["gemma2", "gemma3", "gemma4", "gemma4-moe"]
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA3 = SIZES | {"num_hidden_layers": 7, "sliding_window": 6, "query_pre_attn_scalar": 16}
GEMMA4 = SIZES | {"sliding_window": 6, "global_head_dim": 32, "num_hidden_layers": 7}
LAYER_INPUTS = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 96}
EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 16}


@pytest.mark.parametrize("suffix", ["gguf", "hf"])
@pytest.mark.parametrize("name", FIXTURES)
def test_fixtures_match_llama_cpp(test_data, name, suffix):
    expected = np.load(test_data / f"fixtures/{name}.npz")
    logits = all_logits(test_data / f"fixtures/{name}.{suffix}", expected["tokens"])
    assert relative_error(logits, expected["logits"]) < 5e-3


@pytest.mark.parametrize("name", FIXTURES)
def test_fixtures_match_transformers(test_data, transformers, name):
    ids = np.load(test_data / f"fixtures/{name}.npz")["tokens"]
    expected = torch_logits(transformers, test_data / f"fixtures/{name}.hf", ids)
    for suffix in ("gguf", "hf"):
        assert relative_error(all_logits(test_data / f"fixtures/{name}.{suffix}", ids), expected) < 2e-5


@pytest.mark.parametrize(("suffix", "window"), [("gguf", 8), ("hf", 8), ("hf", 11)])
def test_embedding_gemma_sees_half_a_window_each_way(test_data, transformers, tmp_path, suffix, window):
    import torch

    folder = shutil.copytree(test_data / "fixtures/gemma-embedding.hf", tmp_path / "hf", copy_function=shutil.copyfile)
    edit_config(folder, sliding_window=window)
    expected = torch_model(transformers, folder, "AutoModel")(torch.tensor([IDS])).last_hidden_state[0].numpy()
    with pyllm.load(folder if suffix == "hf" else test_data / "fixtures/gemma-embedding.gguf", kv_type="f32") as model:
        assert relative_error(model.trace(IDS, "output_norm")["output_norm"], expected) < 2e-5
        with pytest.raises(pyllm.Error, match="embed"):
            model.generate(IDS, max_tokens=1)


def test_gemma_2_without_a_window_key_at_8192_tokens(transformers, tmp_path):
    import torch

    sizes = SIZES | {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 8192}
    save_random(transformers, tmp_path, "gemma2", **sizes, query_pre_attn_scalar=16)
    model = torch_model(transformers, tmp_path)
    ids, cache = random_ids(8192, 96), transformers.DynamicCache(config=model.config)
    expected = np.concatenate([model(part, cache=cache).logits[0] for part in torch.tensor([ids]).split(512, 1)])

    lost = ["attention.sliding_window", "attention.sliding_window_pattern", "attention.scale", "rope.freq_base"]
    contents = Contents.converted(tmp_path, *lost, "attn_logit_softcapping", "final_logit_softcapping")
    assert relative_error(all_logits(contents.write(tmp_path), ids), expected) < 2e-5
    one_more = contents.edited({"attention.sliding_window": 4097})
    assert relative_error(all_logits(one_more.write(tmp_path), ids), expected) > 2e-5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", SIZES | {"query_pre_attn_scalar": 5, "sliding_window": 6, "layer_types": [FULL, SLIDING]}),
        ("gemma2", SIZES | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True}),
        ("gemma3_text", GEMMA3 | {"query_pre_attn_scalar": 5, "tie_word_embeddings": False}),
        ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}),
        ("gemma4_text", GEMMA4 | LAYER_INPUTS | EXPERTS | {"attention_bias": True}),
        # The last layer that has keys of its own slides, where llama.cpp takes it for a full one.
        ("gemma4_text", GEMMA4 | LAYER_INPUTS | {"num_hidden_layers": 10, "num_kv_shared_layers": 3}),
        ("gemma4_unified_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ],
)
def test_other_settings(transformers, tmp_path, model_type, settings):
    expected = save_random(transformers, tmp_path, model_type, ids=IDS, **settings)
    assert relative_error(all_logits(tmp_path, IDS), expected) < 2e-5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma3_text", GEMMA3 | {"sliding_window_pattern": 3, "rope_theta": 300.0, "rope_local_base_freq": 20.0}),
        ("gemma3_text", GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gemma4_text", GEMMA4 | LAYER_INPUTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        ("gemma4_text", GEMMA4 | LAYER_INPUTS | {"attention_k_eq_v": False, "num_global_key_value_heads": 1}),
    ],
)
def test_published_spellings_and_defaults(transformers, tmp_path, model_type, settings):
    expected = save_random(transformers, tmp_path, model_type, ids=IDS, **settings)
    (tmp_path / "config.json").write_text("{}")
    edit_config(tmp_path, model_type=model_type, **settings)
    assert relative_error(all_logits(tmp_path, IDS), expected) < 2e-5


@pytest.mark.parametrize(
    ("model_type", "settings", "lost"),
    [
        # The scale of the 27B models is that of heads which share the width.
        ("gemma2", SIZES | {"num_hidden_layers": 46, "query_pre_attn_scalar": 8, "sliding_window": 6}, []),
        ("gemma3_text", GEMMA3 | {"num_hidden_layers": 62, "query_pre_attn_scalar": 8}, []),
        ("gemma3_text", GEMMA3, ["rope.freq_base_swa", "final_logit_softcapping"]),
        ("gemma3_text", GEMMA3 | {"sliding_window_pattern": 1}, ["attention.sliding_window"]),
        (
            "gemma4_text",
            GEMMA4 | LAYER_INPUTS | {"num_hidden_layers": 6, "final_logit_softcapping": 30.0},
            ["final_logit_softcapping", "rope.freq_base_swa", "attention.shared_kv_layers"],
        ),
    ],
)
def test_what_a_gguf_file_leaves_out(transformers, tmp_path, model_type, settings, lost):
    expected = save_random(transformers, tmp_path, model_type, ids=IDS, **settings)
    contents = Contents.converted(tmp_path, "attention.scale", "attention.sliding_window_pattern", *lost)
    assert relative_error(all_logits(contents.write(tmp_path), IDS), expected) < 2e-5


@pytest.mark.parametrize(("model_type", "text"), [("gemma3", GEMMA3), ("gemma4", GEMMA4 | LAYER_INPUTS)])
def test_a_multimodal_checkpoint_gives_its_text_model(transformers, tmp_path, model_type, text):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"num_key_value_heads": 2, "head_dim": 4, "image_size": 32, "patch_size": 2}
    settings = {"text_config": text, "vision_config": vision}
    expected = save_random(transformers, tmp_path, model_type, "AutoModelForImageTextToText", ids=IDS, **settings)
    assert relative_error(all_logits(tmp_path, IDS), expected) < 2e-5


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_given_embeddings_are_not_scaled(test_data, transformers, name):
    """Gemma 4's embeddings for each layer are then those of the padding token, as for the patches of an image."""
    import torch

    model = torch_model(transformers, test_data / f"fixtures/{name}.hf")
    given = torch.randn(1, 9, 64, generator=torch.manual_seed(0))
    more = {"per_layer_inputs": model.model.get_per_layer_inputs(torch.zeros(1, 9).long())} if name == "gemma4" else {}
    expected = model(inputs_embeds=given, **more).logits[0].numpy()
    assert relative_error(all_logits(test_data / f"fixtures/{name}.gguf", given[0].numpy()), expected) < 2e-5


def test_gemma_4_reads_merged_projections_and_passes_over_unused_ones(test_data, tmp_path):
    path = test_data / "fixtures/gemma4.gguf"
    contents = Contents.read(path)
    expected, tensors = all_logits(path, IDS), contents.tensors
    # Layer 3 shares the keys and values of layer 1.
    spare = {f"blk.3.attn_{part}.weight": tensors[f"blk.0.attn_{part}.weight"] for part in ("k", "v", "k_norm")}
    contents = contents.edited(tensors=spare)
    assert np.array_equal(all_logits(contents.write(tmp_path), IDS), expected)
    for layer in (0, 2, 3):
        names = [f"blk.{layer}.attn_{part}.weight" for part in "qkv"]
        merged = {f"blk.{layer}.attn_qkv.weight": np.concatenate([contents.tensors[name] for name in names])}
        contents = contents.edited(tensors=dict.fromkeys(names) | merged)
    assert np.array_equal(all_logits(contents.write(tmp_path), IDS), expected)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma2", "attn_logit_softcapping", -1.0),
        ("gemma3", "attention.head_count_kv", 3),
        ("gemma4", "attention.shared_kv_layers", 3),
        ("gemma4", "attention.shared_kv_layers", 6),
        ("gemma4", "attention.sliding_window", None),
        ("gemma4", "attention.sliding_window_pattern", [True, False]),
        ("gemma4", "attention.value_length_swa", 8),
        ("gemma4", "attention.key_length_swa", 0),
        ("gemma4-moe", "expert_used_count", 9),
        ("gemma4-moe", "expert_count", None),
    ],
)
def test_bad_keys_are_named(test_data, tmp_path, name, key, value):
    with pytest.raises(ModelFileError, match=f"\\.{key}'"):
        pyllm.load(Contents.read(test_data / f"fixtures/{name}.gguf").edited({key: value}).write(tmp_path))


@pytest.mark.parametrize(
    ("name", "key", "value", "named"),
    [
        ("gemma2", "hidden_activation", "relu", "hidden_activation"),
        ("gemma3", "query_pre_attn_scalar", 0, "query_pre_attn_scalar"),
        ("gemma4", "use_bidirectional_attention", "all", "use_bidirectional_attention"),
        ("gemma4", "num_hidden_layers", 4, "layer_types"),
        ("gemma4-moe", "attention_k_eq_v", False, "blk.2.attn_v.weight"),
    ],
)
def test_bad_settings_are_named(test_data, tmp_path, name, key, value, named):
    folder = shutil.copytree(test_data / f"fixtures/{name}.hf", tmp_path / "hf", copy_function=shutil.copyfile)
    edit_config(folder, **{key: value})
    with pytest.raises(pyllm.Error, match=named):
        pyllm.load(folder)
