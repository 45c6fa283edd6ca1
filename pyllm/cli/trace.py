"""`pyllm trace`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from pyllm.arguments import file_path
from pyllm.cli.adapters import Adapters
from pyllm.cli.options import AsJson, Loading, Source
from pyllm.cli.probe import FOUND, Probe
from pyllm.cli.terminal import note, write, write_json, write_table
from pyllm.debug.faults import NotFinite, Summary, first_non_finite
from pyllm.debug.recording import record
from pyllm.engine.observer import EVERY_OP
from pyllm.errors import ArgumentError, printable

_HEADER = ["shape", "min", "max", "mean", "rms", "not finite", "values"]


def trace(
    *,
    source: Source,
    probe: Probe,
    names: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Which tensors, such as 'blk.*.attn_out'. Repeatable.")
    ] = None,
    every_op: Annotated[bool, Option("--all", help="Also the ops between the named tensors.")] = False,
    output: Annotated[Path | None, Option("--output", "-o", help="Save the tensors to an .npz file.")] = None,
    check_nan: Annotated[bool, Option("--check-nan", help="Stop at the first NaN or infinity.")] = False,
    as_json: AsJson = False,
    adapters: Adapters,
    loading: Loading,
) -> None:
    """Show or save the tensors that a model computes."""
    if check_nan and (names or every_op or output):
        raise ArgumentError("--check-nan watches every op and saves nothing, so it takes no --names, --all or -o")
    if output and (output.suffix != ".npz" or as_json):
        raise ArgumentError("-o takes the name of an .npz file, and does not go with --json")
    with loading.load(source) as model:
        tokens, lora = probe.tokens(model), adapters.load(model)
        if check_nan:
            _report(first_non_finite(model, tokens, lora=lora), as_json)
            return
        recording = record(model, tokens, [*(names or []), *EVERY_OP * every_op] or ["*"], lora=lora)
    if output:
        recording.save(file_path("--output", output))
        note(f"saved {len(recording.values)} tensors for {len(tokens)} tokens to {output}")
        return
    found = [(name, recording.origins[name], Summary.of(values)) for name, values in recording.values.items()]
    if as_json:
        tensors = [{"name": name, **origin._asdict(), **_as_json(summary)} for name, origin, summary in found]
        write_json({"tokens": tokens, "tensors": tensors})
    else:
        rows = [[name, origin.op, origin.device, *_cells(summary)] for name, origin, summary in found]
        write_table(rows, ["tensor", "op", "device", *_HEADER], words=4)


def _report(found: NotFinite | None, as_json: bool) -> None:
    if found is None:
        if as_json:
            write_json(None)
        else:
            write("Every tensor is finite.\n")
        return
    activation, summary = found.activation, Summary.of(found.activation.values)
    if as_json:
        inputs = {name: each and _as_json(each) for name, each in found.inputs.items()}
        facts = {"name": activation.name, "op": activation.op, "device": activation.device, "position": found.position}
        write_json(facts | _as_json(summary) | {"inputs": inputs, "bad_weights": found.bad_weights})
        raise typer.Exit(FOUND)
    place = "" if found.position is None else f", from position {found.position}"
    lines = [f"{activation.name} is the first that is not finite: {activation.op} on {activation.device}{place}."]
    lines += [f"The weight {name} is not finite, in row {row}." for name, row in found.bad_weights.items()]
    write(printable("\n".join(lines)) + "\n\n")
    rows = [["input", name, *(_cells(each) if each else [])] for name, each in found.inputs.items()]
    write_table([*rows, ["result", activation.name, *_cells(summary)]], ["", "tensor", *_HEADER], words=3)
    raise typer.Exit(FOUND)


def _cells(summary: Summary) -> list[str]:
    figures = ["" if each is None else f"{each:.4g}" for each in summary[1:5]]
    bad = [f"{count} {kind}" for count, kind in ((summary.nans, "NaN"), (summary.infinities, "inf")) if count]
    first, last = (" ".join(f"{value:.4g}" for value in corner) for corner in (summary.first, summary.last))
    return [str(list(summary.shape)), *figures, ", ".join(bad), f"{first} ... {last}"]


def _as_json(summary: Summary) -> dict[str, Any]:
    """JSON has no numbers that are not finite."""
    first, last = (
        [each if math.isfinite(each) else str(each) for each in own] for own in (summary.first, summary.last)
    )
    return summary._asdict() | {"first": first, "last": last}
