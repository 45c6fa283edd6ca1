"""`pyllm diff`."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from pyllm import Model
from pyllm.cli.adapters import Adapters
from pyllm.cli.devices import Devices
from pyllm.cli.options import AsJson, Loading, Source
from pyllm.cli.probe import FOUND, Probe
from pyllm.cli.sides import (
    DEVICE,
    default_names,
    describe,
    is_keyword,
    open_first,
    open_other,
    record_side,
    run_options,
    tokens_for,
)
from pyllm.cli.terminal import note, save, write, write_facts, write_json, write_table
from pyllm.debug import plot
from pyllm.debug.comparison import Difference, by_layer, compare, replacer, unmatched
from pyllm.debug.recording import Recording
from pyllm.errors import ArgumentError, printable

_OTHER = (
    "Another model, a trace's .npz file, an instruction set or 'reference', a device, a mix such as 'q8_0', "
    "'transformers', or 'transformers:FOLDER'."
)
# Once rounding has grown enough to allow the first error, each op is checked alone. The second would allow any.
_LOOSE_LIMIT, _USELESS_LIMIT = 0.1, 1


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
    adapters: Adapters,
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
    other = other or "reference"
    if DEVICE.fullmatch(other.lower()) and other.lower() != "cpu" and loading.devices == Devices():
        loading = dataclasses.replace(loading, devices=Devices("cpu"))
    with contextlib.ExitStack() as stack:
        sides = [open_first(stack, source, loading), open_other(stack, other, source, loading)]
        labels = [describe(side, name) for side, name in zip(sides, (source.name, other), strict=True)]
        if is_keyword(other) and labels[0] == labels[1]:
            raise ArgumentError(f"both sides would be the same: {labels[0]}")
        sides.sort(key=lambda side: isinstance(side, Model))  # Only pyllm can take the other's tensors.
        if same_inputs and not isinstance(sides[1], Model):
            raise ArgumentError("--same-inputs needs a model for pyllm to run on one side")
        tokens, patterns = tokens_for(sides, probe), names or default_names(sides)
        options = [run_options(side, sides, tokens, adapters, loading) for side in sides]
        first = record_side(sides[0], tokens, patterns, **options[0])

        def compared(alone: bool) -> tuple[Recording, list[Difference]]:
            second = record_side(sides[1], tokens, patterns, on_eval=replacer(first) if alone else None, **options[1])
            return second, compare(first, second, patterns, same_inputs=alone, tolerance=tolerance)

        second, differences = compared(same_inputs)
        is_unsure = tolerance is None and not _culprit(differences) and _first_beyond(differences, _LOOSE_LIMIT)
        verdicts = compared(True)[1] if is_unsure and not same_inputs and isinstance(sides[1], Model) else differences
    if (culprit := _culprit(verdicts)) and verdicts is not differences:
        differences = verdicts
        note("note: rounding hid this fault, so the errors shown are those with --same-inputs")
    unsure = None if culprit or tolerance is not None else _first_beyond(verdicts, _USELESS_LIMIT)
    alone = [] if names else unmatched(first, second)
    layers = by_layer(differences)
    if plot_file:
        errors = {printable(layer): max(each.error for each in own) for layer, own in layers.items()}
        save(plot_file, plot.svg(errors, next((layer for layer, own in layers.items() if culprit in own), None)))
    if as_json:
        summary = {"sides": labels, "diverges": culprit and culprit.name, "unsure_from": unsure, "not_compared": alone}
        write_json(summary | {"tensors": list(map(_as_json, differences))})
    else:
        write_facts(dict(zip(("first", "second"), labels, strict=True)))
        _show(layers, culprit, second if second.origins else first)
        _show_gaps(unsure, alone)
    raise typer.Exit(FOUND if culprit else 0)


def _culprit(differences: Sequence[Difference]) -> Difference | None:
    return next((each for each in differences if each.diverges), None)


def _first_beyond(differences: Sequence[Difference], limit: float) -> str | None:
    return next((each.name for each in differences if each.limit >= limit), None)


def _show(layers: dict[str, list[Difference]], culprit: Difference | None, recording: Recording) -> None:
    rows, is_plain = [], not sys.stdout.encoding.lower().startswith("utf")
    for layer, own in layers.items():
        worst, diverging = max(own, key=lambda each: each.error), [each.name for each in own if each.diverges]
        bar = plot.bar(worst.error, plain=is_plain)
        rows.append([layer, worst.name if worst.error else "", f"{worst.error:.1e}", bar, *diverging[:1]])
    write("\n")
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


def _show_gaps(unsure: str | None, alone: Sequence[str]) -> None:
    if unsure:
        write(printable(f"From {unsure} on, rounding could explain any error, so a fault there may not show.\n"))
    if alone:
        write(printable(f"{len(alone)} that only one side has were not compared, such as {', '.join(alone[:3])}.\n"))


def _as_json(difference: Difference) -> dict[str, Any]:
    error = difference.error if math.isfinite(difference.error) else None
    return difference._asdict() | {"error": error, "diverges": difference.diverges}
