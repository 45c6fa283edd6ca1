"""The options that choose and load a model, under pyllm's names and llama.cpp's."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pyllm
from pyllm.arguments import file_path
from pyllm.cli.devices import Devices
from pyllm.cli.terminal import progress_bar
from pyllm.engine.options import ContextOptions
from pyllm.errors import ArgumentError, UnsupportedError

AsJson = Annotated[bool, Option("--json", help="Write JSON.")]
OverrideKv = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Replace a metadata value. Also KEY=TYPE:VALUE. Repeatable.")
]
Plugins = Annotated[
    list[Path] | None, Option(metavar="FILE", help="A Python file of yours that registers an architecture.")
]

_OVERRIDE_TYPES: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": lambda text: {"true": True, "false": False}[text.lower()],
    "str": str,
}


@dataclass(frozen=True)
class Source:
    """Which model."""

    positional: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A GGUF file, a Hugging Face folder, org/repo or org/repo:Q4_K_M."),
    ] = None
    flagged: Annotated[
        list[str] | None, Option("--model", "-m", "--hf-repo", "-hf", metavar="MODEL", help="The model, as an option.")
    ] = None
    override_kv: OverrideKv = None
    plugin: Plugins = None

    def import_plugins(self) -> None:
        for path in self.plugin or []:
            _import_file(file_path("--plugin", path).resolve())

    @property
    def name(self) -> str:
        names = [*(self.flagged or []), *([] if self.positional is None else [self.positional])]
        if len(names) != 1:
            found = f"not {' and '.join(map(repr, names))}" if names else "such as a .gguf file or org/repo"
            raise ArgumentError(f"name one model, {found}")
        return names[0]

    @property
    def overrides(self) -> dict[str, Any]:
        return {key: _override(key, text) for key, text in pairs("--override-kv", self.override_kv).items()}


@dataclass(frozen=True)
class Memory:
    """How much a context holds, and in what type."""

    context_size: Annotated[
        int | None, Option("--ctx-size", "--n-ctx", "-c", min=0, help="Tokens in a context. 0: the trained length.")
    ] = None
    cache_type: Annotated[
        str | None, Option("--kv-type", help="The cache's type: f16 (default), f32, q8_0 or q4_0.")
    ] = None
    key_type: Annotated[str | None, Option("--cache-type-k", "-ctk", help="The same, for keys alone.")] = None
    value_type: Annotated[str | None, Option("--cache-type-v", "-ctv", help="The same, for values alone.")] = None

    @property
    def options(self) -> ContextOptions:
        keys, values = ((given or self.cache_type or "f16").lower() for given in (self.key_type, self.value_type))
        if self.cache_type and self.cache_type.lower() not in (keys, values):
            raise ArgumentError(f"--kv-type {self.cache_type} contradicts -ctk and -ctv")
        is_given = self.cache_type or self.key_type or self.value_type  # Otherwise the model chooses.
        return {"n_ctx": self.context_size or None, "kv_type": (keys, values) if is_given else None}


@dataclass(frozen=True)
class Rope:
    """Changes to the model's position embeddings."""

    rope_scaling: Annotated[str | None, Option(help="none, linear or yarn.")] = None
    rope_scale: Annotated[float | None, Option(help="Stretch the context by this factor.")] = None
    rope_freq_scale: Annotated[float | None, Option(help="The reciprocal of --rope-scale.")] = None
    rope_freq_base: Annotated[float | None, Option(help="RoPE's base frequency.")] = None
    yarn_orig_ctx: Annotated[int | None, Option(help="YaRN's original context length.")] = None
    yarn_ext_factor: Annotated[float | None, Option(help="YaRN's share of extrapolation, from 0 to 1.")] = None
    yarn_attn_factor: Annotated[float | None, Option(help="YaRN's scale of attention.")] = None
    yarn_beta_fast: Annotated[float | None, Option(help="Pairs that turn more often keep their frequency.")] = None
    yarn_beta_slow: Annotated[float | None, Option(help="Pairs that turn less often are interpolated.")] = None

    @property
    def options(self) -> ContextOptions:
        if self.rope_freq_scale and self.rope_scale is not None:
            raise ArgumentError("give either --rope-scale or --rope-freq-scale")
        # llama.cpp spells "the model's own" as 0 for some of these, and as -1 for the rest.
        return {
            "rope_scaling": self.rope_scaling,
            "rope_scale": 1 / self.rope_freq_scale if self.rope_freq_scale else self.rope_scale,
            "rope_freq_base": self.rope_freq_base or None,
            "yarn_orig_ctx": self.yarn_orig_ctx or None,
            "yarn_ext_factor": None if self.yarn_ext_factor == -1 else self.yarn_ext_factor,
            "yarn_attn_factor": None if self.yarn_attn_factor == -1 else self.yarn_attn_factor,
            "yarn_beta_fast": None if self.yarn_beta_fast == -1 else self.yarn_beta_fast,
            "yarn_beta_slow": None if self.yarn_beta_slow == -1 else self.yarn_beta_slow,
        }


