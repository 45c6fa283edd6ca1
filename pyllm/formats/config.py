"""Hugging Face's config.json, and the rules that turn its settings into GGUF's keys."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.files import StrPath, quoted, read_json
from pyllm.formats.metadata import Metadata

Setting = Callable[[Metadata], Any]
"""From the configuration to the value of one GGUF key, or to None if the key is to be left out."""


def read_config(folder: StrPath) -> dict[str, Any]:
    """The contents of a folder's config.json, whose "model_type" is known to be a string."""
    path = Path(folder, "config.json")
    config = read_json(path)
    if not isinstance(config.get("model_type"), str):
        raise ModelFileError(f"{quoted(path)} does not say which 'model_type' it describes")
    return config


def typed(config: Mapping[str, Any], path: Path) -> Metadata:
    """The settings behind typed getters. Nested ones have dotted keys, as "rope_scaling.factor"; null is absent."""

    def flattened(prefix: str, values: Mapping[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            if isinstance(value, dict) and depth:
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


def head_size(config: Metadata) -> int:
    """The size of an attention head."""
    if "head_dim" in config:
        return int(_positive(config, "head_dim", config.integer("head_dim")))
    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    if not 0 < heads <= _positive(config, "hidden_size"):
        raise config.invalid("num_attention_heads", f"between 1 and the 'hidden_size' of {width}")
    return width // heads


def sliding_layers(config: Metadata) -> Any:
    """Whether each layer has a sliding window, if the configuration lists that."""
    kinds = config.strings("layer_types", None)
    if not kinds or "sliding_window" not in config:
        return None
    if not set(kinds) <= {"sliding_attention", "full_attention"}:
        raise config.invalid("layer_types", "a list of 'sliding_attention' and 'full_attention'")
    return np.array([kind == "sliding_attention" for kind in kinds])


def sampling_keys(config: Metadata) -> dict[str, Any]:
    """The `general.sampling` keys for the settings of a generation_config.json."""
    return {
        "general.sampling.temp": config.number("temperature", None) if config.flag("do_sample", True) else 0.0,
        "general.sampling.top_k": config.integer("top_k", None),
        "general.sampling.top_p": config.number("top_p", None),
        "general.sampling.min_p": config.number("min_p", None),
        "general.sampling.penalty_repeat": config.number("repetition_penalty", None),
    }


def rope_settings(config: Metadata) -> dict[str, Any]:
    """The `rope` keys, from the old spelling or the new. Llama 3's scaling has no keys: it becomes a tensor."""
    # Where both are present the old one wins, as in transformers: it is what people add by hand to extend a context.
    section = "rope_scaling" if config.scoped("rope_scaling.") or "rope_scaling" in config else "rope_parameters"
    if section in config:
        raise config.invalid(section, "an object")
    rope = config.scoped(section + ".")
    if nested := [key for key in rope if "." in key]:
        raise UnsupportedError(f"RoPE settings for each kind of layer, such as {nested[0]!r}, are not supported")

    def holder(key: str) -> Metadata:
        return next((scope for scope in (rope, config.scoped("rope_parameters.")) if key in scope), config)

    base = _positive(holder("rope_theta"), "rope_theta")
    size = head_size(config)
    fraction = holder("partial_rotary_factor").number("partial_rotary_factor", 1.0)
    if not 0 < fraction <= 1:
        raise holder("partial_rotary_factor").invalid("partial_rotary_factor", "above 0 and at most 1")
    rotated = int(size * fraction)
    if rotated % 2 or not 0 < rotated <= 1 << 16:
        raise ModelFileError(f"RoPE cannot pair the {rotated} elements of a head that config.json asks it to rotate")
    settings = {"rope.freq_base": base, "rope.dimension_count": rotated}

    kind = rope.string("rope_type", rope.string("type", None))
    if kind is None and "factor" in rope:
        raise rope.invalid("rope_type", "a string")
    match kind:
        case None | "default":
            return settings
        case "linear":
            return settings | {"rope.scaling.type": "linear", "rope.scaling.factor": _positive(rope, "factor")}
        case "yarn":
            return settings | _yarn_keys(config, rope)
        case "llama3":
            return settings | {"rope_freqs.weight": _llama3_divisors(config, rope, base, rotated)}
    raise UnsupportedError(f"the RoPE type {kind!r} is not supported; default, linear, yarn and llama3 are")


def _yarn_keys(config: Metadata, rope: Metadata) -> dict[str, Any]:
    original = _original_length(config, rope)
    factor = _positive(rope, "factor") if "factor" in rope else _positive(config, "max_position_embeddings") / original
    if factor < 1:
        raise rope.invalid("factor", "at least 1")

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

    wanted = rope.number("attention_factor", None)
    if wanted is None and rope.number("mscale", 0) and rope.number("mscale_all_dim", 0):
        wanted = magnitude(_positive(rope, "mscale")) / magnitude(_positive(rope, "mscale_all_dim"))
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
        # Hugging Face's factor replaces YaRN's usual magnitude, and GGUF's multiplies it.
        "rope.scaling.attn_factor": None if wanted is None else wanted / magnitude(1),
        "rope.scaling.yarn_beta_fast": rope.number("beta_fast", None) or None,
        "rope.scaling.yarn_beta_slow": rope.number("beta_slow", None) or None,
        "rope.scaling.yarn_truncate": rope.flag("truncate", None),
    }


def _llama3_divisors(config: Metadata, rope: Metadata, base: float, rotated: int) -> StoredTensor:
    """What each frequency is divided by: `factor` for slow pairs, 1 for fast ones, and a blend between."""
    factor = _positive(rope, "factor", 8.0)
    low, high = rope.number("low_freq_factor", 1.0), rope.number("high_freq_factor", 4.0)
    if high < low:
        raise rope.invalid("high_freq_factor", f"at least the 'low_freq_factor' of {low}")
    turns = _original_length(config, rope) * base ** -(np.arange(0, rotated, 2) / rotated) / (2 * math.pi)
    kept = np.interp(turns, [low, high], [0.0, 1.0])
    return StoredTensor.from_floats("rope_freqs.weight", 1 / (kept + (1 - kept) / factor))


def _original_length(config: Metadata, rope: Metadata) -> int:
    key = "original_max_position_embeddings"
    scope, key = (config, key) if key in config else (rope, key) if key in rope else (config, "max_position_embeddings")
    return math.ceil(_positive(scope, key))


def _positive(config: Metadata, key: str, default: float = 0.0) -> float:
    if (value := config.number(key, default)) <= 0:
        raise config.invalid(key, "positive")
    return value
