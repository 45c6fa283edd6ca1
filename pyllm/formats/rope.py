"""Groups that turn config.json's settings for RoPE, in the old spelling or the new, into GGUF's keys and tensors."""

import math
from typing import Any

import numpy as np

from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.config import head_size, of_full_layers, positive
from pyllm.formats.metadata import Metadata

_STILL = 1e30  # The divisor by which GGUF stops a pair from turning.


def rope_settings(config: Metadata) -> dict[str, Any]:
    """The `rope` keys of a model whose layers all turn alike. Scalings that have no keys become tensors.

    Llama 3's and the proportional kind give "rope_freqs", and LongRoPE "rope_factors_long" and "rope_factors_short".
    Multimodal sections are passed over, since all of them count the same positions in text.
    """
    return _settings(config, "rope_parameters", head_size(config))


def layered_rope_settings(config: Metadata) -> dict[str, Any]:
    """As `rope_settings` for the layers without a window, and "rope.freq_base_swa" for the others, which never scale.

    The older spellings, and so the names for a table's defaults, are "rope_theta" and "rope_local_base_freq".
    If the two kinds of layer rotate different sizes, there is also "rope.dimension_count_swa".
    """
    sliding = _section(config, "rope_parameters.sliding_attention")
    if (kind := _kind(sliding)) != "default":
        raise UnsupportedError(f"the RoPE type {kind!r} is not supported in sliding layers")
    if flat := [key for key in config.scoped("rope_parameters.") if "." not in key and not key.endswith("_attention")]:
        raise config.invalid(f"rope_parameters.{flat[0]}", "given for each kind of layer")
    size = of_full_layers("head_dim", "global_head_dim")(config) if "head_dim" in config else head_size(config)
    settings = _settings(config, "rope_parameters.full_attention", size)
    base = positive(sliding, "rope_theta") if "rope_theta" in sliding else positive(config, "rope_local_base_freq")
    rotated = _pairable(int(head_size(config) * _fraction(sliding)))
    differs = rotated != settings["rope.dimension_count"]
    return settings | {"rope.freq_base_swa": base, "rope.dimension_count_swa": rotated if differs else None}


def latent_rope_settings(config: Metadata) -> dict[str, Any]:
    """As `rope_settings` for latent attention, which rotates "qk_rope_head_dim" elements.

    Under YaRN there is always a "rope.scaling.yarn_log_multiplier" above zero. So the scores are scaled by it, and the
    sines and cosines by "rope.scaling.attn_factor" alone.
    """
    settings = _settings(config, "rope_parameters", config.integer("qk_rope_head_dim"))
    if settings.get("rope.scaling.type") != "yarn":
        return settings
    usual = _magnitude(settings["rope.scaling.factor"], 1)
    magnitude = (settings["rope.scaling.attn_factor"] or 1) * usual
    weight = _scaling(config, "rope_parameters").number("mscale_all_dim", 0)
    return settings | {
        "rope.scaling.attn_factor": None if math.isclose(magnitude, 1) else magnitude,
        # To GGUF a zero means "not set", under which the scores would be scaled after all.
        "rope.scaling.yarn_log_multiplier": 0.1 * weight or 1e-30,
    }


