"""From keyword options and a model's recommendations to a list of samplers, in llama.cpp's order."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from pyllm import arguments
from pyllm.errors import ArgumentError
from pyllm.formats import Metadata
from pyllm.samplers.choosers import AdaptiveP, Dist, Greedy, Mirostat, MirostatV2
from pyllm.samplers.filters import XTC, DynamicTemperature, MinP, Temperature, TopK, TopNSigma, TopP, Typical
from pyllm.samplers.penalties import DRY, LogitBias, Penalties
from pyllm.samplers.sampler import Sampler


class SamplingOptions(TypedDict, total=False):
    """The keyword options that build a chain. None means the default. docs/sampling.md describes each."""

    logit_bias: Mapping[int, float] | None
    repeat_penalty: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repeat_last_n: int | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str | Sequence[int]] | None
    top_n_sigma: float | None
    top_k: int | None
    typical_p: float | None
    top_p: float | None
    min_p: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    min_keep: int | None
    temperature: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    mirostat: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    adaptive_target: float | None
    adaptive_decay: float | None


# The options that switch a sampler on: the sampler, its parameter, and the value that means "off".
_SWITCHES: dict[str, tuple[type[Sampler], str, Any]] = {
    "logit_bias": (LogitBias, "biases", {}),
    "repeat_penalty": (Penalties, "repeat", 1),
    "frequency_penalty": (Penalties, "frequency", 0),
    "presence_penalty": (Penalties, "presence", 0),
    "dry_multiplier": (DRY, "multiplier", 0),
    "top_n_sigma": (TopNSigma, "n", 0),
    "top_k": (TopK, "k", 0),
    "typical_p": (Typical, "p", 1),
    "top_p": (TopP, "p", 1),
    "min_p": (MinP, "p", 0),
    "xtc_probability": (XTC, "probability", 0),
    "dynatemp_range": (DynamicTemperature, "range", 0),
    "adaptive_target": (AdaptiveP, "target", -1),
}
# The options that tune the samplers that are on.
_DETAILS: dict[str, tuple[tuple[type[Sampler], ...], str]] = {
    "repeat_last_n": ((Penalties,), "last_n"),
    "dry_base": ((DRY,), "base"),
    "dry_allowed_length": ((DRY,), "allowed_length"),
    "dry_penalty_last_n": ((DRY,), "last_n"),
    "dry_sequence_breakers": ((DRY,), "sequence_breakers"),
    "xtc_threshold": ((XTC,), "threshold"),
    "min_keep": ((Typical, TopP, MinP, XTC), "min_keep"),
    "temperature": ((Temperature, DynamicTemperature), "temperature"),
    "dynatemp_exponent": ((DynamicTemperature,), "exponent"),
    "mirostat_tau": ((Mirostat, MirostatV2), "tau"),
    "mirostat_eta": ((Mirostat, MirostatV2), "eta"),
    "adaptive_decay": ((AdaptiveP,), "decay"),
}
_ADJUSTERS = (LogitBias, Penalties, DRY)
_ORDER = (*_ADJUSTERS, TopNSigma, TopK, Typical, TopP, MinP, XTC, Temperature, DynamicTemperature)
_CHOOSERS = (Mirostat, MirostatV2, AdaptiveP)

# For models that recommend nothing, the settings that llama.cpp's users are used to.
_FALLBACK = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_KEYS = {
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
}


def recommended_sampling(metadata: Metadata, *, greedy: bool) -> dict[str, Any]:
    """The model's own settings. If it gives a temperature or a filter, the filters that it leaves out are off.

    If it gives none, `greedy` is for models that translate or summarize, where sampling only adds mistakes.
    """
    keys, found = metadata.scoped("general.sampling."), {}
    for name, key in _KEYS.items():
        if key in keys:
            value = keys.integer(key) if name in ("top_k", "repeat_last_n", "mirostat") else keys.number(key)
            try:
                # Below zero, these two mean what zero does.
                found[name] = _checked(name, max(value, 0) if name in ("temperature", "top_k") else value)
            except ArgumentError as error:
                raise keys.invalid(key, str(error).partition(" must be ")[2].rpartition(", not ")[0]) from None
    if found.keys() & _FALLBACK.keys():
        return {"temperature": 1.0} | found
    return _FALLBACK | ({"temperature": 0} if greedy else {}) | found


def samplers_from(options: Mapping[str, Any], recommended: Mapping[str, Any]) -> list[Sampler]:
    """`options` holds no None. One that could have no effect is refused."""
    given = {name: _checked(name, value) for name, value in options.items()}
    if "repetition_penalty" in given:
        if "repeat_penalty" in given:
            raise ArgumentError("repetition_penalty is another name for repeat_penalty, so give only one of them")
        given["repeat_penalty"] = given.pop("repetition_penalty")
    values = _with_defaults(given, recommended)

    chosen: dict[type[Sampler], dict[str, Any]] = {}
    for name, (kind, parameter, off) in _SWITCHES.items():
        if values.get(name, off) != off:
            chosen.setdefault(kind, {})[parameter] = values[name]
    if DynamicTemperature not in chosen:
        chosen[Temperature] = {}
    if values.get("mirostat"):
        if AdaptiveP in chosen:
            raise ArgumentError("mirostat and adaptive_target each choose the token, so give only one of them")
        chosen[Mirostat if values["mirostat"] == 1 else MirostatV2] = {}
    for name in _DETAILS.keys() & values.keys():
        kinds, parameter = _DETAILS[name]
        for kind in chosen.keys() & kinds:
            chosen[kind][parameter] = values[name]
        # Programs often pass a whole set of options, with the samplers that they do not want switched off.
        if name in given and not chosen.keys() & kinds and not given.keys() & (switches := _switches_of(kinds)):
            raise ArgumentError(f"{name} would have no effect without {' or '.join(switches)}")
    return _finished([kind(**chosen[kind]) for kind in (*_ORDER, *_CHOOSERS) if kind in chosen])


def _checked(name: str, value: Any) -> Any:
    """By the sampler's own rule, with an error that names the option."""
    if name == "mirostat":
        return arguments.integer(name, value, 0, 2)
    if name in _DETAILS:
        (kind, *_), parameter = _DETAILS[name]
    else:
        kind, parameter, _ = _SWITCHES["repeat_penalty" if name == "repetition_penalty" else name]
    if name == "adaptive_target" and arguments.number(name, value, -1, 1) < 0:
        return -1
    checked = kind.__dataclass_fields__[parameter].metadata["check"](name, value)
    return max(checked, 0) if name in ("top_k", "top_n_sigma") else checked


