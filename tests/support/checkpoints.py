"""Tiny random transformers models, their GGUF form, and edited copies of model files."""

import json
import re
import shutil

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

import pyllm
from tests.support.forward import random_ids, relative_error
from tests.support.variants import Contents, all_logits

IDS = random_ids(48, 96)
SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "pad_token_id": 0}
ROTARY = SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "max_position_embeddings": 256}
# What llama.cpp's converter makes of ROTARY.
ROTARY_KEYS = {"context_length": 256, "embedding_length": 64, "block_count": 3, "feed_forward_length": 96}
ROTARY_KEYS |= {"attention.head_count": 4, "attention.head_count_kv": 2}


def error(source, expected, ids=IDS, **options):
    return relative_error(all_logits(source, ids, **options), expected)


def fixture_error(test_data, name, source):
    """Against llama.cpp's logits for the fixture `name`."""
    expected = np.load(test_data / "fixtures" / f"{name}.npz")
    return error(source, expected["logits"], expected["tokens"], n_ctx=256)


def torch_model(transformers, folder, kind="AutoModelForCausalLM"):
    # The other implementations of attention leave out softcaps.
    model = getattr(transformers, kind).from_pretrained(folder, dtype="float32", attn_implementation="eager")
    return model.requires_grad_(False)


def torch_logits(transformers, folder, ids=IDS, kind="AutoModelForCausalLM"):
    import torch

    return torch_model(transformers, folder, kind)(torch.tensor([list(ids)])).logits[0].numpy()


def save_random(transformers, folder, model_type, kind="AutoModelForCausalLM", fused=False, ids=IDS, **settings):
    """Save a model whose norms and biases are random too, and return its logits."""
    import torch

    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for name, tensor in model.state_dict().items():
        # A scale stays near its start, which is 0 in the norms that add 1 to it.
        is_scale = tensor.ndim == 1 and name.endswith((".weight", "scale", "scalar"))
        tensor.normal_(float(tensor.mean()) if is_scale else 0, 0.15)
    model.save_pretrained(folder, save_original_format=not fused)
    return torch_logits(transformers, folder, ids, kind)


def edit_folder(folder, settings=None, tensors=dict):
    """Replace settings, of which None removes one, and pass the tensors through a function."""
    config = json.loads((folder / "config.json").read_text()) | (settings or {})
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    edited = tensors(load_file(folder / "model.safetensors"))
    save_file({name: np.array(tensor, order="C") for name, tensor in edited.items()}, folder / "model.safetensors")
    return folder


def copy_folder(source, folder):
    folder.mkdir(exist_ok=True)
    for path in source.iterdir():
        shutil.copyfile(path, folder / path.name)
    return folder


def edited_gguf(source, path, keys=None, tensors=dict):
    """As `edit_folder`, on a copy. The keys lack the architecture's prefix."""
    old = Contents.read(source).edited(keys)
    return Contents(old.architecture, old.keys, tensors(old.tensors)).write(path.parent, path.name)


def converted(folder, architecture, keys, tensors=dict):
    """A folder as a GGUF file with these keys, under the names that the `gguf` package gives its tensors."""
    sources = tensors(load_file(folder / "model.safetensors"))
    for first in [name for name in sources if ".experts.0." in name]:
        parts = [name for name in sources if re.fullmatch(first.replace(".experts.0.", r".experts.\d+."), name)]
        stack = [sources.pop(first.replace(".experts.0.", f".experts.{expert}.")) for expert in range(len(parts))]
        sources[first.replace(".experts.0.", ".experts.")] = np.stack(stack)
    [number] = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, keys["block_count"])
    renamed = {names.get_name(name, (".weight", ".bias")): tensor.squeeze() for name, tensor in sources.items()}
    return Contents(architecture, keys, renamed).write(folder)


def check_chunks_rewinds_and_quantizing(source, expected):
    for quantize in (None, "q8_0", "q4_0"):
        model = pyllm.load(source, quantize, threads=1)
        whole = model.context().decode(IDS, logits="all")
        # Rounding can change a token's experts, and with them all of its logits.
        typical = np.median(np.abs(whole - expected).max(axis=1)) / np.ptp(expected)
        assert typical < {None: 1e-3, "q8_0": 0.03, "q4_0": 0.25}[quantize]
        context = model.context(threads=2, batch_size=7)
        chunks = [context.decode(chunk, logits="all") for chunk in np.split(IDS, [1, 2, 30])]
        np.testing.assert_array_equal(np.concatenate(chunks), whole)
        context.rewind(0, 20)
        together = context.decode_batch({1: IDS[:9], 0: IDS[20:]}, logits="all")
        np.testing.assert_array_equal(together[0], whole[20:])
        np.testing.assert_array_equal(together[1], whole[:9])
