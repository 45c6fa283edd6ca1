"""PEFT folders against the library that writes them."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pyllm
from pyllm.errors import ModelFileError, ModelWarning, UnsupportedError
from tests.support.adapters import matrices, merged, random_factors
from tests.support.forward import expected_logits, random_ids, relative_error
from tests.support.peft_folders import CASES, SIZES, adapt, adapt_case

IDS = random_ids(16, 96)


def logits(model, lora):
    return model.context(lora=lora, kv_type="f32").decode(IDS, logits="all")


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:target_parameters=")
@pytest.mark.parametrize("case", CASES)
def test_adapters_match_peft(transformers, tmp_path, case):
    import torch

    theirs = adapt_case(transformers, tmp_path, case)
    expected = theirs(torch.tensor([IDS])).logits[0].numpy()
    model = pyllm.load(tmp_path / "base", threads=1)
    assert relative_error(logits(model, model.load_lora(tmp_path / "adapter")), expected) < 2e-5
    assert relative_error(logits(model, None), expected) > 0.01


def test_an_encoder_and_its_decoder_match_peft(transformers, tmp_path):
    import torch

    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    config.decoder_start_token_id = 0
    theirs = adapt(transformers.T5ForConditionalGeneration(config), tmp_path)
    model = pyllm.load(tmp_path / "base", threads=1, kv_type="f32")
    adapter, options = model.load_lora(tmp_path / "adapter", 1), {"temperature": 2, "seed": 1, "max_tokens": 12}
    with model.context(lora=adapter) as context:
        context.encode(IDS)
        ours = context.decode([0, *IDS], logits="all")
    expected = theirs(input_ids=torch.tensor([IDS]), decoder_input_ids=torch.tensor([[0, *IDS]])).logits[0].numpy()
    assert relative_error(ours, expected) < 2e-5

    # The strong adapter changes the encoder alone, so generation shows whether that got it.
    tensors = load_file(tmp_path / "adapter/adapter_model.safetensors")
    encoder_only = {name: values for name, values in tensors.items() if ".encoder." in name}
    strong = model.load_lora(write_folder(tmp_path / "encoder", encoder_only), 30)
    results = [model.generate(IDS, lora=lora, ignore_eos=True, **options).tokens for lora in (None, strong, None)]
    assert results[0] == results[2] != results[1]


def test_embeddings_match_peft(transformers, tmp_path):
    import torch

    torch.manual_seed(0)
    theirs = adapt(transformers.BertModel(transformers.BertConfig(**SIZES)), tmp_path)
    expected = theirs(torch.tensor([IDS])).last_hidden_state[0].mean(0).numpy()
    model = pyllm.load(tmp_path / "base", threads=1)
    with pytest.warns(ModelWarning, match="not run: 'pooler.dense'"):
        adapter = model.load_lora(tmp_path / "adapter")
    assert relative_error(model.embed(IDS, False, lora=adapter), expected) < 2e-5
    assert relative_error(model.embed(IDS, False), expected) > 0.01


def write_folder(folder, tensors, **config):
    """Tensors that are None are left out."""
    folder.mkdir()
    kept = {name: np.array(values, np.float32, order="C") for name, values in tensors.items() if values is not None}
    save_file(kept, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 6} | config))
    return folder


def pair(module, left, right, root="model."):
    return {f"base_model.model.{root}{module}.lora_{letter}.weight": x for letter, x in [("A", right), ("B", left)]}


@pytest.mark.parametrize("name", ["qwen35-merged", "deepseek2-lite", "deepseek2-v3", "granitemoe", "mamba2", "gemma4"])
def test_a_gguf_base_equals_its_folder_with_merged_weights(test_data, tmp_path, name):
    original, folder = test_data / f"fixtures/{name}.hf", tmp_path / "merged"
    folder.mkdir()
    (folder / "config.json").write_text((original / "config.json").read_text())
    weights = load_file(original / "model.safetensors")
    shapes = {key: values.shape for key, values in weights.items() if values.ndim == 2 and "proj" in key}
    tensors = {}
    for key, (left, right) in random_factors(shapes, rank=4).items():
        weights[key] += 1.5 * left @ right
        tensors |= pair(key.removesuffix(".weight"), left, right, root="")
    save_file(weights, folder / "model.safetensors")
    expected, model = logits(pyllm.load(folder, threads=1), None), pyllm.load(test_data / f"fixtures/{name}.gguf")
    assert relative_error(logits(model, model.load_lora(write_folder(tmp_path / "adapter", tensors))), expected) < 2e-5
    assert relative_error(logits(model, None), expected) > 0.01


def test_a_gguf_base_that_leaves_out_keys_and_merges_its_experts(write, tmp_path):
    """As older versions of transformers have them, the experts are modules, and only some are adapted here."""
    options = {"experts": 4, "merged_experts": True, "keys": {"attention.key_length": None}}
    path = write(**options)
    keys = random_factors({"k": (32, 64)}, rank=4)["k"]
    experts = random_factors({"0.w1": (96, 64), "2.w3": (96, 64)}, 1, rank=4) | random_factors({"3.w1": (96, 64)}, 2, 2)
    tensors = pair("layers.1.self_attn.k_proj", *keys)
    for name, factors in experts.items():
        tensors |= pair(f"layers.0.block_sparse_moe.experts.{name}", *factors)

    weights = merged(path)
    weights["blk.1.attn_k.weight"] += 1.5 * np.matmul(*keys).reshape(2, 2, 8, 64).swapaxes(1, 2).reshape(32, 64)
    weights["blk.0.ffn_gate_up_exps.weight"][0, :96] += 1.5 * np.matmul(*experts["0.w1"])
    weights["blk.0.ffn_gate_up_exps.weight"][2, 96:] += 1.5 * np.matmul(*experts["2.w3"])
    weights["blk.0.ffn_gate_up_exps.weight"][3, :96] += 3 * np.matmul(*experts["3.w1"])
    expected = expected_logits(write(**options | {"keys": None}, tensors=weights), IDS)
    model = pyllm.load(path, threads=1)
    adapter = model.load_lora(write_folder(tmp_path / "adapter", tensors, rank_pattern={"3.w1": 2}))
    assert relative_error(logits(model, adapter), expected) < 2e-5


def ones(*shape):
    return np.ones(shape, np.float32)


QUERY = pair("layers.0.self_attn.q_proj", ones(64, 4), ones(4, 64))
A, B = QUERY
EMBEDDING = "base_model.model.model.embed_tokens.base_layer.weight"


def test_parts_that_are_not_run_are_passed_over_with_a_warning(model, tmp_path):
    tower = pair("vision_tower.patches", ones(8, 4, 1, 1), ones(4, 3, 2, 2)) | pair("visual.fc", ones(8, 4), ones(4, 8))
    tower["base_model.model.model.multi_modal_projector.linear.bias"] = ones(8)
    folder = write_folder(tmp_path / "both", QUERY | tower, modules_to_save=["multi_modal_projector"])
    with pytest.warns(ModelWarning, match="not run: 'model.multi_modal_projector.linear' and 2 more") as caught:
        adapter = model.load_lora(folder)
    assert [warning.filename for warning in caught] == [__file__]
    alone = model.load_lora(write_folder(tmp_path / "text", QUERY))
    np.testing.assert_array_equal(logits(model, adapter), logits(model, alone))


def test_a_saved_embedding_has_to_be_the_models_own(path, tmp_path):
    model, table = pyllm.load(path, quantize="q4_0", threads=1), matrices(path)["token_embd"]
    model.load_lora(write_folder(tmp_path / "same", QUERY | {EMBEDDING: table}))
    for name, changed in {
        "longer": np.vstack([table, table[:1]]),
        "new token": np.vstack([table[:-1], table[:1]]),
    }.items():
        with pytest.raises(ModelFileError, match=r"changed vocabulary.*embed_tokens"):
            model.load_lora(write_folder(tmp_path / name, QUERY | {EMBEDDING: changed}))


@pytest.mark.parametrize(
    "config",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"use_qalora": True},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [0]},
        {"alora_invocation_tokens": [1, 2]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"arrow_config": {"top_k": 3}},
        {"init_lora_weights": "pissa_niter_4"},
    ],
    ids=str,
)
def test_variants_are_refused_by_name(model, tmp_path, config):
    with pytest.raises(UnsupportedError, match=next(iter(config))):
        model.load_lora(write_folder(tmp_path / "adapter", QUERY, **config))


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({A: ones(4, 32)}, {}, "another base model: its 'blk.0.attn_q' is [64, 32], and the model's is [64, 64]"),
        ({B: ones(40, 4)}, {}, "another base model: tensor 'model.layers.0.self_attn.q_proj.weight' is F32 (40, 64)"),
        (pair("layers.2.mlp.up_proj", ones(96, 4), ones(4, 64)), {}, "'blk.2.ffn_up', and the model has no such"),
        (pair("layers.0.attn.c_attn", ones(96, 4), ones(4, 64)), {}, "'model.layers.0.attn.c_attn', and the llama"),
        (pair("vision_tower.fc", ones(9, 4), ones(4, 6)) | {A: None, B: None}, {}, "not run: 'model.vision_tower.fc'"),
        (pair("layers.0.block_sparse_moe.experts.1.w1", ones(96, 4), ones(4, 64)), {}, "expert 1 of"),
        ({B: None}, {}, "lacks the factor B of 'model.layers.0.self_attn.q_proj'"),
        ({A: None, B: None}, {}, "no LoRA tensors"),
        ({B: ones(64, 3)}, {}, "not two matrices of one rank"),
        ({B: ones(64, 4) * np.nan}, {}, "a NaN or an infinity for 'blk.0.attn_q'"),
        ({A.replace("lora_A", "lora_A.other"): ones(4, 64)}, {}, "several adapters"),
        ({A.replace("lora_A.weight", "base_layer.bias"): ones(64)}, {}, "trained bias"),
        ({A.replace("lora_A.weight", "lora_magnitude_vector"): ones(64)}, {}, "vector', which is not a LoRA factor"),
        ({"base_model.model.model.norm.weight": ones(64)}, {}, "norm.weight', which is not a LoRA factor"),
        ({}, {"r": 2}, "the rank 4"),
        ({}, {"r": 0}, "its 'r' is 0"),
        ({}, {"lora_alpha": "six"}, "lora_alpha"),
        ({}, {"alpha_pattern": {"q_proj": None}}, "alpha_pattern"),
        ({}, {"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({}, {"rank_pattern": ["q_proj"]}, "rank_pattern"),
    ],
)
def test_bad_folders_are_refused(model, tmp_path, tensors, config, cause):
    with pytest.raises((ModelFileError, UnsupportedError), match=re.escape(cause)):
        model.load_lora(write_folder(tmp_path / "adapter", QUERY | tensors, **config))


def test_what_stands_for_a_folder_and_what_is_missing_from_it(model, tmp_path):
    folder = write_folder(tmp_path / "adapter", QUERY)
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    np.testing.assert_array_equal(logits(model, model.load_lora(str(weights))), logits(model, model.load_lora(folder)))
    weights.rename(folder / "adapter_model.bin")
    with pytest.raises(UnsupportedError, match="pickle"):
        model.load_lora(folder)
    config.rename(folder / "config.json")
    with pytest.raises(ModelFileError, match=r"no adapter_config\.json"):
        model.load_lora(folder)


def test_a_hub_name_asks_for_the_adapter_of_its_repository(model, tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "adapter", QUERY)
    folders = {("org/repo", True): folder}
    monkeypatch.setattr("pyllm.formats.hub.download", lambda name, _tag, adapter, **_: folders[name, adapter])
    np.testing.assert_array_equal(logits(model, model.load_lora("org/repo")), logits(model, model.load_lora(folder)))
