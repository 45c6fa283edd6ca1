"""`pyllm diff`."""

import contextlib
import dataclasses
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pyllm import Model, formats
from pyllm._graph import instruction_sets
from pyllm.cli.devices import Devices
from pyllm.cli.options import AsJson, Loading, Source
from pyllm.cli.probe import FOUND, Probe
from pyllm.cli.terminal import printable, save, write, write_json, write_table
from pyllm.debug import plot
from pyllm.debug.comparison import Difference, by_layer, compare, replacer
from pyllm.debug.recording import Recording, record
from pyllm.engine.observer import EVERY_OP
from pyllm.errors import ArgumentError

_OTHER = (
    "Another model, a trace's .npz file, an instruction set or 'reference', a device, 'q8_0' or 'q4_0' to quantize, "
    "'transformers', or 'transformers:FOLDER'."
)
_KNOWN_SETS = ("avx512", "avx_vnni", "avx2", "neon", "portable", "reference")

_Side = Recording | Model | Path
"""What a file holds, what pyllm will run, or the folder that transformers will."""


def diff(
    *,
    source: Source,
    other: Annotated[str | None, Argument(metavar="OTHER", help=f"{_OTHER} By default, 'reference'.")] = None,
    probe: Probe,
    same_inputs: Annotated[
        bool, Option("--same-inputs", help="Give each op the same inputs on both sides, so that no error carries on.")
    ] = False,
    tolerance: Annotated[
        float | None, Option(min=0, help="The relative error that counts. By default, more than rounding explains.")
    ] = None,
    names: Annotated[list[str] | None, Option(metavar="PATTERN", help="Compare only these. Repeatable.")] = None,
    plot_file: Annotated[Path | None, Option("--plot", help="Also draw the errors to an .svg file.")] = None,
    as_json: AsJson = False,
    loading: Loading,
) -> None:
    """Find the first tensor in which two runs differ."""
    if source.flagged and other is None:  # With -m, the first argument is the other side.
        other, source = source.positional, dataclasses.replace(source, positional=None)
    if plot_file and plot_file.suffix != ".svg":
        raise ArgumentError("--plot takes the name of an .svg file")
    if tolerance is not None and not math.isfinite(tolerance):
        raise ArgumentError(f"--tolerance cannot be {tolerance}")
    source.import_plugins()
    with contextlib.ExitStack() as stack:
        sides = [_open(stack, source, loading), _open_other(stack, other or "reference", source, loading)]
        sides.sort(key=lambda side: isinstance(side, Model))  # Only pyllm can take the other's tensors.
        if same_inputs and not isinstance(sides[1], Model):
            raise ArgumentError("--same-inputs needs a model for pyllm to run on one side")
        tokens, patterns = _tokens(sides, probe), names or EVERY_OP
        first = _record(sides[0], tokens, patterns)
        second = _record(sides[1], tokens, patterns, on_eval=replacer(first) if same_inputs else None)
    differences = compare(first, second, patterns, same_inputs=same_inputs, tolerance=tolerance)
    culprit = next((each for each in differences if each.diverges), None)
    layers = by_layer(differences)
    if plot_file:
        errors = {printable(layer): max(each.error for each in own) for layer, own in layers.items()}
        save(plot_file, plot.svg(errors, next((layer for layer, own in layers.items() if culprit in own), None)))
    if as_json:
        write_json({"diverges": culprit and culprit.name, "tensors": list(map(_as_json, differences))})
    else:
        _show(layers, culprit, second if second.origins else first)
    raise typer.Exit(FOUND if culprit else 0)


def _open(stack: contextlib.ExitStack, source: Source, loading: Loading) -> _Side:
    if source.name.endswith(".npz"):
        return Recording.load(Path(source.name).expanduser())
    return stack.enter_context(loading.load(source))


def _open_other(stack: contextlib.ExitStack, other: str, source: Source, loading: Loading) -> _Side:
    """A file or a folder that has the name of a keyword can be given as ./NAME."""
    word, replace = other.lower(), dataclasses.replace
    if other.startswith("transformers:"):
        return _folder(other.partition(":")[2])
    if word in (*instruction_sets(), *_KNOWN_SETS):
        loading = replace(loading, instruction_set=word, devices=Devices("cpu"))
    elif re.fullmatch(r"cpu|cuda(:?[0-9]+)?", word):
        loading = replace(loading, devices=Devices(word))
    elif word in ("q8_0", "q4_0"):
        loading = replace(loading, quantize=word)
    elif word != "transformers":
        return _open(stack, Source(other), loading)
    if source.name.endswith(".npz"):
        raise ArgumentError(f"{other!r} is a way to run the first model, and {source.name!r} is a trace")
    return _folder(source.name) if word == "transformers" else _open(stack, source, loading)


def _folder(name: str) -> Path:
    if not (path := formats.resolve(name)).is_dir():
        raise ArgumentError(f"transformers needs a Hugging Face folder, not {name!r}; give one as transformers:FOLDER")
    return path


def _tokens(sides: Sequence[_Side], probe: Probe) -> list[int]:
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


def _record(side: _Side, tokens: list[int], patterns: Sequence[str], **options: Any) -> Recording:
    if isinstance(side, Path):
        from pyllm.debug.transformers_run import record_transformers

        return record_transformers(side, tokens)
    return record(side, tokens, patterns, **options) if isinstance(side, Model) else side


def _show(layers: dict[str, list[Difference]], culprit: Difference | None, recording: Recording) -> None:
    rows, is_plain = [], not sys.stdout.encoding.lower().startswith("utf")
    for layer, own in layers.items():
        worst, diverging = max(own, key=lambda each: each.error), [each.name for each in own if each.diverges]
        bar = plot.bar(worst.error, plain=is_plain)
        rows.append([layer, worst.name if worst.error else "", f"{worst.error:.1e}", bar, *diverging[:1]])
    write_table(rows, ["layer", "worst tensor", "error", "from 1e-8 to 1", "first to diverge"], words=5)
    count = sum(map(len, layers.values()))
    if culprit is None:
        is_exact = not any(each.error for own in layers.values() for each in own)
        write(f"\nAll {count} tensors {'are equal' if is_exact else 'agree within their limits'}.\n")
        return
    origin = recording.origins.get(culprit.name)
    formula = f" = {origin.op}({', '.join(origin.inputs)})" if origin else ""
    size = f"a relative error of {culprit.error:.2g}, where the limit is {culprit.limit:.2g}"
    size = size if math.isfinite(culprit.error) else "another size, or other values that are not finite"
    write(printable(f"\nThe first to diverge is {culprit.name}{formula}, with {size}.\n"))


def _as_json(difference: Difference) -> dict[str, Any]:
    error = difference.error if math.isfinite(difference.error) else None
    return difference._asdict() | {"error": error, "diverges": difference.diverges}
