"""Variants of models, as tests of single families need them: edited GGUF files and settings."""

import json
from dataclasses import dataclass, replace

import gguf
import numpy as np
from safetensors.numpy import save_file

import pyllm
from pyllm.engine.opening import open_checkpoint
from tests.support.models import write_file


@dataclass(frozen=True)
class Contents:
    """What an F32 GGUF file holds. The keys lack the architecture's prefix."""

    architecture: str
    keys: dict
    tensors: dict

    @classmethod
    def read(cls, path):
        reader = gguf.GGUFReader(path)
        fields = {name: field.contents() for name, field in reader.fields.items()}
        return cls._of(fields, {tensor.name: np.array(tensor.data) for tensor in reader.tensors})

    @classmethod
    def converted(cls, folder, *lost):
        """A folder's, less the keys that llama.cpp's converter does not write."""
        checkpoint = open_checkpoint(folder)
        fields = {name: np.asarray(value).tolist() for name, value in checkpoint.metadata.items()}
        tensors = {name: tensor.to_float32() for name, tensor in checkpoint.tensors.items()}
        return cls._of(fields, tensors).edited(dict.fromkeys(lost))

    @classmethod
    def _of(cls, fields, tensors):
        architecture = fields["general.architecture"]
        parts = [(*name.split(".", 1), value) for name, value in fields.items()]
        return cls(architecture, {key: value for prefix, key, value in parts if prefix == architecture}, tensors)

    def edited(self, keys=None, tensors=None):
        """None removes an entry."""

        def merged(old, new):
            return {name: value for name, value in (old | (new or {})).items() if value is not None}

        return replace(self, keys=merged(self.keys, keys), tensors=merged(self.tensors, tensors))

    def write(self, folder, name="model.gguf"):
        path, keys = folder / name, {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        path.unlink(missing_ok=True)  # An earlier model may still map it.
        write_file(path, self.architecture, keys | {"tokenizer.ggml.model": "none"}, self.tensors)
        return path

    def write_folder(self, folder, config, names, blocks, block_names):
        """The tensors under other names. Those with a "{}" are a stack of experts, each of which is saved alone."""
        saved = {}
        for name, values in self.tensors.items():
            stem = name.removesuffix(".weight")
            if stem.startswith("blk."):
                _, layer, part = stem.split(".")
                target = f"{blocks}.{layer}.{block_names[part]}"
            else:
                target = names[stem]
            target += "" if target.endswith(".scale") else ".weight"
            saved |= {target.format(index): each for index, each in enumerate(values if "{}" in target else [values])}
        save_file(saved, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder


def all_logits(source, ids, kv_type="f32", **options):
    with pyllm.load(source, threads=1, kv_type=kv_type, **options) as model:
        return model.context().decode(ids, logits="all")


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256}
