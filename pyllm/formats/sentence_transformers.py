"""What a sentence-transformers folder adds to its model: pooling, dense projections, and how texts are prepared."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats.checkpoint import Checkpoint, StoredTensor
from pyllm.formats.config import typed
from pyllm.formats.files import quoted, read_json, read_json_text, wrong_content
from pyllm.formats.metadata import Metadata
from pyllm.formats.safetensors import read_safetensors, weight_paths
from pyllm.formats.transforms import misshapen, widened

_ORDER = ["Transformer", "Pooling", "Dense", "Dense", "Normalize"]
_POOLING_TYPES = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_ACTIVATIONS = ["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]

# Groups of settings that change the model or its input. With the first, every text goes through the chat template.
_CHANGES = (
    "modality_config.message.",
    *("processing_kwargs.", "processor_kwargs.", "tokenizer_args.", "config_kwargs.", "config_args."),
)


def with_modules(checkpoint: Checkpoint, *, mmap: bool = True) -> Checkpoint:
    """A folder's checkpoint, with the keys and tensors that follow from its modules.json, if it has one.

    A closing Normalize module adds nothing: as with a GGUF file, the caller says whether to normalize.
    """
    folder = checkpoint.path
    if not (folder / "modules.json").exists():
        return checkpoint
    keys, tensors, size = _text_keys(folder), dict(checkpoint.tensors), checkpoint.file_bytes
    for position, (kind, path) in enumerate(_modules(folder)):
        if kind == "Pooling":
            keys["pooling_type"] = _pooling_type(path / "config.json", has_prompt="text.prompt" in keys)
        elif kind == "Dense":
            name, (activation, parts) = f"dense_{position}", _dense(path, mmap)
            keys[f"{name}_activation"] = activation
            tensors |= {f"{name}.{part}": replace(tensor, name=f"{name}.{part}") for part, tensor in parts.items()}
            size += sum(tensor.nbytes for tensor in parts.values())
    values = dict(checkpoint.metadata.items()) | {f"{checkpoint.architecture}.{key}": keys[key] for key in keys}
    metadata = Metadata(values, f"the metadata made from {quoted(folder)}")
    return replace(checkpoint, metadata=metadata, tensors=tensors, file_bytes=size)


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """The kind and the folder of each module."""
    path = folder / "modules.json"
    text = read_json_text(path)
    try:
        entries = [(entry["type"].split("."), Path(entry["path"])) for entry in json.loads(text)]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise wrong_content(path, text[:64].encode(), "must list modules, each with a 'type' and a 'path'") from None

    modules: list[tuple[str, Path]] = []
    for parts, place in entries:
        if parts[0] != "sentence_transformers" or parts[-1] not in _ORDER:
            raise UnsupportedError(f"{quoted(path)} has the module {'.'.join(parts)!r}, which is not supported")
        if place.is_absolute() or ".." in place.parts or (parts[-1] == "Transformer") == bool(place.parts):
            raise UnsupportedError(f"{quoted(path)} cannot have its {parts[-1]} module in {quoted(place)}")
        modules.append((parts[-1], folder / place))
    kinds = [kind for kind, _ in modules]
    leading = kinds[:-1] if kinds[-1:] == ["Normalize"] else kinds
    if not leading or leading != _ORDER[: len(leading)]:
        raise UnsupportedError(
            f"{quoted(path)} has the modules {kinds}; supported are Transformer, Pooling, up to two Dense, and "
            "Normalize, in that order"
        )
    return modules


def _text_keys(folder: Path) -> dict[str, Any]:
    path = min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    transformer = _settings(path, optional=True)
    _require(transformer, path, transformer_task=["feature-extraction", "sequence-classification"])
    _require(transformer, path, **{"modality_config.text.method_output_name": ["last_hidden_state", "logits"]})
    for key in transformer:
        if key.startswith(_CHANGES) and not key.endswith(".trust_remote_code"):
            raise UnsupportedError(f"{quoted(path)} sets {key!r}, which is not supported")
    # Recent versions keep the limit with the tokenizer, where a huge number stands for none.
    limit = transformer.integer("max_seq_length", None)
    limit = limit or _settings(folder / "tokenizer_config.json", optional=True).integer("model_max_length", None)

    path = folder / "config_sentence_transformers.json"
    model = _settings(path, optional=True)
    _require(model, path, truncate_dim=[])
    prompt_name = model.string("default_prompt_name", None)
    keys = {
        "text.max_length": limit if limit and limit < 2**31 else None,
        "text.lowercase": transformer.flag("do_lower_case", None),
        "text.prompt": prompt_name and model.string(f"prompts.{prompt_name}"),
    }
    return {key: value for key, value in keys.items() if value}


def _pooling_type(path: Path, *, has_prompt: bool) -> int:
    config = _settings(path)
    if has_prompt:
        _require(config, path, include_prompt=[True])
    if "pooling_mode" in config:
        is_one = isinstance(config["pooling_mode"], str)
        modes = [config.string("pooling_mode")] if is_one else config.strings("pooling_mode")
    else:
        switches = config.scoped("pooling_mode_")
        modes = [mode for mode in switches if switches.flag(mode)] or ["mean"]
    if len(modes) != 1 or modes[0] not in _POOLING_TYPES:
        raise UnsupportedError(
            f"{quoted(path)} pools by {' and '.join(map(repr, modes))}; supported is one of mean, cls and lasttoken"
        )
    return _POOLING_TYPES[modes[0]]


def _dense(folder: Path, mmap: bool) -> tuple[str, dict[str, StoredTensor]]:
    """The activation, and the weight and any bias."""
    path = folder / "config.json"
    config, pooled = _settings(path), ["sentence_embedding"]
    _require(config, path, use_residual=[False], module_input_name=pooled, module_output_name=pooled)
    function = config.string("activation_function", "torch.nn.Tanh")
    if not function.startswith("torch.nn.") or (activation := function.rpartition(".")[2]) not in _ACTIVATIONS:
        raise UnsupportedError(f"{quoted(path)} has the activation {function!r}, which is not supported")

    stored = read_safetensors(weight_paths(folder), mmap=mmap)
    outputs, inputs = config.integer("out_features"), config.integer("in_features")
    shapes = {"weight": (outputs, inputs)} | ({"bias": (outputs,)} if config.flag("bias", True) else {})
    parts = {}
    for part, shape in shapes.items():
        if (tensor := stored.get(f"linear.{part}")) is None:
            raise ModelFileError(f"{quoted(folder)} lacks the tensor 'linear.{part}'")
        if tensor.shape != shape:
            raise misshapen(tensor, f"differs from the {shape} of {quoted(path)}")
        parts[part] = widened(tensor) if part == "bias" else tensor
    return activation.lower(), parts


def _settings(path: Path, *, optional: bool = False) -> Metadata:
    return typed({} if optional and not path.exists() else read_json(path), path)


def _require(config: Metadata, path: Path, **allowed: list[Any]) -> None:
    for key, values in allowed.items():
        if key in config and config[key] not in values:
            raise UnsupportedError(f"{quoted(path)} sets {key!r} to {config[key]!r}, which is not supported")
