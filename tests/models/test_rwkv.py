import json
import re

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import pyllm
from pyllm.errors import ModelFileError, UnsupportedError
from tests.support.checkpoints import edit_folder, edited_gguf, fixture_error

NAMES = ["rwkv6", "rwkv6qwen2"]
SIZES = {"vocab_size": 160, "hidden_size": 64, "num_hidden_layers": 3, "intermediate_size": 96}
CONFIGS = {
    "rwkv6": {"architectures": ["Rwkv6ForCausalLM"], "head_size": 16, "layer_norm_epsilon": 0.02, "rescale_every": 2},
    "rwkv6qwen2": {"architectures": ["RWKV6Qwen2ForCausalLM"], "num_attention_heads": 4, "num_key_value_heads": 2}
    | {"rms_norm_eps": 0.02, "lora_rank_tokenshift": 8, "lora_rank_decay": 24},
}
MIXES = {"lerp_": "time_maa_", r"\.(?=w[12])": ".time_maa_", r"\.decay": ".time_decay"}
# Applied in order, these lead from GGUF's names to the published ones.
RENAMINGS = {
    "rwkv6": {"token_embd_norm": "blk.0.pre_ln", "token_embd": "rwkv.embeddings", "output_norm": "rwkv.ln_out"}
    | {"^output": "head", "blk": "rwkv.blocks", "attn_norm_2": "ln2", "attn_norm": "ln1", "mix_ln": "mix_ln_x"}
    | {"time_mix_": "attention.", "channel_mix_": "feed_forward.", "first": "time_faaaa", **MIXES},
    "rwkv6qwen2": {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "^output": "lm_head"}
    | {"blk": "model.layers", "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    | {r"ffn_(\w+)": r"mlp.\1_proj", "time_mix_": "self_attn.", "receptance": "q_proj", "key": "k_proj"}
    | {"value": "v_proj", "output": "o_proj", **MIXES},
}


def with_separate_blends(tensors):
    for name in [name for name in tensors if "lerp_fused" in name]:
        tensors |= {name.replace("fused", mix): row for mix, row in zip("wkvrg", tensors.pop(name), strict=True)}
    return {name: data.reshape(1, 1, -1) if "lerp" in name else data for name, data in tensors.items()}


def published_name(architecture, name):
    for pattern, replacement in RENAMINGS[architecture].items():
        name = re.sub(pattern, replacement, name)
    return name.removesuffix(".weight") if ".time_" in name else name


def write_folder(test_data, architecture, folder):
    """The fixture as it would have been before llama.cpp's converter."""
    reader, tensors = gguf.GGUFReader(test_data / "fixtures" / f"{architecture}.gguf"), {}
    for name, data in with_separate_blends({each.name: each.data for each in reader.tensors}).items():
        if architecture == "rwkv6qwen2" and name.endswith(("mix_w1.weight", "mix_w2.weight")):
            data = data.reshape(5, -1)[[3, 1, 2, 0, 4]].reshape(data.shape)
        if architecture == "rwkv6" and name in ("blk.2.time_mix_output.weight", "blk.2.channel_mix_value.weight"):
            data = data * 2
        if name.endswith(("w1.weight", "w2.weight")):
            data = data.swapaxes(-1, -2)
        data = data.reshape(1, 1, -1) if name.endswith("decay.weight") else data
        tensors[published_name(architecture, name)] = np.array(data, order="C")
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": architecture} | SIZES | CONFIGS[architecture]))
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_fixtures(test_data, each_backend, name):
    assert fixture_error(test_data, name, test_data / "fixtures" / f"{name}.gguf") < 2e-5


@pytest.mark.parametrize("name", NAMES)
def test_folders(test_data, tmp_path, name):
    assert fixture_error(test_data, name, write_folder(test_data, name, tmp_path)) < 2e-5


@pytest.mark.parametrize("name", NAMES)
def test_older_files_with_separate_blends(test_data, tmp_path, name):
    path = edited_gguf(test_data / "fixtures" / f"{name}.gguf", tmp_path / "model.gguf", {}, with_separate_blends)
    assert fixture_error(test_data, name, path) < 2e-5


@pytest.mark.parametrize("kv_heads", [0, None, 4])
def test_heads_that_share_no_keys(test_data, tmp_path, kv_heads):
    def repeated(tensors):
        for name, data in tensors.items():
            if "time_mix_key" in name or "time_mix_value" in name:
                tensors[name] = data.reshape(2, -1).repeat(2, axis=0).reshape(-1, *data.shape[1:])
        return tensors

    keys = {"attention.head_count_kv": kv_heads}
    path = edited_gguf(test_data / "fixtures/rwkv6qwen2.gguf", tmp_path / "model.gguf", keys, repeated)
    assert fixture_error(test_data, "rwkv6qwen2", path) < 2e-5


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("rwkv6", "wkv.head_size", 24),
        ("rwkv6", "time_mix_extra_dim", 0),
        ("rwkv6", "rescale_every_n_layers", -1),
        ("rwkv6qwen2", "attention.head_count_kv", 3),
    ],
)
def test_inconsistent_metadata(test_data, tmp_path, name, key, value):
    with pytest.raises(ModelFileError, match=key):
        pyllm.load(edited_gguf(test_data / "fixtures" / f"{name}.gguf", tmp_path / "model.gguf", {key: value}))


@pytest.mark.parametrize(
    ("name", "key", "value"), [("rwkv6", "head_size_divisor", 4), ("rwkv6qwen2", "use_rope", True)]
)
def test_settings_that_are_not_implemented(test_data, tmp_path, name, key, value):
    with pytest.raises(UnsupportedError, match=key):
        pyllm.load(edit_folder(write_folder(test_data, name, tmp_path), {key: value}))
