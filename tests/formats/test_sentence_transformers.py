"""The modules and settings of sentence-transformers folders, here round a causal model."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file

import pyllm
from pyllm.errors import ContextFullError, ModelFileError, UnsupportedError
from tests.support.encoders import normal, write_modules
from tests.support.forward import relative_error
from tests.support.vocabulary import VOCAB_SIZE, write_bpe_files

MEAN = ("Pooling", {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True})
ACTIVATIONS = {
    None: np.tanh,
    "torch.nn.modules.linear.Identity": lambda x: x,
    "torch.nn.modules.activation.ReLU": lambda x: np.maximum(x, 0),
    "torch.nn.modules.activation.GELU": np.vectorize(lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2),
    "torch.nn.modules.activation.SiLU": lambda x: x / (1 + np.exp(-x)),
    "torch.nn.modules.activation.Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.fixture
def folder(tmp_path):
    """A base model, without an output matrix."""
    config = {"model_type": "llama", "architectures": ["LlamaModel"], "vocab_size": VOCAB_SIZE, "num_hidden_layers": 1}
    config |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "max_position_embeddings": 64}
    matrices = [*(f"self_attn.{part}" for part in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    tensors = {f"layers.0.{name}_proj.weight": normal(16, 16, seed=seed) for seed, name in enumerate(matrices)}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"{norm}.weight"] = 1 + normal(16)
    save_file(tensors | {"embed_tokens.weight": normal(VOCAB_SIZE, 16)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    return write_bpe_files(tmp_path)


def dense(inputs, outputs, **config):
    tensors = {"linear.weight": normal(outputs, inputs), "linear.bias": normal(outputs)}
    return "Dense", {"in_features": inputs, "out_features": outputs, **config}, tensors


def embed(folder, text="Some Text", **options):
    return pyllm.load(folder, threads=1).embed(text, False, **options)


@pytest.mark.parametrize(
    ("config", "pooling"),
    [
        (MEAN[1], "mean"),
        ({}, "mean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "first"),
        ({"pooling_mode_lasttoken": True}, "last"),
        ({"pooling_mode": "cls"}, "first"),
        ({"pooling_mode": ["mean"], "include_prompt": False}, "mean"),
    ],
)
def test_pooling_in_both_spellings(folder, config, pooling):
    expected = embed(folder, pooling=pooling)
    assert np.array_equal(embed(write_modules(folder, ("Pooling", config), ("Normalize", None))), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_dense_modules(folder, activation):
    inner = ACTIVATIONS[activation](normal(24, 16) @ embed(folder, pooling="mean") + normal(24))
    write_modules(folder, MEAN, dense(16, 24, activation_function=activation), dense(24, 10, bias=False))
    assert relative_error(embed(folder), np.tanh(normal(10, 24) @ inner)) < 2e-6


def test_lower_case_and_the_default_prompt(folder):
    expected = embed(folder, "query: some text", pooling="mean")
    (folder / "sentence_bert_config.json").write_text(json.dumps({"do_lower_case": True}), "utf-8-sig")
    prompts = {"prompts": {"query": "Query: ", "document": ""}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    assert np.array_equal(embed(write_modules(folder, MEAN)), expected)
    with pytest.raises(UnsupportedError, match="include_prompt"):
        embed(write_modules(folder, ("Pooling", {"include_prompt": False})))


@pytest.mark.parametrize(
    ("name", "config", "limit"),
    [
        ("sentence_bert_config.json", {"max_seq_length": 8}, 8),
        ("sentence_xlm-roberta_config.json", {"max_seq_length": 500}, 64),
        ("tokenizer_config.json", {"model_max_length": 9}, 9),
        ("tokenizer_config.json", {"model_max_length": 1e30}, 64),
    ],
)
def test_the_limit_is_the_folders_unless_n_ctx_is_given(folder, name, config, limit):
    (write_modules(folder, MEAN) / name).write_text(json.dumps(config))
    with pytest.raises(ContextFullError, match=f"100 tokens, and the limit is {limit};"):
        embed(folder, "x" * 100)
    assert len(pyllm.load(folder, n_ctx=20).embed("x" * 100, pooling="none", truncate=True)) == 20


@pytest.mark.parametrize(
    ("modules", "error", "cause"),
    [
        ([("Pooling", {"pooling_mode_max_tokens": True})], UnsupportedError, "max_tokens"),
        ([("Pooling", {"pooling_mode": ["mean", "cls"]})], UnsupportedError, "'mean' and 'cls'"),
        ([MEAN, ("LayerNorm", {})], UnsupportedError, "LayerNorm"),
        ([MEAN, ("Normalize", None), dense(16, 8)], UnsupportedError, "in that order"),
        ([dense(16, 8)], UnsupportedError, "in that order"),
        ([MEAN, dense(16, 8, activation_function="torch.nn.Mish")], UnsupportedError, "Mish"),
        ([MEAN, dense(16, 16, use_residual=True)], UnsupportedError, "use_residual"),
        ([MEAN, dense(16, 8, out_features=9)], ModelFileError, "linear.weight"),
        ([MEAN, dense(12, 8)], ModelFileError, "dense_2.weight"),
        ([MEAN, dense(16, 8)[:2]], ModelFileError, "2_Dense' has no weights"),
        ([("Pooling", None)], ModelFileError, "1_Pooling"),
    ],
)
def test_modules_that_cannot_run_are_refused(folder, modules, error, cause):
    with pytest.raises(error, match=cause):
        pyllm.load(write_modules(folder, *modules))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"modality_config": {"message": {"format": "flat"}}}, "modality_config.message"),
        ({"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        ({"config_args": {"is_causal": False}}, "is_causal"),
        ({"transformer_task": "fill-mask"}, "fill-mask"),
    ],
)
def test_settings_that_change_the_result_are_refused(folder, config, cause):
    (folder / "sentence_bert_config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedError, match=cause):
        pyllm.load(write_modules(folder, MEAN))


@pytest.mark.parametrize("text", ["", "{}", "[1]", '[{"path": ""}]', '[{"type": 1, "path": ""}]'])
def test_a_damaged_list_of_modules_is_named(folder, text):
    (folder / "modules.json").write_text(text)
    with pytest.raises(pyllm.Error, match=r"modules\.json"):
        pyllm.load(folder)
