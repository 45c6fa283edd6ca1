"""The two sides of `pyllm diff`: opening them, and running them on the same tokens."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyllm import Model, formats
from pyllm._graph import instruction_sets
from pyllm.arguments import file_path, token_ids
from pyllm.cli.adapters import Adapters
from pyllm.cli.devices import Devices
from pyllm.cli.options import Loading, Source
from pyllm.cli.probe import Probe
from pyllm.debug.recording import Recording, record
from pyllm.engine.devices import device_name
from pyllm.engine.observer import EVERY_OP
from pyllm.errors import ArgumentError
from pyllm.formats.mixes import MIXES

DEVICE = re.compile(r"cpu|cuda(:?[0-9]+)?")
_KNOWN_SETS = ("avx512", "avx_vnni", "avx2", "neon", "portable", "reference")

Side = Recording | Model | Path
"""What a file holds, what pyllm will run, or the folder that transformers will."""


def describe(side: Side, name: str) -> str:
    if isinstance(side, Path):
        return f"{side} in transformers"
    if isinstance(side, Recording):
        return name
    network = side._open_network()
    types = sorted({claim.type.name for claim in network.weights.placeable().values()})
    devices = sorted({device_name(device) for device in network.layout.tensors.values()} - {"cpu"})
    return f"{network.checkpoint.path} in {', '.join(types)}, on {', '.join([*devices, side._backend_name])}"


def default_names(sides: Sequence[Side]) -> Sequence[str]:
    """Attention's weights are computed only if a trace has them."""
    saved = (name for side in sides if isinstance(side, Recording) for name in side.values)
    return [*EVERY_OP, "*attn_weights"] if any(name.endswith("attn_weights") for name in saved) else EVERY_OP


def run_options(
    side: Side, sides: Sequence[Side], tokens: list[int], adapters: Adapters, loading: Loading
) -> dict[str, Any]:
    has_transformers = any(isinstance(each, Path) for each in sides)
    if adapters != Adapters() and (has_transformers or not isinstance(sides[1], Model)):
        raise ArgumentError("adapters need a model for pyllm to run, and transformers would not get them")
    if not isinstance(side, Model):
        return {}
    if len(token_ids(tokens, side.vocab_size)) > side.n_ctx:
        raise ArgumentError(f"there are {len(tokens)} tokens, and the context holds {side.n_ctx}")
    # transformers chooses LongRoPE's factors by the length of the text.
    n_ctx = len(tokens) if has_transformers and not loading.memory.context_size else None
    return {"lora": adapters.load(side), "n_ctx": n_ctx}


def is_keyword(other: str) -> bool:
    word = other.lower()
    return word in (*instruction_sets(), *_KNOWN_SETS) or other.upper() in MIXES or bool(DEVICE.fullmatch(word))


def open_first(stack: contextlib.ExitStack, source: Source, loading: Loading) -> Side:
    if source.name.endswith(".npz"):
        return Recording.load(file_path("a trace", source.name))
    return stack.enter_context(loading.load(source))


def open_other(stack: contextlib.ExitStack, other: str, source: Source, loading: Loading) -> Side:
    """A file or a folder that has the name of a keyword can be given as ./NAME."""
    word, replace = other.lower(), dataclasses.replace
    if other.startswith("transformers:"):
        return _folder(other.partition(":")[2])
    if word in (*instruction_sets(), *_KNOWN_SETS):
        loading = replace(loading, instruction_set=word, devices=Devices("cpu"))
    elif DEVICE.fullmatch(word):
        loading = replace(loading, devices=Devices(word))
    elif other.upper() in MIXES:
        loading = replace(loading, quantize=word)
    elif word != "transformers":
        return open_first(stack, Source(other), loading)
    if source.name.endswith(".npz"):
        raise ArgumentError(f"{other!r} is a way to run the first model, and {source.name!r} is a trace")
    return _folder(source.name) if word == "transformers" else open_first(stack, source, loading)


def _folder(name: str) -> Path:
    if not (path := formats.resolve(name)).is_dir():
        raise ArgumentError(f"transformers needs a Hugging Face folder, not {name!r}; give one as transformers:FOLDER")
    return path


def tokens_for(sides: Sequence[Side], probe: Probe) -> list[int]:
    """A trace brings its own."""
    choices = [side.tokens for side in sides if isinstance(side, Recording) and side.tokens]
    model = next((side for side in sides if isinstance(side, Model)), None)
    if probe.is_given or (model and not choices):
        choices.append(probe.tokens(model))
    if any(each != choices[0] for each in choices):
        raise ArgumentError(f"the sides have different tokens: {' and '.join(str(each[:8]) for each in choices)}")
    if not choices and not all(isinstance(side, Recording) for side in sides):
        raise ArgumentError("the arrays do not say which tokens they are for; give --ids")
    return choices[0] if choices else []


def record_side(side: Side, tokens: list[int], patterns: Sequence[str], **options: Any) -> Recording:
    if isinstance(side, Path):
        from pyllm.debug.transformers_run import record_transformers

        return record_transformers(side, tokens)
    return record(side, tokens, patterns, **options) if isinstance(side, Model) else side
