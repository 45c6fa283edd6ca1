"""The input of a job: files of JSON Lines or Parquet, as tables."""

import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pyllm import arguments
from pyllm.errors import ArgumentError
from pyllm.formats.files import StrPath, opened, quoted

LINE, PROBLEM = "pyllm.line", "pyllm.problem"
LINES = pa.schema({LINE: pa.large_string(), PROBLEM: pa.string()})
"""JSON Lines stay text, which keeps every value as it was written. A line is an object, or else has a problem."""

JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
PARQUET_SUFFIXES = (".parquet", ".pq")

_CHUNK_ROWS = 4096
_DEEPEST = 40
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def input_files(inputs: StrPath | Sequence[StrPath]) -> list[Path]:
    """A folder stands for its files in the order of their names, without those that writers hide."""
    files = []
    for given in inputs if isinstance(inputs, list | tuple) else [inputs]:
        if isinstance(given, str) and "://" in given:
            raise ArgumentError(f"{given!r} is not a local file; read it with ray.data, and pass the dataset")
        path = arguments.file_path("an input", given.rstrip(os.sep) if isinstance(given, str) else given)
        found = _files_in(path) if path.is_dir() else [path]
        if not found:
            raise ArgumentError(f"the folder {quoted(path)} has no .jsonl or .parquet files of its own")
        files += found
    if not files:
        raise ArgumentError("there is no input")
    return files


def read_tables(path: Path) -> Iterator[pa.Table]:
    """A file's rows, a chunk at a time. Its first bytes decide the format, whatever its name."""
    with opened(path, ArgumentError) as file:
        start = file.peek(4)[:4]
        try:
            if start == b"PAR1":
                parquet = pq.ParquetFile(file)
                yield parquet.schema_arrow.empty_table()
                for batch in parquet.iter_batches(_CHUNK_ROWS):
                    batch.validate(full=True)  # Text that is not UTF-8 would otherwise end the job when its turn comes.
                    yield pa.Table.from_batches([batch])
            else:
                lines = _lines(gzip.GzipFile(fileobj=file) if start[:2] == b"\x1f\x8b" else file, path)
                while chunk := list(itertools.islice(lines, _CHUNK_ROWS)):
                    yield pa.table(list(zip(*chunk, strict=True)), schema=LINES)
        except (pa.ArrowException, OSError, EOFError, zlib.error, UnicodeError) as error:
            raise ArgumentError(f"{quoted(path)} is damaged or cut short: {error}") from None


def objects_in(table: pa.Table) -> list[dict[str, Any]]:
    """The values of a table of `LINES`."""
    return [json.loads(line) if line else {} for line in table[LINE].to_pylist()]


def _files_in(folder: Path) -> list[Path]:
    """Spark and Ray name their JSON Lines .json. Beside files of the other names, such a file only describes them."""
    try:
        shown = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_")))
    except OSError as error:
        raise ArgumentError(f"cannot read {quoted(folder)}: {error.strerror}") from None

    def ending_in(*suffixes: str) -> list[Path]:
        return [path for path in shown if path.name.lower().endswith(suffixes)]

    return ending_in(*JSON_SUFFIXES, *PARQUET_SUFFIXES) or ending_in(".json", ".json.gz")


def _lines(file: io.BufferedReader | gzip.GzipFile, path: Path) -> Iterator[tuple[str | None, str | None]]:
    encoding = json.detect_encoding(file.peek(4)[:4])
    # Either way, what cannot be decoded becomes a surrogate, and spoils only its own line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    is_first = True
    for number, whole in enumerate(io.TextIOWrapper(file, encoding, errors), 1):
        # Files that were joined keep their byte order marks.
        if not (line := whole.lstrip("\ufeff").strip()):
            continue
        if is_first and re.match(r"\[\s*(\{|$)|\{$", line):
            raise ArgumentError(f"{quoted(path)} is one JSON document, and must have an object on each line instead")
        is_first = False
        if problem := _problem_of(line):
            yield None, f"line {number} of {quoted(path.name)} {problem}: {line[:80]!a}"
        else:
            yield line, None


def _problem_of(line: str) -> str | None:
    if _SURROGATE.search(line):
        return "has bytes that are not Unicode text; save the file as UTF-8"
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        return f"is not valid JSON at column {error.colno} ({error.msg})"
    except (RecursionError, ValueError):
        return "is nested too deeply, or has a number too long"
    if not isinstance(value, dict):
        return "is not a JSON object"
    return "is nested too deeply" if line.count("{") + line.count("[") > _DEEPEST and _is_too_deep(value) else None


def _is_too_deep(value: object) -> bool:
    """Later steps recurse, and must not find out in the middle of a job."""
    level = [value]
    for _ in range(_DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = list(itertools.chain.from_iterable(inner))
    return bool(level)
