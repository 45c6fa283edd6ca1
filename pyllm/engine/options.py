"""The options of a context."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from pyllm import arguments
from pyllm._graph import Backend, default_threads, instruction_sets, memory_bytes
from pyllm.errors import ArgumentError, ModelWarning
from pyllm.formats import TensorType


class DetailedOptions(TypedDict, total=False):
    """The options of a context that `load` takes only by keyword."""

    batch_size: int | None
    kv_type: str | tuple[str, str] | None
    cache_bytes: int | None
    snapshots: int | None
    rope_freq_base: float | None
    rope_scaling: str | None
    rope_scale: float | None
    yarn_orig_ctx: int | None
    yarn_ext_factor: float | None
    yarn_attn_factor: float | None
    yarn_beta_fast: float | None
    yarn_beta_slow: float | None


class ContextOptions(DetailedOptions, total=False):
    """The keyword options of `Model.context`. Given to `load`, they are the defaults, and `generate` uses them too.

    None leaves an option as it was. docs/sequences.md describes each.
    """

    n_ctx: int | None
    threads: int | None


ROPE_KEYS = {
    "rope_freq_base": "rope.freq_base",
    "rope_scaling": "rope.scaling.type",
    "rope_scale": "rope.scaling.factor",
    "yarn_orig_ctx": "rope.scaling.original_context_length",
    "yarn_ext_factor": "rope.scaling.yarn_ext_factor",
    "yarn_attn_factor": "rope.scaling.attn_factor",
    "yarn_beta_fast": "rope.scaling.yarn_beta_fast",
    "yarn_beta_slow": "rope.scaling.yarn_beta_slow",
}

_CACHE_TYPES = ["f16", "f32", "q8_0", "q4_0"]
_MOST_THREADS = 1024
_LARGEST_BATCH = 1 << 16


class CacheType(NamedTuple):
    keys: TensorType
    values: TensorType

    @staticmethod
    def parse(value: object) -> "CacheType":
        names = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
        return CacheType(*(TensorType.named(arguments.choice("kv_type", name, _CACHE_TYPES)) for name in names))

    @property
    def codes(self) -> tuple[int, int]:
        return self.keys.code, self.values.code

    @property
    def name(self) -> str:
        return self.keys.name if self.keys == self.values else f"{self.keys.name}/{self.values.name}"


@dataclass(frozen=True)
class ContextSettings:
    """Options, checked and with their defaults."""

    n_ctx: int
    threads: int
    batch_size: int
    kv_type: CacheType
    cache_bytes: int
    snapshots: int | None
    """The default depends on the kind of memory."""
    rope: Mapping[str, tuple[str, Any]]
    """For each option that was given, the key that it replaces and its value."""

    @staticmethod
    def parse(options: Mapping[str, Any], trained_length: int) -> "ContextSettings":
        threads = options["threads"] if "threads" in options else default_threads()
        # By default the cache may grow, but not until the system kills the process.
        cache_bytes = options["cache_bytes"] if "cache_bytes" in options else memory_bytes() * 3 // 4
        return ContextSettings(
            n_ctx=arguments.integer("n_ctx", options.get("n_ctx", trained_length), 1),
            threads=arguments.integer("threads", threads, 1, _MOST_THREADS),
            batch_size=arguments.integer("batch_size", options.get("batch_size", 512), 1, _LARGEST_BATCH),
            kv_type=CacheType.parse(options.get("kv_type", "f16")),
            cache_bytes=arguments.integer("cache_bytes", cache_bytes, 1, 2**63),
            snapshots=arguments.integer("snapshots", options["snapshots"]) if "snapshots" in options else None,
            rope={name: (key, _rope_value(name, options[name])) for name, key in ROPE_KEYS.items() if name in options},
        )

    def warn_beyond(self, trained_length: int) -> None:
        """Warns the caller's caller if `n_ctx` is more than the model knows, even with the `rope_scale` option."""
        _, scale = self.rope.get("rope_scale", ("", 1))
        if self.n_ctx > trained_length * max(scale, 1):
            message = f"n_ctx={self.n_ctx} is more than the {trained_length} tokens that the model was trained on"
            warnings.warn(message, ModelWarning, stacklevel=3)


class Batching(NamedTuple):
    """The options of `load` for the requests of `generate` and `chat`."""

    parallel: int
    prefix_bytes: int | None
    """None for the default, which depends on the cache."""

    @staticmethod
    def parse(parallel: object, prefix_bytes: object) -> "Batching":
        return Batching(
            32 if parallel is None else arguments.integer("parallel", parallel, 1, _LARGEST_BATCH),
            None if prefix_bytes is None else arguments.integer("prefix_cache_bytes", prefix_bytes, 0, 2**63),
        )


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not None. An unknown one is an error."""
    for name in options.keys() - ContextOptions.__annotations__.keys():
        raise ArgumentError(f"there is no option named {name!r}")
    return {name: value for name, value in options.items() if value is not None}


def _rope_value(name: str, value: object) -> str | float:
    if name == "rope_scaling":
        return arguments.choice(name, value, ["none", "linear", "yarn"])
    if name == "yarn_orig_ctx":
        return arguments.integer(name, value, 1)
    return arguments.number(name, value, 0, 1) if name == "yarn_ext_factor" else arguments.number(name, value, 1e-6)


def default_backend(threads: int, name: object = None) -> Backend:
    """The best instruction set, unless `name` or else the variable PYLLM_ISA gives another, or "reference"."""
    if name is None:
        return Backend(os.environ.get("PYLLM_ISA", "").lower() or None, threads)
    return Backend(arguments.choice("instruction_set", name, [*instruction_sets(), "reference"]), threads)
