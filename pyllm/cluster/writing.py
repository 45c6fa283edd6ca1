"""The output of a job: one file of JSON Lines or Parquet, which appears only when it is whole."""

import base64
import contextlib
import datetime
import gzip
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pyllm import arguments
from pyllm.cluster.reading import JSON_SUFFIXES, LINE, LINES, PARQUET_SUFFIXES
from pyllm.cluster.spool import Spool
from pyllm.cluster.tables import joined, values_in
from pyllm.errors import ArgumentError
from pyllm.formats.files import StrPath, quoted, replacing

Write: TypeAlias = Callable[[pa.Table, pa.Table], object]
"""Takes a table of the spool, and its results."""


def output_file(output: StrPath, inputs: Sequence[Path]) -> Path:
    path = arguments.file_path("the output", output)
    if not path.name.lower().endswith(JSON_SUFFIXES + PARQUET_SUFFIXES):
        raise ArgumentError(f"the output's name must end in .jsonl, .jsonl.gz or .parquet, unlike {quoted(path)}")
    if path.resolve() in {each.resolve() for each in inputs}:
        raise ArgumentError(f"{quoted(path)} is an input, so it cannot be the output too")
    return path


@contextlib.contextmanager
def writing(path: Path, spool: Spool, results: pa.Schema) -> Iterator[Write]:
    """The suffix decides the format."""
    name = path.name.lower()
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(replacing(path))
        except OSError as error:
            raise ArgumentError(f"cannot write {quoted(path)}: {error.strerror}") from None
        if name.endswith(PARQUET_SUFFIXES):
            columns = spool.column_schema()
            writer = stack.enter_context(pq.ParquetWriter(file, pa.schema([*columns, *results])))
            yield lambda table, added: writer.write_table(joined(spool.columns(table, columns), added))
        else:
            stream: BinaryIO | gzip.GzipFile = file
            if name.endswith(".gz"):
                stream = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file))
            yield lambda table, added: stream.writelines(_json_lines(table, added))


def _json_lines(table: pa.Table, results: pa.Table) -> Iterator[bytes]:
    lines = table[LINE].to_pylist() if table.schema == LINES else _json_rows(table)
    for line, added in zip(lines, _json_rows(results), strict=True):
        given = line[1:-1].strip() if line else ""
        yield ("{" + given + (", " if given else "") + added[1:] + "\n").encode()


def _json_rows(table: pa.Table) -> Iterator[str]:
    for index, field in enumerate(table.schema):
        if field.type == pa.list_(pa.float32()):  # By way of text, for the fewest digits that give the same float32.
            shortest = pc.cast(pc.cast(table[index], pa.list_(pa.string())), pa.list_(pa.float64()))
            table = table.set_column(index, field.name, shortest)
    for batch in table.to_batches(max_chunksize=64):  # As Python objects, embeddings take eight times the memory.
        for values in zip(*map(values_in, batch.columns), strict=True):
            row = dict(zip(batch.column_names, values, strict=True))
            try:
                yield json.dumps(row, ensure_ascii=False, allow_nan=False, default=_spelled)
            except ValueError:
                yield json.dumps(_finite(row), ensure_ascii=False, default=_spelled)


def _spelled(value: object) -> str:
    """What Parquet has and JSON lacks."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