def _settings(config: Metadata, section: str, size: int) -> dict[str, Any]:
    rope = _scaling(config, section)
    if nested := [key for key in rope if "." in key]:
        raise UnsupportedError(f"RoPE settings for each kind of layer, such as {nested[0]!r}, are not supported")

    def holder(key: str) -> Metadata:
        return next((scope for scope in (rope, config.scoped(section + ".")) if key in scope), config)

    kind, base = _kind(rope), positive(holder("rope_theta"), "rope_theta")
    share = int(size * _fraction(holder("partial_rotary_factor")))
    rotated = _pairable(size if kind == "proportional" else share)
    settings = {"rope.freq_base": base, "rope.dimension_count": rotated}
    match kind:
        case "default":
            return settings
        case "linear":
            return settings | {"rope.scaling.type": "linear", "rope.scaling.factor": positive(rope, "factor")}
        case "yarn":
            return settings | _yarn_keys(config, rope)
        case "llama3":
            return settings | {"rope_freqs.weight": _llama3_divisors(config, rope, base, rotated)}
        case "longrope":
            return settings | _longrope_settings(config, rope, rotated)
        case "proportional":
            divisors = np.where(np.arange(size // 2) < share // 2, positive(rope, "factor", 1), _STILL)
            return settings | {"rope_freqs.weight": StoredTensor.from_floats("rope_freqs.weight", divisors)}
    raise UnsupportedError(
        f"the RoPE type {kind!r} is not supported; default, linear, yarn, llama3, longrope and proportional are"
    )


def _scaling(config: Metadata, section: str) -> Metadata:
    # Where both are present the old one wins, as in transformers: it is what people add by hand to extend a context.
    return _section(config, "rope_scaling") or _section(config, section)


def _section(config: Metadata, name: str) -> Metadata:
    for key in (name.partition(".")[0], name):
        if config.get(key, {}) != {}:
            raise config.invalid(key, "an object")
    return config.scoped(name + ".")


def _kind(rope: Metadata) -> str:
    kind = rope.string("rope_type", rope.string("type", None))
    if kind is None and "factor" in rope:
        raise rope.invalid("rope_type", "a string")
    # Early Phi-3 files have other names for LongRoPE.
    if kind == "su" or (kind == "yarn" and "long_factor" in rope):
        return "longrope"
    return "default" if kind is None or kind == "mrope" else kind


def _fraction(scope: Metadata) -> float:
    if not 0 < (fraction := scope.number("partial_rotary_factor", 1.0)) <= 1:
        raise scope.invalid("partial_rotary_factor", "above 0 and at most 1")
    return fraction


def _pairable(rotated: int) -> int:
    if rotated % 2 or not 0 < rotated <= 1 << 16:
        raise ModelFileError(f"RoPE cannot pair the {rotated} elements of a head that config.json asks it to rotate")
    return rotated


def _magnitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(factor)


def _longrope_settings(config: Metadata, rope: Metadata, rotated: int) -> dict[str, Any]:
    original = _original_length(config, rope)
    stretch = math.log(max(_factor(config, rope), 1)) / math.log(max(original, 2))
    settings: dict[str, Any] = {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": positive(rope, "attention_factor", math.sqrt(1 + stretch)),
    }
    for length in ("long", "short"):
        name, divisors = f"rope_factors_{length}.weight", rope.array(f"{length}_factor")
        if len(divisors) != rotated // 2 or not (divisors > 0).all():
            raise rope.invalid(f"{length}_factor", f"{rotated // 2} positive numbers")
        settings[name] = StoredTensor.from_floats(name, divisors)
    return settings


def _yarn_keys(config: Metadata, rope: Metadata) -> dict[str, Any]:
    original, factor = _original_length(config, rope), _factor(config, rope)
    if factor < 1:
        raise rope.invalid("factor", "at least 1")
    wanted = rope.number("attention_factor", None)
    if wanted is None and rope.number("mscale", 0) and rope.number("mscale_all_dim", 0):
        wanted = _magnitude(factor, positive(rope, "mscale")) / _magnitude(factor, positive(rope, "mscale_all_dim"))
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
        # Hugging Face's factor replaces YaRN's usual magnitude, and GGUF's multiplies it.
        "rope.scaling.attn_factor": None if wanted is None else wanted / _magnitude(factor, 1),
        "rope.scaling.yarn_beta_fast": rope.number("beta_fast", None) or None,
        "rope.scaling.yarn_beta_slow": rope.number("beta_slow", None) or None,
        "rope.scaling.yarn_truncate": rope.flag("truncate", None),
    }


def _llama3_divisors(config: Metadata, rope: Metadata, base: float, rotated: int) -> StoredTensor:
    """What each frequency is divided by: `factor` for slow pairs, 1 for fast ones, and a blend between."""
    factor = positive(rope, "factor", 8.0)
    low, high = rope.number("low_freq_factor", 1.0), rope.number("high_freq_factor", 4.0)
    if high < low:
        raise rope.invalid("high_freq_factor", f"at least the 'low_freq_factor' of {low}")
    turns = _original_length(config, rope) * base ** -(np.arange(0, rotated, 2) / rotated) / (2 * math.pi)
    kept = np.interp(turns, [low, high], [0.0, 1.0])
    return StoredTensor.from_floats("rope_freqs.weight", 1 / (kept + (1 - kept) / factor))


def _original_length(config: Metadata, rope: Metadata) -> int:
    key = "original_max_position_embeddings"
    scope, key = (config, key) if key in config else (rope, key) if key in rope else (config, "max_position_embeddings")
    return math.ceil(positive(scope, key))


def _factor(config: Metadata, rope: Metadata) -> float:
    if "factor" in rope:
        return positive(rope, "factor")
    return positive(config, "max_position_embeddings") / _original_length(config, rope)
