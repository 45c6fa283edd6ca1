import math

import gguf
import numpy as np
import pytest

import pyllm
from pyllm.engine.network import Network
from pyllm.engine.opening import open_checkpoint
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support.checkpoints import (
    IDS,
    ROTARY,
    copy_folder,
    edit_folder,
    edited_gguf,
    error,
    fixture_error,
    save_random,
    torch_logits,
)
from tests.support.forward import random_ids, relative_error
from tests.support.models import write_gguf
from tests.support.variants import all_logits

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
TINY = ROTARY | {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 32, "v_head_dim": 12}
TINY |= {"qk_nope_head_dim": 20, "qk_rope_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
TINY |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 1}


@pytest.mark.parametrize("suffix", ["gguf", "hf"])
@pytest.mark.parametrize("name", ["deepseek2-full", "deepseek2-lite", "deepseek2-v3"])
def test_fixtures(test_data, each_backend, name, suffix):
    assert fixture_error(test_data, name, test_data / "fixtures" / f"{name}.{suffix}") < 2e-5


@pytest.mark.parametrize("name", ["deepseek2-full.gguf", "deepseek2-v3.hf"])
def test_only_long_prompts_round_differently_without_exact(test_data, name):
    with pytest.warns(pyllm.errors.ModelWarning, match="trained on"):
        exact, inexact = (
            pyllm.load(test_data / "fixtures" / name, exact=flag, kv_type="f32", n_ctx=2500).context()
            for flag in (True, False)
        )
    ids = random_ids(2500, 100)
    expected = exact.decode(ids, logits="all")
    actual = np.concatenate([inexact.decode(part, logits="all") for part in (ids[:2000], ids[2000:-1], ids[-1:])])
    np.testing.assert_array_equal(actual[:2000], expected[:2000])
    assert 0 < relative_error(actual, expected) < 2e-5


def test_v2_scores_a_group_by_its_best_expert(transformers, test_data, tmp_path):
    name = "quirks/deepseek2-v2groups"
    folder, path = (test_data / "fixtures" / f"{name}.{suffix}" for suffix in ("hf", "gguf"))
    expected = torch_logits(transformers, folder)
    assert error(folder, expected) < 2e-5
    assert error(path, expected) < 2e-5
    assert fixture_error(test_data, name, edited_gguf(path, tmp_path / "two.gguf", {"expert_group_terms": 2})) < 2e-5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("deepseek_v2", {"topk_method": "greedy", "attention_bias": True, "tie_word_embeddings": True}),
        ("deepseek_v2", {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 1.3, "mscale_all_dim": 0.6}}),
        ("deepseek_v3", {"rope_interleave": False, "rms_norm_eps": 0.05, "fused": True}),
        ("deepseek_v3", {"rope_parameters": YARN, "norm_topk_prob": False, "first_k_dense_replace": 0}),
    ],
)
def test_variants_match_transformers(transformers, tmp_path, model_type, settings):
    expected = save_random(transformers, tmp_path, model_type, **TINY | settings)
    assert error(tmp_path, expected) < 2e-5


def test_kimi_k2_as_published(transformers, tmp_path):
    rope = YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    expected = save_random(transformers, tmp_path, "deepseek_v3", **TINY | {"n_group": 1, "rope_parameters": rope})
    old = {key.removeprefix("rope_"): value for key, value in rope.items()}
    settings = {"model_type": "kimi_k2", "rope_parameters": None, "rope_theta": old.pop("theta"), "rope_scaling": old}
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4), "model.layers.3.enorm.weight": np.ones(64)}
    assert error(edit_folder(tmp_path, settings, lambda tensors: tensors | extra), expected) < 2e-5


def test_yarn_without_the_multiplier_magnifies_twice(transformers, test_data, tmp_path):
    rope = YARN | {"original_max_position_embeddings": 256, "attention_factor": 1 + 0.1 * math.log(4)}
    folder = copy_folder(test_data / "fixtures/deepseek2-full.hf", tmp_path)
    expected = torch_logits(transformers, edit_folder(folder, {"rope_parameters": rope | {"mscale_all_dim": 1.0}}))
    keys = {"rope.scaling.yarn_log_multiplier": None}
    assert error(edited_gguf(test_data / "fixtures/deepseek2-full.gguf", tmp_path / "m.gguf", keys), expected) < 2e-5


def test_blocks_for_further_tokens_are_skipped(test_data, tmp_path):
    keys, extra = {"block_count": 4, "nextn_predict_layers": 1}, {"blk.3.nextn.enorm.weight": np.ones(64, np.float32)}
    path = edited_gguf(test_data / "fixtures/deepseek2-v3.gguf", tmp_path / "m.gguf", keys, lambda old: old | extra)
    assert fixture_error(test_data, "deepseek2-v3", path) < 2e-5