@dataclass(frozen=True)
class Loading:
    """How to load a model."""

    memory: Memory
    rope: Rope
    devices: Devices
    threads: Annotated[int, Option("--threads", "-t", min=-1, help="0 or -1: one for each usable core.")] = 0
    batch_size: Annotated[int | None, Option("--batch-size", "-b", min=1, help="The most tokens in a step.")] = None
    quantize: Annotated[str | None, Option(help="Quantize a model as it loads, to a mix such as q8_0.")] = None
    instruction_set: Annotated[str | None, Option("--isa", help="The CPU kernels, such as avx2, or reference.")] = None
    no_mmap: Annotated[bool, Option("--no-mmap", help="Read the weights, in place of mapping the file.")] = False
    no_repack: Annotated[bool, Option("--no-repack", help="Use weights where they lie: slower, but pageable.")] = False
    no_exact: Annotated[bool, Option("--no-exact", help="Permit faster paths that round differently.")] = False
    check_tensors: Annotated[bool, Option("--check-tensors", help="Refuse weights that are not finite.")] = False
    # Without this, `-fa on` would be read as a prompt file named "a".
    flash_attention: Annotated[str, Option("--flash-attn", "-fa", help="Only on or auto.")] = "auto"

    def load(self, source: Source, **others: Any) -> pyllm.Model:
        """`others` are more options of `pyllm.load`."""
        if self.flash_attention not in ("on", "1", "auto"):
            raise UnsupportedError(f"-fa takes on or auto, not {self.flash_attention!r}: attention is always tiled")
        source.import_plugins()
        options: ContextOptions = {"threads": max(self.threads, 0) or None, "batch_size": self.batch_size}
        with progress_bar("Loading") as progress:
            return pyllm.load(
                source.name,
                self.quantize,
                exact=not self.no_exact,
                instruction_set=self.instruction_set,
                mmap=not self.no_mmap,
                repack=False if self.no_repack else None,
                check_tensors=self.check_tensors,
                overrides=source.overrides,
                progress=progress,
                **others,
                **self.devices.options,
                **(options | self.memory.options | self.rope.options),
            )

    def load_draft(self, name: str) -> pyllm.Model:
        """It takes only the options that are about the machine, and not about one model."""
        device = self.devices.options["device"] if self.devices.options["n_gpu_layers"] != 0 else "cpu"
        threads = max(self.threads, 0) or None
        with progress_bar("Loading the draft model") as progress:
            return pyllm.load(
                name, device=device, threads=threads, instruction_set=self.instruction_set, progress=progress
            )


def _import_file(path: Path) -> None:
    if (name := f"pyllm_plugin:{path}") in sys.modules:
        return
    if not path.is_file() or not (spec := importlib.util.spec_from_file_location(name, path)) or not spec.loader:
        raise ArgumentError(f"--plugin takes a Python file, and {str(path)!r} is none")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def pairs(option: str, items: list[str] | None) -> dict[str, str]:
    """The values of a repeatable KEY=VALUE option."""
    found = {}
    for item in items or []:
        key, equals, value = item.partition("=")
        if not key or not equals:
            raise ArgumentError(f"{option} takes KEY=VALUE, not {item!r}")
        found[key] = value
    return found


def _override(key: str, text: str) -> Any:
    """Untyped text stays as it is, and the metadata parses it to the type of the key."""
    kind, colon, value = text.partition(":")
    if not colon or kind not in _OVERRIDE_TYPES:
        return text
    try:
        return _OVERRIDE_TYPES[kind](value)
    except (KeyError, ValueError):
        raise ArgumentError(f"--override-kv {key}: {value!r} is not of the type {kind}") from None
