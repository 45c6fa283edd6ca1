"""Interleave `pyllm bench` with other engines' benchmarks, and print the ratios of their speeds.

    python benchmarks/compare.py model.gguf -t 2 \\
        --peer llama.cpp='llama-bench -m {model} -t {threads} -p {prompt} -n {decode} -r {repetitions} -fa 1'

docs/commands.md has the commands for decoding at depth and for several sequences.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

OURS = "pyllm"
FEWEST_ROUNDS = 5
SHARES = ("multiply_share", "read_share")
PLACEHOLDERS = ("model", "threads", "prompt", "decode", "depth", "sequences", "repetitions")

Command = list[str]


class BenchmarkError(Exception):
    """An engine did not give a figure that can be compared."""


class Cell(NamedTuple):
    test: str
    tokens: int
    depth: int = 0
    sequences: int = 1

    def __str__(self) -> str:
        depth = f" at depth {self.depth}" if self.depth else ""
        return f"{self.test} {self.tokens}{depth}" + (f", {self.sequences} sequences" if self.sequences > 1 else "")


class Figure(NamedTuple):
    cell: Cell
    tokens_per_second: float
    threads: int | None


def parse(output: str) -> list[Figure]:
    """The figures of llama-bench, llama-batched-bench or `pyllm bench --json`, whatever is logged around them."""
    figures = [figure for record in json_records(output) for figure in from_record(record)]
    announced = re.search(r"\bn_threads = (\d+)", output)
    for row in table_rows(output):
        figures += from_row(row, int(announced[1]) if announced else None)
    return figures


def json_records(output: str) -> Iterator[dict[str, Any]]:
    # Objects are decoded one by one, so that JSON lines work too.
    for start in re.finditer(r"(?m)^\s*(?=\{)", output):
        with contextlib.suppress(ValueError):
            yield json.JSONDecoder().raw_decode(output, start.end())[0]


def table_rows(output: str) -> Iterator[dict[str, str]]:
    header: list[str] = []
    for line in output.splitlines():
        cells = [cell.strip() for cell in line.strip().strip("|").split("|")]
        if "t/s" in cells or "S_TG t/s" in cells:
            header = cells
        elif line.startswith("|") and len(cells) == len(header) and cells[0].strip("-:"):
            yield dict(zip(header, cells, strict=True))


def from_record(record: Mapping[str, Any]) -> Iterator[Figure]:
    for result in record.get("results", []):
        yield Figure(Cell(*(result[name] for name in Cell._fields)), result["tokens_per_second"], record["threads"])
    if "avg_ts" in record:
        # Only ik_llama.cpp's label tells decoding after a prompt (-gp) from timing both together (-pg).
        parts = [f"{kind}{record[key]}" for kind, key in (("pp", "n_prompt"), ("tg", "n_gen")) if record[key]]
        if cell := labelled(record.get("test") or f"{'+'.join(parts)}@d{record.get('n_depth', 0)}"):
            yield Figure(cell, record["avg_ts"], record.get("n_threads"))


def from_row(row: Mapping[str, str], threads: int | None) -> Iterator[Figure]:
    if "S_TG t/s" in row:
        prompt, sequences = int(row["PP"]), int(row["B"])
        yield Figure(Cell("prompt", prompt, 0, sequences), float(row["S_PP t/s"]), threads)
        yield Figure(Cell("decode", int(row["TG"]), prompt, sequences), float(row["S_TG t/s"]), threads)
    elif cell := labelled(row.get("test", "")):
        yield Figure(cell, float(row["t/s"].split()[0]), int(row["threads"]) if "threads" in row else None)


def labelled(label: str) -> Cell | None:
    """The cell of "pp512", "tg48", llama.cpp's "tg48 @ d4096" or ik_llama.cpp's "tg48@pp4096"."""
    match = re.fullmatch(r"(pp|tg) ?(\d+)(?: ?@ ?(?:d|pp)(\d+))?", label)
    return Cell("prompt" if match[1] == "pp" else "decode", int(match[2]), int(match[3] or 0)) if match else None


def execute(name: str, command: Command) -> str:
    """All that a command writes: ik_llama.cpp's batched benchmark has its table on stderr."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BenchmarkError(f"cannot run {name}'s {command[0]!r}: {error.strerror}") from None
    if done.returncode:
        last_lines = "\n".join((done.stderr or done.stdout).strip().splitlines()[-5:])
        raise BenchmarkError(f"{name} exited with status {done.returncode}:\n{last_lines}")
    return f"{done.stdout}\n{done.stderr}"


def select(name: str, figures: Sequence[Figure], cells: Sequence[Cell], threads: int) -> dict[Cell, float]:
    """An engine's speed in each cell. If it tried several settings, its best counts."""
    speeds = {}
    for cell in cells:
        found = [figure for figure in figures if figure.cell == cell and figure.tokens_per_second > 0]
        if not found:
            others = "; ".join(dict.fromkeys(str(figure.cell) for figure in figures)) or "nothing that can be read"
            raise BenchmarkError(f"{name} did not measure {cell}; it measured {others}")
        if others_threads := {figure.threads for figure in found} - {threads, None}:
            raise BenchmarkError(f"{name} ran on {others_threads.pop()} threads, and the comparison is on {threads}")
        speeds[cell] = max(figure.tokens_per_second for figure in found)
    return speeds


