"""Takes the rows of a job's files to workers, on whichever Ray there is, and brings their results back in order."""

import functools
import logging
import math
import os
import pickle
import secrets
import sys
from collections.abc import Generator, Iterator
from typing import Any

import pyarrow as pa

from pyllm._graph import default_threads
from pyllm.cluster.datasets import Worker, mapped
from pyllm.cluster.isolation import isolated
from pyllm.cluster.local import start
from pyllm.cluster.nodes import free_nodes, live_nodes
from pyllm.cluster.reading import LINE, PROBLEM, objects_in
from pyllm.cluster.spool import Spool
from pyllm.cluster.tables import fields_in
from pyllm.cluster.tasks import Row, Task
from pyllm.cluster.workers import Size, WorkerError, Workers
from pyllm.errors import Error

_NUMBER, _FAILURE = "pyllm.number", "pyllm.failure"


def results_of(spool: Spool, workers: Workers, task: Task, address: str | None) -> Generator[pa.Table]:
    """The results in order, a batch at a time."""
    import ray

    if not spool.rows:
        return
    wanted = address or os.environ.get("RAY_ADDRESS") or "local"
    if ray.is_initialized() and not address:
        yield from _computed(spool, workers, workers._size(free_nodes()), task)
    elif wanted != "local":
        yield from isolated(functools.partial(_computed_at, wanted, spool, workers, task), needs_network=True)
    else:
        task.download()
        yield from isolated(functools.partial(_computed_here, spool, workers._downloaded(), task))


def _computed_at(address: str, spool: Spool, workers: Workers, task: Task) -> Iterator[pa.Table]:
    import ray

    _quieten()
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise WorkerError(f"cannot connect to Ray at {address!r}: {error}") from None
    yield from _computed(spool, workers, workers._size(free_nodes()), task)


def _computed_here(spool: Spool, workers: Workers, task: Task) -> Iterator[pa.Table]:
    _quieten()
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # Otherwise Ray makes one, and leaves it in the home folder.
    start(max(default_threads(), (workers.count or 1) * (workers.cpus or 1)))
    yield from _computed(spool, workers, workers._size(live_nodes(), may_grow=False), task)


def _quieten() -> None:
    """For a process that only runs a job. What workers print is still shown, and Ray's log files have the rest."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DATA_LOG_LEVEL", "CRITICAL")
    # Ray's native code reports an error at the start of every job, about a risk that Ray Data sees to.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _computed(spool: Spool, workers: Workers, size: Size, task: Task) -> Iterator[pa.Table]:
    import ray

    rows = min(task.batch_rows, math.ceil(spool.rows / size.workers))  # A small job keeps every worker busy too.
    batches: list[Any] = [ray.put(batch) for batch in _requests(spool, task, rows)]
    dataset = ray.data.from_arrow_refs(batches)
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    dataset.context.execution_no_progress_timeout_s = -1  # A large model's batch can take more than Ray's half hour.
    size = size._replace(workers=min(size.workers, dataset.num_blocks()))
    try:
        results = mapped(dataset, _FileWorker, workers, size, task, rows)
        yield from map(_checked, results.iter_batches(batch_size=None, batch_format="pyarrow"))
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        raise WorkerError(f"a worker died, with retries={workers.retries}. Ray says: {error}") from None


def _checked(batch: pa.Table) -> pa.Table:
    if _FAILURE in batch.column_names:
        raise pickle.loads(batch[_FAILURE][0].as_py())
    return batch


def _requests(spool: Spool, task: Task, rows: int) -> Iterator[pa.Table]:
    """What the workers need of the input, with each row's number."""
    done = 0
    for table in spool:
        wanted = table if spool.has_lines else table.select([name for name in spool.names if name in task.fields])
        numbered = wanted.append_column(_NUMBER, pa.array(range(done, done + len(table)), pa.int64()))
        yield from (numbered.slice(first, rows) for first in range(0, len(table), rows))
        done += len(table)


class _FileWorker(Worker):
    def __call__(self, batch: pa.Table) -> pa.Table:
        keys = map(str, batch[_NUMBER].to_pylist())
        if LINE in batch.column_names:
            rows = map(Row, objects_in(batch), keys, batch[PROBLEM].to_pylist())
        else:
            rows = map(Row, fields_in(batch, self._task.fields), keys)
        try:
            return self._run(list(rows))
        except Error as error:  # As data it reaches the caller as it is, and not within pages of Ray's tracebacks.
            return pa.table({_FAILURE: [pickle.dumps(error)]})
