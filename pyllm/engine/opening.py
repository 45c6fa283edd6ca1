"""From what a user names to a checkpoint."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyllm import formats, models
from pyllm.formats import Checkpoint
from pyllm.formats.packed import with_fp8_widened
from pyllm.formats.sentence_transformers import with_modules


def open_checkpoint(
    source: str | os.PathLike[str], *, mmap: bool = True, overrides: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Finds or downloads a model, and reads its metadata."""
    is_renamed = isinstance(overrides, Mapping) and "general.architecture" in overrides
    path = formats.resolve(
        source, check=check_config, check_architecture=None if is_renamed else models.by_architecture
    )
    if path.is_dir():
        checkpoint = with_modules(formats.open_folder(path, _table_for(path), mmap=mmap), mmap=mmap)
    else:
        checkpoint = formats.open_gguf(path, mmap=mmap)
        checkpoint = dataclasses.replace(checkpoint, tensors=formats.with_stacked_experts(checkpoint.tensors))
        checkpoint = dataclasses.replace(checkpoint, tensors=with_fp8_widened(checkpoint.tensors))
    return dataclasses.replace(
        checkpoint, metadata=checkpoint.metadata.overridden({} if overrides is None else overrides)
    )


def check_config(folder: Path) -> None:
    """Refuses a folder that no family can run, before its weights are downloaded."""
    formats.checked_config(folder, _table_for(folder))


def _table_for(folder: Path) -> formats.HuggingFaceTable:
    return models.by_model_type(formats.read_config(folder)["model_type"]).table
