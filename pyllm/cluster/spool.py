"""A job's input, read once and kept on the disk, so that its results meet exactly the rows that they came from."""

import itertools
import json
import pickle
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from pyllm.cluster.reading import LINES, PROBLEM, objects_in, read_tables
from pyllm.cluster.tables import valid_text
from pyllm.errors import ArgumentError
from pyllm.formats.files import quoted

_MISFITS = (pa.ArrowException, OverflowError, UnicodeError)


class Spool:
    """The rows of some files, as tables of one schema."""

    def __init__(self, files: Sequence[Path], path: Path) -> None:
        self._path, self._chunks = path, 0
        self.rows = 0
        self.names: dict[str, None] = {}
        """The input's columns, in the order in which they first appear."""
        self._schema: pa.Schema | None = None
        with path.open("wb") as spool:
            for file in files:
                for table in read_tables(file):
                    self._note(table, file)
                    pickle.dump(table, spool)
        if self.rows and not self.names and (problem := next(iter(self))[PROBLEM][0].as_py()):
            raise ArgumentError(f"the input is neither JSON Lines nor Parquet: {problem}")
        if len(files) > 1 and not self.has_lines:
            self._check_widening()

    @property
    def has_lines(self) -> bool:
        return self._schema is None or self._schema == LINES

    def __iter__(self) -> Iterator[pa.Table]:
        with self._path.open("rb") as spool:
            for _ in range(self._chunks):
                if len(table := pickle.load(spool)):
                    yield pa.concat_tables([self._empty(), table], promote_options="permissive")

    def column_schema(self) -> pa.Schema:
        """The input's columns as Parquet can hold them. For JSON Lines, all rows decide the types."""
        if not self.has_lines:
            return self._schema
        types = dict.fromkeys(self.names, pa.null())
        mixed: set[str] = set()
        # The first pass widens the types, and the second makes sure that early values fit what they have become.
        for _ in range(2):
            for objects in map(objects_in, self):
                for name in types.keys() - mixed:
                    if (wider := _widened(types[name], [each.get(name) for each in objects])) is None:
                        mixed.add(name)
                    types[name] = wider
        mixed |= {name for name in types.keys() - mixed if _has_empty_struct(types[name])}
        if mixed:
            names = ", ".join(map(repr, sorted(mixed)))
            warnings.warn(f"no Parquet type holds all values of {names}, so they are written as text", stacklevel=2)
        return pa.schema((valid_text(name), pa.string() if name in mixed else kind) for name, kind in types.items())

    def columns(self, table: pa.Table, schema: pa.Schema) -> pa.Table:
        """One of its tables, in its `column_schema`."""
        if not self.has_lines:
            return table
        objects = objects_in(table)
        values = ([each.get(name) for each in objects] for name in self.names)
        arrays = [
            pa.array(map(_as_text, column) if kind == pa.string() else column, kind)
            for column, kind in zip(values, schema.types, strict=True)
        ]
        return pa.table(arrays, schema=schema)

    def _empty(self) -> pa.Table:
        return (self._schema or LINES).empty_table()

    def _check_widening(self) -> None:
        """A value may not fit the type that other files give its column, and the middle of a job is too late."""
        try:
            for _ in self:
                pass
        except pa.ArrowException as error:
            raise ArgumentError(f"the inputs' columns have types that do not go together: {error}") from None

    def _note(self, table: pa.Table, file: Path) -> None:
        schema = table.schema.remove_metadata()
        if self._schema is not None and self.has_lines != (schema == LINES):
            raise ArgumentError(f"the inputs must be all JSON Lines or all Parquet, and {quoted(file)} differs")
        try:
            self._schema = pa.unify_schemas([self._schema or schema, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise ArgumentError(f"the columns of {quoted(file)} do not go with the others: {error}") from None
        if not self.has_lines:  # A column that one file requires may be missing from another.
            self._schema = pa.schema(field.with_nullable(True) for field in self._schema)
        for names in objects_in(table) if self.has_lines else [schema.names]:
            self.names |= dict.fromkeys(names)
        self.rows += len(table)
        self._chunks += 1


def _widened(kind: pa.DataType, values: list[Any]) -> pa.DataType | None:
    """A type for the values that also holds those of `kind`, if there is one."""
    if _has_mixed_kinds(values):
        return None
    try:
        schemas = [pa.schema({"": each}) for each in (kind, pa.infer_type(values))]
        wider = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        pa.array(values, wider)
    except _MISFITS:
        return None
    return wider


def _has_mixed_kinds(values: list[Any]) -> bool:
    """At any depth. Arrow would make some of those alike, such as True and 1.0."""
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if kinds == {list}:
        return _has_mixed_kinds(list(itertools.chain.from_iterable(values)))
    if kinds == {dict}:
        return any(_has_mixed_kinds([value.get(name) for value in values]) for name in set().union(*values))
    return len(kinds) > 1 and kinds != {int, float}


def _has_empty_struct(kind: pa.DataType) -> bool:
    inner = [kind.field(index).type for index in range(kind.num_fields)]
    return any(map(_has_empty_struct, inner)) if inner else pa.types.is_struct(kind)


def _as_text(value: object) -> str | None:
    if value is None:
        return None
    return valid_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
