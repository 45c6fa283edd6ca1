"""Jobs from files to a file. The caller reads and writes those, so the nodes need not share a disk with it."""

import contextlib
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from pyllm import arguments
from pyllm.cluster.dispatch import results_of
from pyllm.cluster.embedding import Embedding
from pyllm.cluster.generation import Generation
from pyllm.cluster.reading import input_files
from pyllm.cluster.spool import Spool
from pyllm.cluster.tasks import Task
from pyllm.cluster.workers import Workers, as_workers
from pyllm.cluster.writing import output_file, writing
from pyllm.formats.files import StrPath
from pyllm.progress import progress_bar


@dataclass(frozen=True)
class Summary:
    """What a finished job wrote."""

    rows: int
    failed: int
    """Those of the rows that have an error."""
    first_error: str | None


def generate_file(
    inputs: StrPath | Sequence[StrPath],
    output: StrPath,
    workers: Workers | StrPath,
    *,
    address: str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Summary:
    """`generate` from files or folders of JSON Lines or Parquet to one such file, in the same order.

    It runs on the Ray at `address`, or that of this process, or that at RAY_ADDRESS, or else on one of its own.
    """
    return _run(inputs, output, as_workers(workers), Generation(**options), address, progress)


def embed_file(
    inputs: StrPath | Sequence[StrPath],
    output: StrPath,
    workers: Workers | StrPath,
    *,
    address: str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Summary:
    """`embed` from files to a file, as `generate_file` does it."""
    return _run(inputs, output, as_workers(workers), Embedding(**options), address, progress)


def _run(
    inputs: StrPath | Sequence[StrPath],
    output: StrPath,
    workers: Workers,
    task: Task,
    address: str | None,
    progress: bool | None,
) -> Summary:
    is_watched = sys.stderr is not None and sys.stderr.isatty()
    shows_progress = is_watched if progress is None else arguments.flag("progress", progress)
    files = input_files(inputs)
    path = output_file(output, files)
    with contextlib.ExitStack() as stack:
        spool = Spool(files, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pyllm-")), "input"))
        if spool.rows or spool.names:
            task.check_inputs(spool.names)
        write = stack.enter_context(writing(path, spool, task.schema))
        report = stack.enter_context(progress_bar("Rows"))
        batches = stack.enter_context(contextlib.closing(results_of(spool, workers, task, address)))
        ready, computed, failed, first_error = task.schema.empty_table(), 0, 0, None
        for table in spool:
            while len(ready) < len(table):
                ready = pa.concat_tables([ready, batch := next(batches)])
                computed += len(batch)
                if shows_progress:
                    report(computed, spool.rows)
            results, ready = ready[: len(table)], ready[len(table) :]
            write(table, results)
            errors = results.columns[-1].drop_null()
            failed += len(errors)
            first_error = first_error or (errors[0].as_py() if len(errors) else None)
        next(batches, None)  # Ray gets to finish.
    return Summary(spool.rows, failed, first_error)
