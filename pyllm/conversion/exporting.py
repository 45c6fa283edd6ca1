"""Turns an opened folder into the keys and tensors of a GGUF file that llama.cpp runs too."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pyllm import models, nn
from pyllm.engine.network import Network
from pyllm.engine.quantization import used_as_floats
from pyllm.errors import ModelWarning, UnsupportedError
from pyllm.formats import Checkpoint, HuggingFaceTable, Metadata, Opened, StoredTensor
from pyllm.formats.files import quoted, some_of
from pyllm.formats.metadata import parsed
from pyllm.formats.mixes import block_of
from pyllm.formats.transforms import widened

_RANK_POOLING = 4
_UNPREFIXED = ("general.", "tokenizer.", "diffusion.")
_PROJECTION = re.compile(r"(^|\.)dense_\d[._]")
# llama.cpp has only F32 kernels for these, as for whatever else is not multiplied as a matrix.
_FULL_PRECISION = re.compile(r"position_embd|token_types|ssm_conv1d")
# llama.cpp refuses a whole number for these keys.
_FRACTIONAL = re.compile(r"(factor|scale|base|base_swa|epsilon|softcapping|multiplier|beta_fast|beta_slow)$")


def exported(folder: Checkpoint, overrides: Mapping[str, Any]) -> Checkpoint:
    """The checkpoint that the folder's GGUF file would open as. What such a file cannot hold is an error."""
    overrides = {key: typed_override(key, value) for key, value in overrides.items()}
    prefix = f"{folder.architecture}."
    own = {key: value for key, value in overrides.items() if key.startswith(prefix)}
    folder = replace(folder, metadata=folder.metadata.overridden(own))
    network = Network(folder)
    model = Opened(folder.metadata.scoped(prefix), _used_tensors(folder, network.weights))
    table = gguf_table(folder)
    _check_limits(table, model, folder)

    changes = _changes(table, model) | {key.removeprefix(prefix): model.keys[key.removeprefix(prefix)] for key in own}
    merged = {name: value for name, value in {**model.keys, **model.tensors, **changes}.items() if value is not None}
    tensors = {
        name: _scaled(value, table.gguf_factor(name, model.keys))
        for name, value in merged.items()
        if isinstance(value, StoredTensor)
    }
    values = {"general.architecture": table.architecture, "general.type": "model"}
    values |= {key: value for key, value in folder.metadata.items() if not key.startswith((prefix, *values))}
    values |= {
        key if key.startswith(_UNPREFIXED) else f"{table.architecture}.{key}": _narrowed(value)
        for key, value in merged.items()
        if key not in tensors
    }
    metadata = Metadata(values, f"the metadata made from {quoted(folder.path)}")
    metadata = metadata.overridden({key: value for key, value in overrides.items() if key not in own})
    in_order = sorted(tensors, key=lambda name: (-1 if (block := block_of(name)) is None else block, name))
    return replace(folder, metadata=metadata, tensors={name: tensors[name] for name in in_order}, required={})


def gguf_table(folder: Checkpoint) -> HuggingFaceTable:
    """That of the architecture which the folder has in GGUF."""
    table = models.by_architecture(folder.architecture).table
    model = Opened(folder.metadata.scoped(f"{folder.architecture}."), dict(folder.tensors))
    variant = next((name for name, applies in table.gguf_variants.items() if applies(model)), None)
    return models.by_architecture(variant).table if variant else table


def without_projections(checkpoint: Checkpoint) -> Checkpoint:
    """Less the dense layers that sentence-transformers applies after pooling."""
    values = {key: value for key, value in checkpoint.metadata.items() if not _PROJECTION.search(key)}
    return replace(
        checkpoint,
        metadata=Metadata(values),
        tensors={name: tensor for name, tensor in checkpoint.tensors.items() if not _PROJECTION.search(name)},
        key_types={key: kind for key, kind in checkpoint.key_types.items() if key in values},
    )


def _used_tensors(folder: Checkpoint, weights: nn.Weights) -> dict[str, StoredTensor]:
    """llama.cpp refuses a file that has any others."""
    if unused := sorted(weights.unused):
        message = f"the architecture does not use the tensor {some_of(unused)}, which the file will not have"
        warnings.warn(message, ModelWarning, stacklevel=5)
    floats = used_as_floats(weights)
    return {
        name: widened(tensor) if name in floats or _FULL_PRECISION.search(name) else tensor
        for name, tensor in folder.tensors.items()
        if name not in weights.unused
    }


def _check_limits(table: HuggingFaceTable, model: Opened, folder: Checkpoint) -> None:
    limits = {"Dense": _no_projections, **table.gguf_limits}
    problems = [
        f"{' or '.join(map(repr, setting.split(' or ')))} ({problem})"
        for setting, limit in limits.items()
        if (problem := limit(model))
    ]
    if problems:
        raise UnsupportedError(
            f"GGUF cannot hold what {quoted(folder.path)} sets for {' and for '.join(problems)}; "
            "pyllm can run the folder as it is"
        )


def _no_projections(model: Opened) -> str | None:
    problem = "a GGUF file of this family has no projections after pooling; dense=False (--no-dense) leaves them out"
    return problem if model.find("dense_?.weight") else None


def _changes(table: HuggingFaceTable, model: Opened) -> dict[str, Any]:
    keys = model.keys
    changes = {
        key: value(model) if callable(value) else value for key, value in table.gguf_keys.items() if key not in keys
    }
    if model.find("cls.output.weight") and "pooling_type" not in keys:
        changes["pooling_type"] = _RANK_POOLING
    if keys.get("expert_group_count") == keys.get("expert_group_used_count"):
        # Choosing every group changes nothing, and llama.cpp refuses it.
        changes |= dict.fromkeys(["expert_group_count", "expert_group_used_count"])
    for group in table.gguf_groups.values():
        changes |= group(model)
    return changes


def _scaled(tensor: StoredTensor, factor: float) -> StoredTensor:
    return tensor if factor == 1 else nn.recomputed(tensor, tensor.shape, lambda values: values * factor, tensor.type)


def _narrowed(value: Any) -> Any:
    """llama.cpp reads no 64-bit values. The writer gives those of Python the usual widths."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) and value.dtype.itemsize == 8 else value


def typed_override(key: str, value: Any) -> Any:
    """A new key has no type to follow, and a command line gives text."""
    is_text = key.startswith(("general.", "tokenizer.chat_template")) and not key.startswith("general.sampling.")
    value = value if is_text else parsed(value)
    return float(value) if type(value) is int and _FRACTIONAL.search(key) else value