def measure(
    engines: Mapping[str, list[Command]], cells: Sequence[Cell], threads: int, rounds: int
) -> tuple[list[dict[str, Any]], dict[Cell, dict[str, list[float]]]]:
    """pyllm's own report from each round, and each cell's speeds by engine and round."""
    reports: list[dict[str, Any]] = []
    speeds: dict[Cell, dict[str, list[float]]] = {cell: {name: [] for name in engines} for cell in cells}
    names = list(engines)
    for index in range(rounds):
        # The order rotates, so that no engine always has the coolest CPU.
        first = index % len(names)
        for name in names[first:] + names[:first]:
            output = "\n".join(execute(name, command) for command in engines[name])
            if name == OURS:
                reports.append(next(json_records(output)))
            for cell, speed in select(name, parse(output), cells, threads).items():
                speeds[cell][name].append(speed)
                print(f"round {index + 1}/{rounds}, {name}, {cell}: {speed:.1f} tokens/s", file=sys.stderr)
    return reports, speeds


def spread(values: Sequence[float]) -> dict[str, Any]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "rounds": list(values)}


def summarize(cell: Cell, speeds: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """Ratios are taken within each round, because the machine's own speed drifts between rounds."""
    ratios = {
        name: spread([ours / theirs for ours, theirs in zip(speeds[OURS], rounds, strict=True)])
        for name, rounds in speeds.items()
        if name != OURS
    }
    best = min(ratios, key=lambda name: ratios[name]["median"])
    by_engine = {name: spread(rounds) for name, rounds in speeds.items()}
    return cell._asdict() | {"tokens_per_second": by_engine, "ratios": ratios, "best_peer": best}


def shares(cell: Cell, reports: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """pyllm's share of each ceiling, if it measured them."""
    results = [result for report in reports for result in report["results"] if result["test"] == cell.test]
    return {name: spread([result[name] for result in results]) for name in SHARES if name in results[0]}


def markdown(report: Mapping[str, Any]) -> str:
    rows = [["cell", "engine", "tokens/s", "pyllm's ratio", "range"]]
    for summary in report["cells"]:
        cell, best = str(Cell(*(summary[name] for name in Cell._fields))), summary["best_peer"]
        for label, name in [*((name, name) for name in summary["tokens_per_second"]), (f"best peer: {best}", best)]:
            ratio = summary["ratios"].get(name)
            figures = [f"{ratio['median']:.2f}x", f"{ratio['min']:.2f}-{ratio['max']:.2f}"] if ratio else ["", ""]
            rows.append([cell, label, f"{summary['tokens_per_second'][name]['median']:.1f}", *figures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    title = "{model} on {cpu} ({instruction_set}), {threads} threads, medians of {rounds} rounds".format_map(report)
    lines = [title, "", *(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)]
    for summary in report["cells"]:
        if SHARES[0] in summary:
            multiply, read = (summary[name]["median"] for name in SHARES)
            lines += ["", f"{summary['test']}: {multiply:.0%} of the multiply ceiling, {read:.0%} of the read ceiling"]
    return "\n".join(lines)


def peer(text: str) -> tuple[str, Command]:
    name, _, command = text.partition("=")
    if not name or name == OURS or not (words := shlex.split(command)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=COMMAND, with a name other than {OURS}")
    return name, words


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model")
    add("-p", "--prompt", type=int, default=512, help="tokens in the prompt cell; 0 skips it")
    add("-n", "--decode", type=int, default=48, help="steps in the decode cell; 0 skips it")
    add("-d", "--depth", type=int, default=0, help="tokens in each sequence before it decodes")
    add("-np", "--sequences", type=int, default=1, help="sequences that decode together")
    add("-t", "--threads", type=int, required=True)
    add("-r", "--repetitions", type=int, default=1, help="runs within a round")
    add("--rounds", type=int, default=FEWEST_ROUNDS)
    add(
        "--peer",
        type=peer,
        action="append",
        required=True,
        metavar="NAME=COMMAND",
        help=f"repeatable, and commands of one name are one engine; {{{'}, {'.join(PLACEHOLDERS)}}} are filled in",
    )
    add("--ours", type=shlex.split, default=[], metavar="OPTIONS", help="more for pyllm bench: --ours=--ceilings")
    add("--json", action="store_true", help="write JSON, with every round's figures")
    options = parser.parse_args(arguments)
    if options.rounds < FEWEST_ROUNDS:
        parser.error(f"a ratio needs at least {FEWEST_ROUNDS} rounds")
    return options


def commands(options: argparse.Namespace) -> dict[str, list[Command]]:
    flags = "{model} -t {threads} -p {prompt} -n {decode} -d {depth} -np {sequences} -r {repetitions} --json"
    ours = [sys.executable, "-m", "pyllm", "bench", *flags.split(), *options.ours]
    placeholder = re.compile(rf"\{{({'|'.join(PLACEHOLDERS)})\}}")
    engines: dict[str, list[Command]] = {}
    for name, (program, *words) in [(OURS, ours), *options.peer]:
        filled = [placeholder.sub(lambda match: str(getattr(options, match[1])), word) for word in words]
        engines.setdefault(name, []).append([os.path.expanduser(program), *filled])  # noqa: PTH111 (keeps a "./")
    return engines


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    cells = [Cell("prompt", options.prompt), Cell("decode", options.decode, options.depth, options.sequences)]
    engines = commands(options)
    try:
        reports, speeds = measure(engines, [cell for cell in cells if cell.tokens], options.threads, options.rounds)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    report = {key: value for key, value in reports[0].items() if key != "results"} | {
        "rounds": options.rounds,
        "commands": {name: list(map(shlex.join, each)) for name, each in engines.items()},
        "cells": [summarize(cell, by_engine) | shares(cell, reports) for cell, by_engine in speeds.items()],
    }
    print(json.dumps(report, indent=2) if options.json else markdown(report))


if __name__ == "__main__":
    main()
