"""`pyllm batch`."""

import dataclasses
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from pyllm.cli.adapters import with_scales
from pyllm.cli.devices import Devices
from pyllm.cli.failures import unwinding
from pyllm.cli.options import Memory, Rope, Source
from pyllm.cli.sampling import Sampling
from pyllm.cli.template import Template
from pyllm.cli.terminal import note
from pyllm.errors import ArgumentError


@dataclass(frozen=True)
class Job:
    """Which rows, and where their results go."""

    inputs: Annotated[
        list[str], Option("--input", "-i", metavar="PATH", help="JSON Lines, Parquet or a folder of them. Repeatable.")
    ]
    output: Annotated[Path, Option("--output", "-o", help="A .jsonl, .jsonl.gz or .parquet file.")]
    column: Annotated[str | None, Option(help="What to read, in place of prompt, messages or text.")] = None
    prefix: Annotated[str, Option(help="Put this before the names of the results' columns.")] = ""
    batch_rows: Annotated[int | None, Option(min=1, help="The rows that a worker takes at a time.")] = None
    lora: Annotated[list[str] | None, Option(metavar="ADAPTER,...", help="An adapter for all rows. Repeatable.")] = None
    lora_scaled: Annotated[list[str] | None, Option(metavar="ADAPTER:SCALE,...", help="The same, scaled.")] = None
    address: Annotated[str | None, Option(help="A Ray cluster, or auto. Default: RAY_ADDRESS, or a new Ray.")] = None

    @property
    def options(self) -> dict[str, Any]:
        lora = dict(with_scales("--lora-scaled", self.lora, self.lora_scaled))
        return _given(column=self.column, prefix=self.prefix, batch_rows=self.batch_rows, lora=lora)


@dataclass(frozen=True)
class Pool:
    """The workers, and how each loads the model."""

    memory: Memory
    rope: Rope
    devices: Devices
    count: Annotated[int | None, Option("--workers", "-w", min=1, help="Default: one a node, or all that fit.")] = None
    cpus: Annotated[int | None, Option("--cpus", "--threads", "-t", min=1, help="Each worker's CPUs.")] = None
    gpus: Annotated[float, Option(min=0, help="Each worker's GPUs.")] = 0
    retries: Annotated[int, Option(min=0, help="How often a worker that dies is replaced.")] = 3
    parallel: Annotated[int | None, Option("--parallel", "-np", min=1, help="The most rows in a step.")] = None
    quantize: Annotated[str | None, Option(help="Quantize the model as it loads, to a mix such as q8_0.")] = None

    @property
    def options(self) -> dict[str, Any]:
        placing = {**self.devices.options}
        if placing["device"] == "auto" and placing["n_gpu_layers"] != 0:
            del placing["device"]  # The reservation decides.
        own = {name: getattr(self, name) for name in ("count", "cpus", "gpus", "retries", "parallel", "quantize")}
        return {**own, **placing, **self.memory.options, **self.rope.options}


@dataclass(frozen=True)
class Generating:
    """The options that only generation takes."""

    template: Template
    sampling: Sampling
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's message. --system implies it.")] = False
    no_row_options: Annotated[bool, Option("--no-row-options", help="Take no column for an option.")] = False
    draft_ngram: Annotated[bool, Option("--draft-ngram", help="Guess ahead from repeats in the text.")] = False

    @property
    def options(self) -> dict[str, Any]:
        return _given(
            **self.sampling.read(),
            **{name: value or None for name, value in self.template.read().items()},
            system=self.template.system,
            chat=self.chat,
            draft="ngram" if self.draft_ngram else None,
        ) | ({"row_options": False} if self.no_row_options else {})


def batch(
    *,
    source: Source,
    job: Job,
    pool: Pool,
    embed: Annotated[bool, Option("--embed", help="Embed each row's text, in place of generating.")] = False,
    pooling: Annotated[str | None, Option(help="With --embed: mean, first or last.")] = None,
    no_normalize: Annotated[bool, Option("--no-normalize", help="With --embed: keep the lengths.")] = False,
    truncate: Annotated[bool, Option("--truncate", help="With --embed: shorten texts that are too long.")] = False,
    generating: Generating,
) -> None:
    """Answer or embed every row of a file, on this machine or a Ray cluster."""
    from pyllm import cluster

    embedding = _given(pooling=pooling, truncate=truncate) | ({"normalize": False} if no_normalize else {})
    options, others = (embedding, generating.options) if embed else (generating.options, embedding)
    for name in others:
        raise ArgumentError(f"{name} would have no effect {'with' if embed else 'without'} --embed")
    source = dataclasses.replace(source, plugin=[path.expanduser().resolve() for path in source.plugin or []])
    source.import_plugins()  # A slip should not wait for Ray to start.
    workers = cluster.Workers(source.name, setup=source.import_plugins, overrides=source.overrides, **pool.options)
    run = cluster.embed_file if embed else cluster.generate_file
    with unwinding():
        summary = run(job.inputs, job.output, workers, address=job.address, **job.options, **options)
    failures = f", {summary.failed} with an error; the first is {summary.first_error}" if summary.failed else ""
    note(f"wrote {summary.rows} {'row' if summary.rows == 1 else 'rows'} to {str(job.output)!r}{failures}")
    if summary.failed == summary.rows > 0:
        sys.exit(1)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}
