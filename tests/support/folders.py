"""A tiny Hugging Face folder of every family."""

import json
import string

import pytest

from tests.support.checkpoints import ROTARY, SIZES, copy_folder, edit_folder, save_random
from tests.support.layouts import grok, llada, rwkv, smallthinker
from tests.support.variants import Contents

FIXTURES = [
    *("bailingmoe2", "bert", "deepseek2-full", "deepseek2-lite", "deepseek2-v3", "gemma-embedding", "gemma2", "gemma3"),
    *("gemma4", "gemma4-moe", "gpt-oss", "granite", "granitemoe", "llama", "llama-mixtral", "mamba", "mamba-falcon"),
    *("mamba2", "phi3", "phi3-short", "qwen2", "qwen3", "qwen35", "qwen3moe", "t5"),
]

_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 16}
_LONG = {"rope_type": "longrope", "rope_theta": 500.0, "original_max_position_embeddings": 128, "factor": 2.0}
_LONG |= {"short_factor": [1.0, 1.5] * 4, "long_factor": [2.0, 3.0] * 4}
_HYBRID = {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_HYBRID |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
_GLM = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "head_dim": 32}
_GEMMA = ROTARY | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}

# Each is a model type and its settings.
GENERATED = {
    "bloom": ("bloom", SIZES),
    "gpt2": ("gpt2", SIZES | {"n_positions": 256, "n_inner": 96}),
    "glm4moe": (
        "glm4_moe",
        ROTARY | _GLM | {"attention_bias": True, "use_qk_norm": True, "n_group": 2, "topk_group": 2},
    ),
    "mistral3": (
        "ministral3",
        ROTARY
        | {
            "head_dim": 16,
            "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4},
        },
    ),
    "llama-longrope": ("llama", ROTARY | {"rope_parameters": _LONG}),
    "qwen2-yarn": ("qwen2", ROTARY | {"rope_parameters": _YARN | {"attention_factor": 1.7}}),
    "qwen2moe-tied": ("qwen2_moe", ROTARY | _SHARED | {"tie_word_embeddings": True}),
    "qwen35moe": ("qwen3_5_moe_text", SIZES | _HYBRID | _SHARED | {"num_key_value_heads": 2}),
    "granitemoeshared": ("granitemoeshared", ROTARY | {"shared_intermediate_size": 32}),
    "gemma3-period": (
        "gemma3_text",
        _GEMMA | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
    "gemma3-full": ("gemma3_text", _GEMMA | {"layer_types": ["full_attention"] * 3}),
}
WRITTEN = ["grok1", "grok2", "smallthinker", "smallthinker-full", "rwkv6", "rwkv6qwen2", "llada-moe", "t5encoder"]
NAMES = [*FIXTURES, *GENERATED, *WRITTEN]


def write_folder(name, test_data, folder):
    """The folder of this name, with a tokenizer."""
    folder.mkdir(exist_ok=True)
    fixtures = test_data / "fixtures"
    if name in GENERATED:
        pytest.importorskip("torch")
        model_type, settings = GENERATED[name]
        save_random(pytest.importorskip("transformers"), folder, model_type, **settings)
    elif name.startswith("grok"):
        grok.write_folder(test_data, folder, "git" if name == "grok2" else "grok-1")
        if name == "grok2":
            grok.split_among_devices(folder)
    elif name.startswith("smallthinker"):
        slides = [0, 1, 1, 1, 0] if name == "smallthinker" else [0] * 5
        settings = {"sliding_window_layout": slides, "rope_layout": slides if any(slides) else [1] * 5}
        contents = Contents.read(fixtures / "smallthinker-swa.gguf")
        smallthinker.write_folder(contents, folder, sliding_window_size=4096, **settings)
    elif name.startswith("rwkv"):
        rwkv.write_folder(test_data, name, folder)
    elif name == "llada-moe":
        llada.write_folder(test_data, folder, mask_token_id=159, max_position_embeddings=256)
    elif name == "t5encoder":
        copy_folder(fixtures / "t5.hf", folder)
        edit_folder(folder, {}, lambda tensors: {key: data for key, data in tensors.items() if "decoder" not in key})
    else:
        for path in (fixtures / f"{name}.hf").rglob("*"):
            target = folder / path.relative_to(fixtures / f"{name}.hf")
            target.mkdir(exist_ok=True) if path.is_dir() else target.write_bytes(path.read_bytes())
    return write_letters(folder)


def write_letters(folder, size=0):
    """A tokenizer of a few dozen tokens, which fits every tiny model."""
    tokens = ["<pad>", "<s>", "</s>", "Ġ", "Ċ", *string.ascii_lowercase, "th", "the"]
    tokens += [f"({token_id})" for token_id in range(len(tokens), size)]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("t h\nth e\n")
    config = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
