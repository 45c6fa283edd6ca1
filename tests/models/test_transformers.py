"""Hugging Face folders against transformers itself."""

import json

import gguf
import numpy as np
import pytest

import pyllm
from pyllm._graph import Backend
from tests.support.forward import random_ids, relative_error

IDS = random_ids(48, 96)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
# Each is transformers' settings, and the options of a context that mean the same.
SCALINGS = {
    "base": ({"rope_type": "default", "rope_theta": 77.0}, {"rope_freq_base": 77}),
    "linear": ({"rope_type": "linear", "factor": 4.0}, {"rope_scaling": "linear", "rope_scale": 4}),
    "yarn": (YARN, {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 64}),
    "yarn settings": (
        YARN | {"beta_fast": 4.0, "beta_slow": 0.25, "attention_factor": 1.5 * (1 + 0.1 * np.log(4))},
        {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 64}
        | {"yarn_beta_fast": 4, "yarn_beta_slow": 0.25, "yarn_attn_factor": 1.5},
    ),
    "yarn without extrapolation": (
        {"rope_type": "linear", "factor": 4.0},
        {"rope_scaling": "yarn", "rope_scale": 4, "yarn_ext_factor": 0},
    ),
    "untruncated yarn": (YARN | {"truncate": False}, None),
    "llama 3": (YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}, None),
}


def save_random(transformers, folder, model_type="llama", rope=None, **settings):
    """Save a tiny model as BF16 shards, and return its logits."""
    import torch

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    rope = {"rope_type": "default", "rope_theta": 500.0} | (rope or {})
    config = transformers.AutoConfig.for_model(
        model_type, initializer_range=0.15, rope_parameters=rope, **sizes, **settings
    )
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder, max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return torch_logits(torch_model(transformers, folder), [IDS])


def torch_model(transformers, folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").requires_grad_(False)


def torch_logits(model, prompts):
    import torch

    return np.concatenate([model(torch.tensor([ids])).logits[0].numpy() for ids in prompts])


def our_logits(folder, **options):
    return pyllm.load(folder, threads=1).context(kv_type="f32", **options).decode(IDS, logits="all")


@pytest.mark.parametrize("name", SCALINGS)
def test_rope_settings_in_both_spellings_and_as_options(transformers, tmp_path, name):
    rope, options = SCALINGS[name]
    expected = save_random(transformers, tmp_path, rope=rope)
    assert relative_error(our_logits(tmp_path), expected) < 2e-5

    path = tmp_path / "config.json"
    config = json.loads(path.read_text())
    old = config.pop("rope_parameters")
    base, old["type"] = old.pop("rope_theta"), old.pop("rope_type")
    path.write_text(json.dumps(config | {"rope_theta": base, "rope_scaling": old}))
    assert relative_error(our_logits(tmp_path), expected) < 2e-5

    path.write_text(json.dumps(config | {"rope_theta": 500.0}))
    assert relative_error(our_logits(tmp_path), expected) > 1e-2
    if options:
        assert relative_error(our_logits(tmp_path, **options), expected) < 2e-5


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"head_dim": 24, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 9}),
        ("granite", {"sliding_window": 9}),
        ("mixtral", {"num_local_experts": 4}),
        ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}),
        ("granitemoe", {"logits_scaling": 4.0, "attention_multiplier": 0.2}),
        ("granitemoeshared", {"shared_intermediate_size": 32, "attention_multiplier": 0.2}),
    ],
)
def test_each_model_type(transformers, tmp_path, model_type, settings):
    expected = save_random(transformers, tmp_path, model_type, **settings)
    assert relative_error(our_logits(tmp_path), expected) < 2e-5


def divergence(logits, expected):
    """The mean KL divergence, in nats."""
    ours, theirs = (each - np.logaddexp.reduce(each, axis=-1, keepdims=True) for each in (logits, expected))
    return float((np.exp(theirs) * (theirs - ours)).sum(-1).mean())


def round_to_q4_0(model):
    """By our encoders, and back by the gguf package. The embedding of both models is their output matrix."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "router" not in name and ("layers" in name or weight.shape[-1] % 256 == 0):
            kind, values = gguf.GGMLQuantizationType["Q4_0" if "layers" in name else "Q6_K"], weight.numpy()
            data = Backend().quantize(values.view(np.uint8), 0, kind, values.shape[-1])
            values[...] = gguf.dequantize(data, kind).reshape(values.shape)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_real_models(transformers, hub_model, name):
    folder = hub_model(name)
    texts = ["The capital of France is Paris, and the capital of Japan is", "def add(a, b):\n    return a + b  # 加法"]
    prompts = [transformers.AutoTokenizer.from_pretrained(folder).encode(text) for text in texts]
    original = torch_model(transformers, folder)
    expected = torch_logits(original, prompts)
    round_to_q4_0(original)
    rounded = torch_logits(original, prompts)
    del original

    def logits(quantize):
        with pyllm.load(folder, quantize, kv_type="f32") as model:
            assert [model.tokenizer.encode(text) for text in texts] == prompts
            return np.concatenate(list(model.context().decode_batch(dict(enumerate(prompts)), "all").values()))

    # Four bits cost these small models much, whoever runs them, so the oracle for those has the same rounded weights.
    error = relative_error(logits(None), expected)
    eight, four = divergence(logits("q8_0"), expected), divergence(logits("q4_0"), rounded)
    cost = divergence(rounded, expected)
    print(f"{name}: error {error:.1e}; divergence {eight:.4f} in q8_0, {four:.4f} in q4_0 beyond rounding's {cost:.3f}")
    assert error < 2e-5
    assert eight < 0.02
    assert four < 0.02 < cost
