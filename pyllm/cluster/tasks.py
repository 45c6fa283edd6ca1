"""What generation and embedding have in common: rows in, and columns of a fixed schema out."""

import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from pyllm import Adapter, Model, arguments, formats
from pyllm.cluster.tables import valid_text
from pyllm.cluster.workers import portable
from pyllm.errors import ArgumentError, DeviceError, Error, OutOfMemoryError, StateError
from pyllm.formats.files import StrPath

LoraSources: TypeAlias = StrPath | Sequence[StrPath] | Mapping[str, float] | None
Result: TypeAlias = dict[str, Any] | Error


class Row(NamedTuple):
    fields: dict[str, Any]
    key: str
    """Tells it from other rows, and is the same each time that it is tried."""
    problem: str | None = None
    """Why it could not be read."""


class Task(ABC):
    """It is checked where the job starts, and then sent to each worker."""

    def __init__(
        self, inputs: Sequence[str], outputs: pa.Schema, *, prefix: str, batch_rows: int, lora: LoraSources
    ) -> None:
        for name in (*inputs, prefix):
            if not isinstance(name, str):
                raise ArgumentError(f"a column's name or prefix must be a string, not {reprlib.repr(name)}")
        self.inputs = inputs
        """A row needs one of these fields."""
        self.fields = set(inputs)
        """All that it reads."""
        self.batch_rows = arguments.integer("batch_rows", batch_rows, 1)
        self._outputs = outputs.append(pa.field("error", pa.string()))
        self.schema = pa.schema(field.with_name(prefix + field.name) for field in self._outputs)
        self._lora = _lora_scales(lora)
        self._adapters: list[Adapter] = []

    def download(self) -> None:
        """Fetches the adapters, for a Ray that cannot reach the hub."""
        self._lora = {formats.resolve(source, adapter=True).absolute(): scale for source, scale in self._lora.items()}

    def check_columns(self, names: Collection[str]) -> None:
        if taken := [name for name in self.schema.names if name in names]:
            raise ArgumentError(f"the input already has a column {taken[0]!r}; give the results' columns a prefix")

    def check_inputs(self, names: Collection[str]) -> None:
        """`names` are those of a whole input. If they lack what every row needs, the mistake is the job's."""
        if not any(name in names for name in self.inputs):
            wanted, found = " or ".join(map(repr, self.inputs)), reprlib.repr(list(names))
            raise ArgumentError(f"the input has no column {wanted}, only {found}; name the column to read")
        self.check_columns(names)

    def prepare(self, model: Model) -> None:
        """Runs once in each worker, and raises what would be wrong with every row."""
        self._adapters = [model.load_lora(source, scale) for source, scale in self._lora.items()]
        self._try_options(model)

    def run(self, model: Model, rows: Sequence[Row]) -> pa.Table:
        """One row of `schema` for each of `rows`."""
        computed = iter(self._compute(model, [row for row in rows if row.problem is None]))
        results = [next(computed) if row.problem is None else ArgumentError(row.problem) for row in rows]
        table = pa.Table.from_pylist([_fields_of(result) for result in results], self._outputs)
        return table.rename_columns(self.schema.names)

    @abstractmethod
    def _try_options(self, model: Model) -> None: ...

    @abstractmethod
    def _compute(self, model: Model, rows: Sequence[Row]) -> Sequence[Result]: ...


def is_absent(value: object) -> bool:
    """pandas writes NaN for what is missing."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _lora_scales(lora: LoraSources) -> dict[StrPath, float]:
    if isinstance(lora, Mapping):
        return {portable("lora", source): scale for source, scale in lora.items()}
    sources = [] if lora is None else lora if isinstance(lora, list | tuple) else [lora]
    return {portable("lora", source): 1.0 for source in sources}


def _fields_of(result: Result) -> dict[str, Any]:
    if isinstance(result, DeviceError | OutOfMemoryError | StateError):  # These are no fault of the row's.
        raise result
    if isinstance(result, Error):
        return {"error": valid_text(f"{type(result).__name__}: {result}")}
    return result
