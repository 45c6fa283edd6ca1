"""Hugging Face's config.json, and the rules that turn its settings into GGUF's keys."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats.files import StrPath, quoted, read_json
from pyllm.formats.metadata import MAX_LAYERS, Metadata

Setting = Callable[[Metadata], Any]
"""From the configuration to the value of one GGUF key, or to None if the key is to be left out."""


def read_config(folder: StrPath) -> dict[str, Any]:
    """The contents of a folder's config.json, whose "model_type" is known to be a string.

    Without one, it is taken from the class in "architectures": "Qwen2MoeForCausalLM" gives "qwen2moe".
    """
    path = Path(folder, "config.json")
    config = read_json(path)
    match config.get("model_type"), config.get("architectures"):
        case None, [str(name), *_]:
            config["model_type"] = re.sub(r"(LMHead|Encoder)?Model$|(Model)?For[A-Z].*|_", "", name).lower()
    if not isinstance(config.get("model_type"), str):
        raise ModelFileError(f"{quoted(path)} does not say which 'model_type' it describes")
    return config


def typed(config: Mapping[str, Any], path: Path) -> Metadata:
    """The settings behind typed getters. Nested ones have dotted keys, as "rope_scaling.factor"; null is absent."""

    def flattened(prefix: str, values: Mapping[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            if isinstance(value, dict) and value and depth:
                yield from flattened(f"{prefix}{key}.", value, depth - 1)
            elif value is not None:
                yield prefix + key, value

    return Metadata(dict(flattened("", config, depth=4)), quoted(path))


def integer(*keys: str) -> Setting:
    """The integer under the first of `keys` that the configuration has."""
    return lambda config: next((config.integer(key) for key in keys if key in config), None)


def number(*keys: str) -> Setting:
    """The number under the first of `keys` that the configuration has."""
    return lambda config: next((config.number(key) for key in keys if key in config), None)


def flag(*keys: str) -> Setting:
    """The boolean under the first of `keys` that the configuration has."""
    return lambda config: next((config.flag(key) for key in keys if key in config), None)


def array(*keys: str) -> Setting:
    """The list of numbers under the first of `keys` that the configuration has."""
    return lambda config: next((config.array(key) for key in keys if key in config), None)


def constant(value: Any) -> Setting:
    """The same value for every model of the family."""
    return lambda config: value


def choice(key: str, values: Mapping[str, Any]) -> Setting:
    """What a word stands for, as in `choice("scoring_func", {"softmax": 1, "sigmoid": 2})`. Others are refused."""

    def setting(config: Metadata) -> Any:
        word = config.string(key, None)
        if word is not None and word not in values:
            raise UnsupportedError(f"config.json sets {key!r} to {word!r}; supported are {', '.join(values)}")
        return None if word is None else values[word]

    return setting


def when(switch: str, setting: Setting) -> Setting:
    """A setting that counts only if the configuration's `switch` is true."""
    return lambda config: setting(config) if config.flag(switch, False) else None


def of_full_layers(key: str, older_key: str) -> Callable[[Metadata], int]:
    """An integer in which the layers without a window differ from the rest.

    It comes from "per_layer_config" or, in files that lack that, from `older_key`. Failing those it is the common one.
    """

    def setting(config: Metadata) -> int:
        layers = config.scoped("per_layer_config.")
        if not layers and "per_layer_config" not in config:
            return config.integer(older_key if older_key in config else key)
        values = {layers.integer(name) for name in layers if name.partition(".")[2] == key}
        if len(values) > 1:
            raise UnsupportedError(f"config.json's 'per_layer_config' has several values of {key!r}")
        return values.pop() if values else config.integer(key)

    return setting


def head_size(config: Metadata) -> int:
    """The size of an attention head."""
    if "head_dim" in config:
        return int(positive(config, "head_dim", config.integer("head_dim")))
    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    if not 0 < heads <= positive(config, "hidden_size"):
        raise config.invalid("num_attention_heads", f"between 1 and the 'hidden_size' of {width}")
    return width // heads


def layers_of(kind: str) -> Setting:
    """Whether each layer is of this kind and not "full_attention", if the configuration has "layer_types"."""

    def setting(config: Metadata) -> Any:
        kinds = config.strings("layer_types", None)
        if kinds and not set(kinds) <= {kind, "full_attention"}:
            raise config.invalid("layer_types", f"a list of {kind!r} and 'full_attention'")
        return np.array([entry == kind for entry in kinds]) if kinds else None

    return setting


def sliding_layers(config: Metadata) -> Any:
    """Whether each layer has a sliding window, or the period of those that have none, if the configuration says."""
    if "sliding_window" not in config:
        return None
    listed = layers_of("sliding_attention")(config)
    return config.integer("sliding_window_pattern", None) if listed is None else listed


def switched_windows(config: Metadata) -> dict[str, Any]:
    """A group for Qwen's windows: they need "use_sliding_window", and begin at the layer "max_window_layers"."""
    window = when("use_sliding_window", integer("sliding_window"))(config)
    slides = layers_of("sliding_attention")(config) if window else None
    if window and slides is None:
        slides = np.arange(min(config.integer("num_hidden_layers"), MAX_LAYERS)) >= config.integer("max_window_layers")
    return {"attention.sliding_window": window, "attention.sliding_window_pattern": slides}


def labels(config: Metadata) -> list[str] | None:
    """The names of a scoring head's outputs, if the checkpoint is one that classifies whole texts."""
    if not any(name.endswith("SequenceClassification") for name in config.strings("architectures", [])):
        return None
    names = config.scoped("id2label.")
    return [names.string(str(index)) for index in range(len(names))] or ["LABEL_0", "LABEL_1"]


def sampling_keys(config: Metadata) -> dict[str, Any]:
    """The `general.sampling` keys for the settings of a generation_config.json."""
    return {
        "general.sampling.temp": config.number("temperature", None) if config.flag("do_sample", True) else 0.0,
        "general.sampling.top_k": config.integer("top_k", None),
        "general.sampling.top_p": config.number("top_p", None),
        "general.sampling.min_p": config.number("min_p", None),
        "general.sampling.penalty_repeat": config.number("repetition_penalty", None),
        # In transformers it covers the whole sequence.
        "general.sampling.penalty_last_n": None if config.number("repetition_penalty", 1) == 1 else -1,
    }


def positive(config: Metadata, key: str, default: float = 0.0) -> float:
    """A number above zero, which is required unless it has a default."""
    if (value := config.number(key, default)) <= 0:
        raise config.invalid(key, "positive")
    return value
