"""LLaDA, LLaDA-MoE and LLaDA2-MoE against llama.cpp's outputs and NumPy."""

import functools
import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import pyllm
from pyllm.errors import ModelFileError, StateError, UnsupportedError
from tests.support.forward import expected_logits, random_ids, relative_error
from tests.support.layouts.llada import write_folder
from tests.support.models import write_file, write_gguf
from tests.support.variants import all_logits

IDS = random_ids(150, 160)


def llada2_logits(folder, ids, block):
    """LLaDA2 in float64, from the checkpoint's own names."""
    config = json.loads((folder / "config.json").read_text())
    weights = {
        name.removeprefix("model."): x.astype(float) for name, x in load_file(folder / "model.safetensors").items()
    }
    heads, kv_heads, size = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
    positions, pairs = np.arange(len(ids)), int(size * config["partial_rotary_factor"]) // 2

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def mlp(name, x):
        gate = linear(f"{name}.gate_proj", x)
        return linear(f"{name}.down_proj", gate / (1 + np.exp(-gate)) * linear(f"{name}.up_proj", x))

    def rope(x):
        turns = np.exp(1j * positions[:, None, None] * config["rope_theta"] ** -(np.arange(pairs) / pairs))
        turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * turns
        return np.concatenate([turned.real, turned.imag, x[..., 2 * pairs :]], axis=-1)

    def attention(name, x):
        q, k, v = np.split(linear(f"{name}.query_key_value", x).reshape(len(x), -1, size), [heads, -kv_heads], axis=1)
        q, k = rope(norm(f"{name}.query_layernorm", q)), rope(norm(f"{name}.key_layernorm", k))
        k, v = (each.repeat(heads // kv_heads, axis=1) for each in (k, v))
        shares = np.exp(np.einsum("qhd,khd->hqk", q, k) / size**0.5) * (
            positions[:, None] // block >= positions // block
        )
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
        return linear(f"{name}.dense", mixed.reshape(len(x), -1))

    def experts(name, x):
        shares = 1 / (1 + np.exp(-linear(f"{name}.gate", x)))
        scores = (shares + weights[f"{name}.gate.expert_bias"]).reshape(config["n_group"], -1)
        scores[np.argsort(-np.sort(scores)[:, -2:].sum(-1))[config["topk_group"] :]] = -np.inf
        best = np.argsort(-scores.ravel())[: config["num_experts_per_tok"]]
        routed = sum(shares[expert] * mlp(f"{name}.experts.{expert}", x) for expert in best) / shares[best].sum()
        return routed * config["routed_scaling_factor"] + mlp(f"{name}.shared_experts", x)

    x = weights["word_embeddings.weight"][ids]
    for layer in range(config["num_hidden_layers"]):
        name = f"layers.{layer}"
        x = x + attention(f"{name}.attention", norm(f"{name}.input_layernorm", x))
        rows, feed_forward = norm(f"{name}.post_attention_layernorm", x), mlp if layer == 0 else experts
        x = x + np.array([feed_forward(f"{name}.mlp", row) for row in rows])
    return linear("lm_head", norm("norm", x))


@pytest.fixture
def llada2_folder(test_data, tmp_path):
    """A function from settings to a folder. BailingMoeV2's checkpoints have the same names."""

    def make(**settings):
        source = test_data / "fixtures/bailingmoe2.hf"
        shutil.copyfile(source / "model.safetensors", tmp_path / "model.safetensors")
        config = json.loads((source / "config.json").read_text()) | {"model_type": "llada2_moe"}
        config |= {"architectures": ["LLaDA2MoeModelLM"], "sliding_window": 8, "use_sliding_window": False}
        (tmp_path / "config.json").write_text(json.dumps(config | settings))
        return tmp_path

    return make


@pytest.fixture
def llada_moe_folder(test_data, tmp_path):
    return functools.partial(write_folder, test_data, tmp_path)


def test_llada_moe_matches_llama_cpp(test_data, llada_moe_folder, each_backend):
    expected = np.load(test_data / "fixtures/llada-moe.npz")
    for source in (test_data / "fixtures/llada-moe.gguf", llada_moe_folder()):
        assert relative_error(all_logits(source, expected["tokens"], batch_size=16), expected["logits"]) < 2e-5


def test_a_sequence_that_sees_everything_cannot_be_continued(test_data):
    context = pyllm.load(test_data / "fixtures/llada-moe.gguf").context()
    context.decode(IDS[:5])
    with pytest.raises(StateError, match="rewind first"):
        context.decode(IDS[5:9])


@pytest.mark.parametrize(
    "settings", [{"architectures": ["LLaDAModelLM"]}, {"clip_qkv": 8}, {"moe_router_score_function": "sigmoid"}]
)
def test_other_kinds_of_llada_folder_are_refused(llada_moe_folder, settings):
    with pytest.raises(UnsupportedError, match=next(iter(settings))):
        pyllm.load(llada_moe_folder(**settings))


def test_dense_llada_is_llama_without_an_order(tmp_path):
    """With one layer, the last token sees the same in both. The first differs, since it sees ahead."""
    llama, llada = (write_gguf(tmp_path / f"{name}.gguf", name, layers=1) for name in ("llama", "llada"))
    logits, causal = all_logits(llada, IDS), expected_logits(llama, IDS)
    assert relative_error(logits[-1], causal[-1]) < 2e-5
    assert relative_error(logits[0], causal[0]) > 0.05


def test_the_numpy_version_matches_llama_cpp_when_causal(test_data):
    expected = np.load(test_data / "fixtures/bailingmoe2.npz")
    logits = llada2_logits(test_data / "fixtures/bailingmoe2.hf", expected["tokens"], block=1)
    assert relative_error(logits, expected["logits"]) < 2e-5


@pytest.mark.parametrize(("settings", "block"), [({}, 32), ({"block_size": 4}, 4), ({"block_length": 24}, 24)])
def test_llada2_is_block_causal(llada2_folder, settings, block, each_backend):
    folder = llada2_folder(**settings)
    assert relative_error(all_logits(folder, IDS), llada2_logits(folder, IDS, block)) < 2e-5


def test_llada2_gives_the_same_bits_from_gguf(test_data, llada2_folder, tmp_path):
    reader = gguf.GGUFReader(test_data / "fixtures/bailingmoe2.gguf")
    keys = {key.replace("bailingmoe2", "llada2"): field.contents() for key, field in reader.fields.items()}
    keys = {key: value for key, value in keys.items() if key.startswith(("llada2", "tokenizer"))}
    path = write_file(tmp_path / "model.gguf", "llada2", keys, {tensor.name: tensor.data for tensor in reader.tensors})
    np.testing.assert_array_equal(all_logits(path, IDS), all_logits(llada2_folder(), IDS))


@pytest.mark.filterwarnings("ignore:rows that are not whole blocks")
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_llada2_gives_the_same_bits_block_by_block(llada2_folder, quantize):
    model = pyllm.load(llada2_folder(), quantize)
    whole = model.context().decode(IDS, logits="all")
    for batch_size in (7, 40):
        np.testing.assert_array_equal(model.context(batch_size=batch_size).decode(IDS, logits="all"), whole)
    context = model.context()
    context.decode(IDS[:64] + [0] * 9)
    with pytest.raises(StateError, match="block of 32"):
        context.decode([1])
    context.rewind(length=64)
    np.testing.assert_array_equal(context.decode(IDS[64:], logits="all"), whole[64:])


def test_llada2_refuses_routing_by_block_and_empty_blocks(llada2_folder):
    with pytest.raises(UnsupportedError, match="expert_capacity"):
        pyllm.load(llada2_folder(expert_capacity=8))
    with pytest.raises(ModelFileError, match="block_length"):
        pyllm.load(llada2_folder(block_length=0))
