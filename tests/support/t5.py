"""Inputs for the T5 fixture, and edited copies of it."""

import gguf

from tests.support.forward import random_ids
from tests.support.models import write_file

# Both reach past the distance at which the buckets end.
SOURCE, TARGET = random_ids(300, 96), random_ids(200, 96, seed=1)
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def logits_of(model, source, target, **options):
    with model.context(**options) as context:
        context.encode(source)
        return context.decode(target, logits="all")


def rewritten(test_data, path, architecture="t5", keys=None, keep="", tensors=None):
    """The fixture under another name, with other keys, or with only the tensors whose names start with `keep`."""
    reader = gguf.GGUFReader(test_data / "fixtures/t5.gguf")
    values = {key[3:]: field.contents() for key, field in reader.fields.items() if key.startswith("t5.")} | (keys or {})
    metadata = {f"{architecture}.{key}": value for key, value in values.items()} | {"tokenizer.ggml.model": "none"}
    kept = {tensor.name: tensor.data for tensor in reader.tensors if tensor.name.startswith(keep)}
    return write_file(path, architecture, metadata, tensors(kept) if tensors else kept)
