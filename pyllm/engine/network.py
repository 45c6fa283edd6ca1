"""A checkpoint joined to its architecture."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyllm import formats, models, nn
from pyllm._graph import TOKENS, Graph, Tensor
from pyllm.engine.quantization import Quantization
from pyllm.errors import ArgumentError, ModelFileError
from pyllm.formats import Checkpoint


def open_checkpoint(
    source: str | os.PathLike[str], *, mmap: bool = True, overrides: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Finds or downloads a model, and reads its metadata."""
    path: Path = formats.resolve(source, check=lambda folder: formats.checked_config(folder, _table_for(folder)))
    if path.is_dir():
        checkpoint = formats.open_folder(path, _table_for(path), mmap=mmap)
    else:
        checkpoint = formats.open_gguf(path, mmap=mmap)
        checkpoint = dataclasses.replace(checkpoint, tensors=formats.with_stacked_experts(checkpoint.tensors))
    return dataclasses.replace(
        checkpoint, metadata=checkpoint.metadata.overridden({} if overrides is None else overrides)
    )


def _table_for(folder: Path) -> formats.HuggingFaceTable:
    return models.by_model_type(formats.read_config(folder)["model_type"]).table


class Network:
    """Checks a checkpoint against its architecture and builds graphs of it. Its weights start without their data."""

    def __init__(self, checkpoint: Checkpoint, quantize: str | None = None) -> None:
        if not checkpoint.tensors:
            raise ModelFileError(f"{checkpoint.path} has no weights; Tokenizer.load() reads a vocabulary alone")
        self.checkpoint = checkpoint
        self._family = models.by_architecture(checkpoint.architecture)
        self._keys = checkpoint.metadata.scoped(f"{checkpoint.architecture}.")
        self.quantization = Quantization(quantize)

        embedding = checkpoint.tensors.get("token_embd.weight")
        if embedding is None:
            raise ModelFileError("the model lacks the tensor 'token_embd.weight'")
        self.config = nn.Config(self._keys, embedding.shape[0])
        self.weights = nn.Weights(checkpoint.tensors, self.quantization.matrix_type)
        self._family(self.config, self.weights)

    def trace(self, options: Mapping[str, tuple[str, Any]] | None = None) -> Tensor:
        """The logits of a new graph. `options` replaces keys of the architecture: {option's name: (key, value)}."""
        options = options or {}
        keys = self._keys.overridden(dict(options.values()))
        has_factor = "rope.scaling.factor" in keys or "rope.scale_linear" in keys
        if "rope_scaling" in options and options["rope_scaling"][1] != "none" and not has_factor:
            raise ArgumentError("rope_scaling would have no effect without rope_scale")
        architecture = self._family(nn.Config(keys, self.config.vocabulary_size), self.weights)
        unused = keys.unused_overrides()
        for name, (key, _) in options.items():
            if f"{self.checkpoint.architecture}.{key}" in unused:
                raise ArgumentError(f"{name} would have no effect with this model and this rope_scaling")
        return architecture.forward(Graph().input([TOKENS], integer=True)).named("logits")