def test_glm_files_without_a_gating_function_use_the_sigmoid(test_data, tmp_path):
    def grown(tensors):
        block = {name.removeprefix("blk.1."): data for name, data in tensors.items() if name.startswith("blk.1.")}
        tensors |= {f"blk.{layer}.{name}": data for layer in range(27, 47) for name, data in block.items()}
        embedding = np.resize(tensors["token_embd.weight"].astype(np.float16), (154880, 32))
        return tensors | {"token_embd.weight": embedding, "output.weight": None}

    keys = {"block_count": 47, "vocab_size": None}
    path = edited_gguf(test_data / "fixtures/deepseek2-lite.gguf", tmp_path / "model.gguf", keys, grown)
    softmax, sigmoid = (all_logits(path, [5], overrides={"deepseek2.expert_gating_func": kind}) for kind in (1, 2))
    assert error(path, sigmoid, [5]) == 0
    assert error(path, softmax, [5]) > 1e-2


def write_old_layout(path, expansion, unrotated):
    """One dense layer: 2 heads, a latent of 32, values of 16 and a rotated part of 8."""
    random = np.random.default_rng(0)
    shapes = {"attn_q": (2 * (unrotated + 8), 64), "attn_kv_a_mqa": (40, 64), "attn_output": (64, 32)}
    tensors = {f"blk.0.{name}.weight": random.normal(0, 0.12, shape).astype("f4") for name, shape in shapes.items()}
    tensors |= {"blk.0.attn_kv_a_norm.weight": np.ones(32, "f4"), "blk.0.attn_kv_b.weight": expansion}
    tensors |= {"blk.0.attn_k.weight": None, "blk.0.attn_v.weight": None}
    keys = {"attention.key_length": unrotated + 8, "attention.kv_lora_rank": 32, "rope.dimension_count": 8}
    return write_gguf(path, "deepseek2", False, layers=1, heads=2, keys=keys, tensors=tensors)


@pytest.mark.parametrize(
    ("kind", "unrotated", "key_type", "limit"),
    [("F16", 32, "F16", 2e-5), ("BF16", 24, "BF16", 2e-5), ("Q4_0", 32, "Q8_0", 1e-2), ("Q5_1", 24, "F32", 1e-2)],
)
def test_the_old_layout_in_narrow_types(tmp_path, kind, unrotated, key_type, limit):
    element = gguf.GGMLQuantizationType[kind]
    data = gguf.quantize(np.random.default_rng(1).normal(0, 0.2, (2 * (unrotated + 16), 32)).astype("f4"), element)
    expected = all_logits(write_old_layout(tmp_path / "wide.gguf", gguf.dequantize(data, element), unrotated), IDS)
    path = write_old_layout(tmp_path / "narrow.gguf", (data, kind), unrotated)
    assert error(path, expected) < limit
    claims = Network(open_checkpoint(path)).weights.claims
    assert [claims[f"blk.0.attn_{part}_b.weight"].type.name for part in "kv"] == [key_type, kind]


@pytest.mark.parametrize(("kv_type", "element_bytes"), [("f16", 2), ("f32", 4)])
def test_the_cache_holds_only_a_latent_and_a_rotated_key(test_data, kv_type, element_bytes):
    context = pyllm.load(test_data / "fixtures/deepseek2-full.gguf").context(kv_type=kv_type)
    context.decode((IDS * 3)[:128])
    tokens, layers, rank, rotated = 128, 3, 32, 16
    assert context.used_bytes == tokens * layers * (rank + rotated) * element_bytes


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.kv_lora_rank", 0),
        ("attention.q_lora_rank", None),
        ("attention.value_length_mla", 0),
        ("attention.temperature_scale", 0.1),
        ("rope.dimension_count", 40),
        ("rope.dimension_count", 15),
        ("rope.scaling.yarn_log_multiplier", -1.0),
        ("expert_group_count", 3),
        ("expert_group_used_count", 5),
        ("expert_used_count", 9),
    ],
)
def test_inconsistent_metadata(test_data, tmp_path, key, value):
    with pytest.raises(ModelFileError, match=key):
        pyllm.load(edited_gguf(test_data / "fixtures/deepseek2-v3.gguf", tmp_path / "model.gguf", {key: value}))


@pytest.mark.parametrize(("key", "value"), [("moe_layer_freq", 2), ("topk_method", "gready"), ("scoring_func", "relu")])
def test_settings_that_are_not_implemented(test_data, tmp_path, key, value):
    with pytest.raises(UnsupportedError, match=key):
        pyllm.load(edit_folder(copy_folder(test_data / "fixtures/deepseek2-v3.hf", tmp_path), {key: value}))
