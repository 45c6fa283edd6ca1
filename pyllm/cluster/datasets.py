"""Generation and embedding as steps of a Ray dataset."""

from __future__ import annotations

import hashlib
import json
import warnings
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from pyllm.cluster.embedding import Embedding
from pyllm.cluster.generation import Generation
from pyllm.cluster.nodes import live_nodes
from pyllm.cluster.tables import fields_in, joined
from pyllm.cluster.tasks import Row, Task
from pyllm.cluster.workers import Size, Workers, as_workers
from pyllm.errors import ArgumentError, Error
from pyllm.formats.files import StrPath

if TYPE_CHECKING:
    from ray.data import Dataset


def generate(dataset: Dataset, workers: Workers | StrPath, **options: Any) -> Dataset:
    """The dataset with an answer to each row's "prompt" or "messages", and an "error" column.

    `options` are those of `Model.chat`, and those of a job that docs/cluster.md lists. A row's own go before them.
    """
    return _extended(dataset, as_workers(workers), Generation(**options))


def embed(dataset: Dataset, workers: Workers | StrPath, **options: Any) -> Dataset:
    """The dataset with an "embedding" of each row's "text", and an "error" column.

    `options` are those of `Model.embed`, and those of a job that docs/cluster.md lists.
    """
    return _extended(dataset, as_workers(workers), Embedding(**options))


class Worker:
    """The actor that holds a model."""

    def __init__(self, workers: Workers, cpus: int, task: Task) -> None:
        self._task = task
        self._failure: Error | None = None
        try:
            self._model = workers._load(cpus)
            task.prepare(self._model)
        except Error as error:  # Raised here, it would reach the caller only as the death of an actor.
            self._failure = error

    def __call__(self, batch: pa.Table) -> pa.Table:
        self._task.check_columns(batch.column_names)
        # A dataset's rows have no numbers, and its batches can differ from run to run.
        plain = [field.name for field in batch.schema if not isinstance(field.type, pa.ExtensionType)]
        keys = map(_digest, fields_in(batch, {*plain, *self._task.fields}))
        results = self._run(list(map(Row, fields_in(batch, self._task.fields), keys)))
        return joined(batch, results)

    def _run(self, rows: list[Row]) -> pa.Table:
        if self._failure:
            raise self._failure
        return self._task.run(self._model, rows)


def mapped(dataset: Dataset, actor: type[Worker], workers: Workers, size: Size, task: Task, rows: int) -> Dataset:
    """Each block goes to one actor, so none should have more than a batch of `rows`."""
    from ray.data import ActorPoolStrategy

    # With two batches at a time, a model's steps stay full while the last rows of one of them finish.
    pool = ActorPoolStrategy(
        size=size.workers,
        max_concurrent_calls_per_actor=2,
        max_tasks_in_flight_per_actor=2,
        enable_true_multi_threading=True,
    )
    with warnings.catch_warnings():
        # Ray tries for ever by default, and has no other way yet to be told not to.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        return dataset.map_batches(
            actor,
            fn_constructor_args=(workers, size.cpus, task),
            batch_size=rows,
            batch_format="pyarrow",
            compute=pool,
            num_cpus=size.cpus,
            num_gpus=workers.gpus,
            max_restarts=workers.retries,
            max_task_retries=workers.retries,
        )


def _extended(dataset: Dataset, workers: Workers, task: Task) -> Dataset:
    from ray.data import Dataset

    if not isinstance(dataset, Dataset):
        raise ArgumentError(f"dataset must be a ray.data.Dataset, not {type(dataset).__name__}")
    if (schema := dataset.schema(fetch_if_missing=False)) and schema.names:
        task.check_inputs(schema.names)
    # Reading, splitting and writing are tasks, which would wait for ever if the workers held every CPU.
    size = workers._size(live_nodes(), spare_cpus=1)
    blocks = dataset.repartition(target_num_rows_per_block=task.batch_rows)
    blocks.context.raise_original_map_exception = True  # So that a caller can catch pyllm's errors by their types.
    return mapped(blocks, Worker, workers, size, task, task.batch_rows)


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, default=str).encode()).hexdigest()
