"""`pyllm profile`."""

import json
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from pyllm.cli.adapters import Adapters
from pyllm.cli.options import AsJson, Loading, Source
from pyllm.cli.terminal import save, write, write_json, write_table
from pyllm.debug import profile as profiling
from pyllm.debug.profile import Steps, Total
from pyllm.engine.adapter import parse_mix
from pyllm.errors import ArgumentError, printable

_PROMPT, _STEPS = 512, 32


def profile(
    *,
    source: Source,
    prompt: Annotated[
        int | None, Option("--n-prompt", "-p", min=1, help="Tokens in the prompt. 512 if they fit.")
    ] = None,
    decode: Annotated[int, Option("--n-gen", "-n", min=0, help="Steps of decoding after it.")] = _STEPS,
    unfused: Annotated[bool, Option("--unfused", help="Run and time every op alone, which is slower.")] = False,
    plan: Annotated[bool, Option("--plan", help="Show the plan, with its fusions and splits, and no times.")] = False,
    perfetto: Annotated[Path | None, Option(metavar="FILE", help="Also write a timeline for ui.perfetto.dev.")] = None,
    as_json: AsJson = False,
    adapters: Adapters,
    loading: Loading,
) -> None:
    """Show where a model's time goes."""
    if plan and (perfetto or as_json or prompt or decode != _STEPS):
        raise ArgumentError("--plan times nothing, so it takes no -p, -n, --perfetto or --json")
    with loading.load(source) as model:
        sizes = (1, 0) if plan else (prompt or max(min(_PROMPT, model.n_ctx - decode), 1), decode)
        phases = profiling.profile(model, *sizes, fuse=not unfused, adapters=parse_mix(adapters.load(model)))
    if plan:
        write(printable("".join(f"{line}\n" for line in profiling.describe_plan(phases["prompt"][0]))))
        return
    if perfetto:
        save(perfetto, json.dumps(profiling.timeline(phases)))
    reports = {phase: _report(steps, sizes[phase == "decode"]) for phase, steps in phases.items()}
    if as_json:
        write_json(reports)
        return
    for phase, report in reports.items():
        tokens, seconds = report["tokens"], report["seconds"]
        write(f"{phase}: {tokens} tokens in {seconds * 1e3:.1f} ms, {tokens / seconds:.1f} tokens/s\n\n")
        for kind in ("op", "layer"):
            rows = [_row(name, Total(**total), seconds) for name, total in report[f"by_{kind}"].items()]
            write_table(rows, [kind, "stages", "ms", "share", "GOP/s", "GB/s"])
            write("\n")


def _report(steps: Steps, tokens: int) -> dict[str, Any]:
    by_op = sorted(profiling.totals(steps, attrgetter("label")).items(), key=lambda item: -item[1].seconds)
    return {
        "tokens": tokens,
        "seconds": sum(total.seconds for _, total in by_op),
        "by_op": {name: total._asdict() for name, total in by_op},
        "by_layer": {name: total._asdict() for name, total in profiling.totals(steps, attrgetter("layer")).items()},
    }


def _row(name: str, total: Total, seconds: float) -> list[str]:
    rates = [f"{work / total.seconds / 1e9:.1f}" if work else "" for work in (total.operations, total.bytes)]
    return [name, str(total.stages), f"{total.seconds * 1e3:.2f}", f"{total.seconds / seconds:.1%}", *rates]
