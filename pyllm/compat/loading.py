"""From the arguments of `Llama` to those of `pyllm.load`."""

import os
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

import pyllm
from pyllm import arguments, formats
from pyllm.compat import constants
from pyllm.compat.errors import BadModelError
from pyllm.engine.devices import DeviceRequest
from pyllm.engine.gpus import find_gpus
from pyllm.errors import ArgumentError, DeviceError, ModelFileError, ModelWarning, UnsupportedError

# Earlier releases took these, and wrappers still pass them. llama-cpp-python ignores them too.
_RETIRED = {"f16_kv", "low_vram", "mul_mat_q", "n_gqa", "n_parts", "rms_norm_eps"}
# With these values, the model's own hold.
_YARN_DEFAULTS = {
    "yarn_ext_factor": -1,
    "yarn_attn_factor": 1,
    "yarn_beta_fast": 32,
    "yarn_beta_slow": 1,
    "yarn_orig_ctx": 0,
}
_USUAL_ROPE_BASE = 10000


def open_model(
    path: str | os.PathLike[str], given: Mapping[str, Any]
) -> tuple[pyllm.Model | None, pyllm.Tokenizer, formats.Metadata]:
    """The model, unless only its vocabulary is wanted. `given` has all the arguments of `Llama`."""
    if given["tokenizer"] is not None:
        raise UnsupportedError("tokenizer= cannot replace the model's own, which gives Hugging Face's ids already")
    file, overrides = arguments.file_path("model_path", path), given["kv_overrides"]
    if not os.path.isfile(file):  # noqa: PTH113  # Path's own raises for a name that is too long.
        problem = "is a folder, which only pyllm.load reads" if os.path.isdir(file) else "does not exist"  # noqa: PTH112
        raise BadModelError(f"Model path {problem}: {os.fspath(path)!r}")
    try:
        metadata = formats.open_gguf(file, tensors=False).metadata.overridden(overrides or {})
        if given["vocab_only"]:
            return None, pyllm.Tokenizer.load(file, overrides=overrides), metadata
        keys = metadata.scoped(metadata.string("general.architecture") + ".")
        _check_attention(given["attention_type"], keys)
        options = {"overrides": overrides, **_context_options(given), **_rope_options(given, keys)}
        model = _load(file, _placement(given), options)
    except ModelFileError as error:
        raise BadModelError(str(error)) from None
    return model, model.tokenizer, metadata


def llama_supports_gpu_offload() -> bool:
    """Whether `n_gpu_layers` would find a GPU that works."""
    try:
        return bool(find_gpus(DeviceRequest.parse("auto", -1, None, None)).devices)
    except DeviceError:
        return False


def warn_about_unknown(extras: Mapping[str, Any]) -> None:
    """llama-cpp-python swallows any keyword, so programs that work there pass ones that mean nothing."""
    if unknown := sorted(name for name, value in extras.items() if name not in _RETIRED and value is not None):
        _warn(f"Llama() has no use for {', '.join(unknown)}, here as in llama-cpp-python", depth=3)


def setting(name: str, value: object, names: Mapping[int, str]) -> str:
    """The name of one of llama.cpp's numbers."""
    if not isinstance(value, int) or value not in names:
        known = ", ".join(f"{number} ({word})" for number, word in names.items())
        raise ArgumentError(f"{name} must be one of {known}, not {reprlib.repr(value)}")
    return names[value]


def _load(path: os.PathLike[str], placement: Mapping[str, Any], options: Mapping[str, Any]) -> pyllm.Model:
    """Programs ask for GPU layers whatever the machine, because llama.cpp runs without."""
    if placement:
        try:
            return pyllm.load(path, **placement, **options)
        except DeviceError as error:
            _warn(f"the model runs on the CPU, in spite of n_gpu_layers: {error}", depth=4)
    return pyllm.load(path, device="cpu", **options)


def _placement(given: Mapping[str, Any]) -> dict[str, Any]:
    count = given["n_gpu_layers"] or 0
    if not (count := arguments.integer("n_gpu_layers", 1 if count is True else count, -(2**31))):
        return {}
    layers = {"n_gpu_layers": max(count, -1)}
    if setting("split_mode", given["split_mode"], constants.SPLIT_MODES) == "none":
        return layers | {"device": f"cuda:{arguments.integer('main_gpu', given['main_gpu'], 0, 9999)}"}
    return layers | {"tensor_split": given["tensor_split"] or None}


def _context_options(given: Mapping[str, Any]) -> dict[str, Any]:
    kinds = [
        "f16" if given[name] is None else setting(name, given[name], constants.CACHE_TYPES)
        for name in ("type_k", "type_v")
    ]
    for kind in {*kinds} - {"f32", "f16", "q8_0", "q4_0"}:
        raise UnsupportedError(f"type_k and type_v can be F32, F16, Q8_0 or Q4_0, but not {kind.upper()}")
    threads = arguments.integer("n_threads", given["n_threads"] or 0, -1)
    return {
        "n_ctx": arguments.integer("n_ctx", given["n_ctx"]) or None,
        "threads": threads if threads > 0 else None,
        "mmap": bool(given["use_mmap"]),
        "kv_type": None if kinds == ["f16", "f16"] else tuple(kinds),
    }


def _rope_options(given: Mapping[str, Any], keys: formats.Metadata) -> dict[str, Any]:
    """What only repeats the model's own values is left out, since a model without RoPE would refuse it."""
    options = {name: given[name] for name, usual in _YARN_DEFAULTS.items() if given[name] not in (usual, -1)}
    base = arguments.number("rope_freq_base", given["rope_freq_base"])
    if base not in (0, own_base := keys.number("rope.freq_base", _USUAL_ROPE_BASE)):
        options["rope_freq_base"] = base
        if base == _USUAL_ROPE_BASE:
            message = f"rope_freq_base=10000, which is LangChain's default, replaces the model's {own_base:g}"
            _warn(f"{message} and will spoil its output; pass rope_freq_base=0", depth=4)

    kind = given["rope_scaling_type"]
    kind = "unspecified" if kind is None else setting("rope_scaling_type", kind, constants.ROPE_SCALINGS)
    own_kind = keys.string("rope.scaling.type", "linear")
    own_factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1))
    if kind == "longrope":
        raise UnsupportedError("rope_scaling_type cannot ask for LongRoPE: a model that has its factors uses them")
    kind = own_kind if kind == "unspecified" else kind
    scale = arguments.number("rope_freq_scale", given["rope_freq_scale"])
    factor = 1 / scale if scale else own_factor
    if factor != own_factor and kind in ("linear", "yarn"):
        options["rope_scale"] = factor
    elif factor not in (1, own_factor):
        raise ArgumentError(f"rope_freq_scale would have no effect, because the RoPE scaling is {kind!r}")
    if kind != own_kind and factor != 1:
        options["rope_scaling"] = kind
    return options


def _check_attention(kind: object, keys: formats.Metadata) -> None:
    own = "causal" if keys.flag("attention.causal", True) else "non_causal"
    if setting("attention_type", kind, constants.ATTENTIONS) not in ("unspecified", own):
        raise UnsupportedError(f"attention_type cannot change the model's attention, which is {own}")


def _warn(message: str, depth: int) -> None:
    warnings.warn(message, ModelWarning, stacklevel=depth + 1)
