"""A Hugging Face folder, presented as the GGUF file that it would convert to."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats.checkpoint import Checkpoint, StoredTensor
from pyllm.formats.config import read_config, sampling_keys, typed
from pyllm.formats.files import StrPath, quoted, read_json
from pyllm.formats.metadata import Metadata
from pyllm.formats.packed import joined
from pyllm.formats.safetensors import read_safetensors, weight_paths
from pyllm.formats.table import HuggingFaceTable

_HEADLESS_CLASS = re.compile(r"\w+((?<!LMHead)Model|Classification)")
_OUTER_SETTINGS = ("architectures", "quantization_config", "tie_word_embeddings")


def open_folder(folder: StrPath, table: HuggingFaceTable, *, mmap: bool = True) -> Checkpoint:
    """Opens a folder of config.json and safetensors files through its family's table. It has no tokenizer keys."""
    folder = Path(folder)
    config = checked_config(folder, table)
    settings = table.settings(config)
    derived = {name: settings.pop(name) for name in list(settings) if isinstance(settings[name], StoredTensor)}

    values = {"general.architecture": table.architecture, "general.name": _model_name(folder)}
    if (generation := folder / "generation_config.json").exists():
        values |= sampling_keys(typed(read_json(generation), generation))
    values |= {f"{table.architecture}.{key}": value for key, value in settings.items()}
    stored = {key: _as_stored(value) for key, value in values.items() if value is not None}
    origin = f"the metadata made from {quoted(folder / 'config.json')}"

    paths = weight_paths(folder)
    sources = read_safetensors(
        paths, mmap=mmap, skip=lambda name: table.drops(name, config), split_axis=table.split_axis
    )
    sources = joined(sources, config.scoped("quantization_config."))
    if packed := [name for name, tensor in sources.items() if tensor.type.name in ("U8", "F8_E4M3")]:
        raise UnsupportedError(
            f"tensor {packed[0]!r} has the type {sources[packed[0]].type.name!r}, "
            f"which no 'quantization_config' of {quoted(folder)} explains"
        )
    tensors = table.convert(sources, Metadata(stored, origin).scoped(f"{table.architecture}.")) | derived
    if "output" in table.tensors.values() and not _settle_output(tensors, config, folder, table.is_bare(sources)):
        stored[f"{table.architecture}.has_output"] = False
    # Unlike a GGUF file, a folder says whether its output is tied, and that has just been checked.
    required = {"output.weight": False} | {pattern: setting(config) for pattern, setting in table.required.items()}
    required = {pattern: bool(answer) for pattern, answer in required.items() if answer is not None}
    size = sum(path.stat().st_size for path in paths)
    return Checkpoint(folder, "safetensors", Metadata(stored, origin), tensors, size, required)


def checked_config(folder: Path, table: HuggingFaceTable) -> Metadata:
    """A folder's config.json with its defaults, unless it asks for something that the family cannot do."""
    path, given = folder / "config.json", read_config(folder)
    if not (model_type := table.model_type(given["model_type"])):
        raise UnsupportedError(
            f"{quoted(path)} has the model type {given['model_type']!r}, which is not {table.architecture}"
        )
    config = typed(_with_defaults(given | {"model_type": model_type}, table), path)
    if quantization := config.scoped("quantization_config."):
        # MLX, and early bitsandbytes, name no method.
        method = quantization.get("quant_method", "bitsandbytes" if "load_in_8bit" in quantization else "unnamed")
        if method not in table.quantizations:
            raise UnsupportedError(
                f"{quoted(folder)} is quantized by the method {method!r} (its 'quantization_config'), "
                "which is not supported; use the unquantized model or a GGUF file"
            )
    for key, allowed in table.requires.items():
        if key in config and config[key] not in allowed:
            raise UnsupportedError(
                f"{quoted(path)} sets {key!r} to {config[key]!r}, but {table.architecture} needs {allowed[0]!r}"
            )
    return config


def _with_defaults(given: dict[str, Any], table: HuggingFaceTable) -> dict[str, Any]:
    """The settings of the model, or of a multimodal one's text model."""
    defaults = table.model_types[given["model_type"]]
    if not isinstance(text := given.get("text_config"), dict):
        return {**table.defaults, **defaults, **given}

    def outer(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: settings[key] for key in _OUTER_SETTINGS if settings.get(key) is not None}

    text_defaults = table.model_types.get(str(text.get("model_type")), defaults)
    return {**table.defaults, **text_defaults, **outer(defaults), **text, **outer(given)}


def _settle_output(tensors: dict[str, StoredTensor], config: Metadata, folder: Path, is_bare: bool) -> bool:
    """Whether the model can give logits. In GGUF, having no output matrix is what ties the embeddings."""
    tied = config.flag("tie_word_embeddings", False)
    if not tied and "output.weight" not in tensors:
        # An embedding model's config.json may still name the language model that it was made from.
        is_embedder = is_bare or (folder / "modules.json").exists()
        if is_embedder or any(map(_HEADLESS_CLASS.fullmatch, config.strings("architectures", []))):
            return False
        raise ModelFileError(f"{quoted(folder)} has no 'lm_head.weight', though 'tie_word_embeddings' is not set")
    if tied and "token_embd.weight" not in tensors and "output.weight" in tensors:
        # Of two names for one tensor, safetensors may have kept either.
        tensors["token_embd.weight"] = replace(tensors.pop("output.weight"), name="token_embd.weight")
    return True


def _as_stored(value: Any) -> Any:
    """Rounds as GGUF does, so that a folder and its converted file give the same bits."""
    with np.errstate(over="ignore"):
        return float(np.float32(value)) if isinstance(value, float) else value


def _model_name(folder: Path) -> str:
    folder = folder.resolve()
    # The hub's cache is laid out as models--org--repo/snapshots/commit.
    return folder.parents[1].name.split("--")[-1] if folder.parent.name == "snapshots" else folder.name