def _with_defaults(given: Mapping[str, Any], recommended: Mapping[str, Any]) -> dict[str, Any]:
    values = {**recommended, **given}
    if given.get("adaptive_target", -1) >= 0 and "mirostat" not in given:
        values.pop("mirostat", None)
    if values.get("mirostat"):  # It takes the place of the filters, unless the call asks for them.
        values = {name: value for name, value in values.items() if name in given or not _is_filter(name)}
    # A filter asks for sampling, even of a model that recommends none.
    asks_to_sample = given.get("mirostat") or any(map(_is_filter, given))
    if values["temperature"] == 0 and "temperature" not in given and asks_to_sample:
        values["temperature"] = 1.0
    return values


def _is_filter(name: str) -> bool:
    return name in _SWITCHES and _SWITCHES[name][0] not in _ADJUSTERS


def _switches_of(kinds: Sequence[type[Sampler]]) -> list[str]:
    return [name for name, (kind, *_) in _SWITCHES.items() if kind in kinds] or ["mirostat"]


def _finished(samplers: list[Sampler]) -> list[Sampler]:
    if Temperature(0) not in samplers:
        return samplers if isinstance(samplers[-1], _CHOOSERS) else [*samplers, Dist()]
    # The other filters always keep the best token, so they matter only to these two.
    matters = _ORDER[:-2] if any(isinstance(sampler, Typical | XTC) for sampler in samplers) else _ADJUSTERS
    return [*(sampler for sampler in samplers if isinstance(sampler, matters)), Greedy()]
