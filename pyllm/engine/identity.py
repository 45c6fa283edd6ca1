"""What a sequence's keys and values depend on besides its tokens. A saved state has this as its header."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from pyllm import nn
from pyllm.engine.adapter import AdapterMix
from pyllm.engine.network import Network
from pyllm.engine.options import ROPE_KEYS, ContextSettings

Identity: TypeAlias = Mapping[str, Any]

# These only matter through the rotations that they lead to, which are compared instead.
_INDIRECT_KEYS = {"context_length", *ROPE_KEYS.values()}
# GGUF holds its numbers in 32 bits, and config.json in 64.
_TOLERANCE = 1e-6


def identify(network: Network, settings: ContextSettings, adapters: AdapterMix, *, exact: bool) -> Identity:
    keys = network.config.keys
    values = {key: _plain(value) for key, value in keys.items()}
    claims = network.weights.claims.values()
    return {
        "model": {
            "name": network.checkpoint.path.name,
            "architecture": network.checkpoint.architecture,
            "hyperparameters": values,
            "overridden": [key for key in values if keys.is_overridden(key)],
            "tensors": {claim.stored.name: f"{claim.type.name} {claim.fingerprint}" for claim in claims},
        },
        "adapters": [
            {"name": factors.name, "fingerprint": factors.fingerprint, "scale": scale} for factors, scale in adapters
        ],
        "rope": {
            "options": {name: value for name, (_, value) in settings.rope.items()},
            "rotations": [_rotation(rope, network) for rope in network.ropes(settings)],
        },
        "kv_type": [kind.name for kind in settings.kv_type],
        "exact": exact,
    }


def differences(saved: Identity, own: Identity) -> Iterator[str]:
    """Each reason why a saved state does not fit. `saved` is not trusted, so this may raise as on any bad value."""
    for difference in _model_differences(saved["model"], own["model"]):
        yield f"belongs to another model, {saved['model']['name']!r}: {difference}"
    if _mix(saved) != _mix(own):
        yield f"was computed with {_describe_mix(saved)}, and this context has {_describe_mix(own)}"
    theirs, ours = saved["rope"], own["rope"]
    if [each["divisors"] for each in theirs["rotations"]] != [each["divisors"] for each in ours["rotations"]]:
        yield "has the other set of LongRoPE's factors, which n_ctx chooses"
    if not _is_close(theirs["rotations"], ours["rotations"]):
        yield f"has other RoPE settings: {_describe_rope(saved)}, where this context has {_describe_rope(own)}"
    if saved["kv_type"] != own["kv_type"]:
        yield f"has keys and values of {saved['kv_type']!r}, and this context's kv_type is {own['kv_type']!r}"
    if own["exact"] and not saved["exact"]:
        yield "was computed with exact=False, so it needs a model that was loaded with that"


def _plain(value: Any) -> Any:
    """As JSON can hold it. NumPy would refuse nested arrays of unequal lengths, and pad strings to the longest."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _rotation(rope: nn.Rope, network: Network) -> dict[str, Any]:
    names = (name for name, claim in network.weights.claims.items() if claim.weight is rope.divisors)
    return {
        "frequencies": rope.frequencies.astype(np.float32).tolist(),
        "divisors": next(names, None),
        "magnitude": rope.magnitude,
        "yarn_factor": rope.yarn_factor,
    }


def _model_differences(saved: Identity, own: Identity) -> Iterator[str]:
    """What only one side names is passed over, because a later release may read more of the same model."""
    if saved["architecture"] != own["architecture"]:
        yield f"its architecture is {saved['architecture']!r}"
    theirs, ours = saved["hyperparameters"], own["hyperparameters"]
    # One file may give a list for each layer where another gives a rule.
    alike = {key for key in theirs.keys() & ours.keys() if isinstance(theirs[key], list) == isinstance(ours[key], list)}
    for key in sorted({*alike, *saved["overridden"], *own["overridden"]} - _INDIRECT_KEYS):
        if not _is_close(theirs.get(key), ours.get(key)):
            yield f"its {key!r} is {theirs.get(key)!r}, and not {ours.get(key)!r}"
    for name, tensor in own["tensors"].items():
        if saved["tensors"].get(name, tensor) != tensor:
            yield f"its tensor {name!r} has other values or another type"


def _is_close(saved: Any, own: Any) -> bool:
    if isinstance(own, list):
        return isinstance(saved, list) and len(saved) == len(own) and all(map(_is_close, saved, own))
    if isinstance(own, dict):
        return all(_is_close(saved[key], value) for key, value in own.items())
    if isinstance(own, float) and isinstance(saved, int | float):
        return math.isclose(saved, own, rel_tol=_TOLERANCE) or (math.isnan(saved) and math.isnan(own))
    return bool(saved == own)


def _mix(identity: Identity) -> list[tuple[str, float]]:
    return sorted((adapter["fingerprint"], adapter["scale"]) for adapter in identity["adapters"])


def _describe_mix(identity: Identity) -> str:
    described = (f"the adapter {each['name']!r} at scale {each['scale']:g}" for each in identity["adapters"])
    return " and ".join(described) or "no adapter"


def _describe_rope(identity: Identity) -> str:
    return repr(identity["rope"]["options"]) if identity["rope"]["options"] else "those of its model's metadata"
