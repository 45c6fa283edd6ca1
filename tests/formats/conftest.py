"""Model files written by the `gguf` and `safetensors` packages."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file


@pytest.fixture
def write_gguf(tmp_path):
    """Writes `tensors`, and whatever `fill` adds to the writer, and returns the path asked for."""

    def write(tensors=(), fill=None, name="model.gguf", **options):
        writer = gguf.GGUFWriter(tmp_path / name, "llama", **options)
        if fill:
            fill(writer)
        for key, values in dict(tensors).items():
            writer.add_tensor(key, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / name

    return write


@pytest.fixture
def write_folder(tmp_path):
    """Writes a tiny tied Llama with 2 heads of 8, changed by `tensors` (None removes one) and `settings`."""

    def write(tensors=(), **settings):
        config = {"model_type": "llama", "hidden_size": 16, "num_attention_heads": 2, "tie_word_embeddings": True}
        (tmp_path / "config.json").write_text(json.dumps(config | settings))
        weights = {"model.embed_tokens.weight": np.ones((4, 16), np.float32)} | dict(tensors)
        save_file(
            {name: values for name, values in weights.items() if values is not None}, tmp_path / "model.safetensors"
        )
        return tmp_path

    return write
