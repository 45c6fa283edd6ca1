"""Between Arrow's tables and Python's values."""

import decimal
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa


def joined(left: pa.Table, right: pa.Table) -> pa.Table:
    """The columns of both, side by side."""
    return pa.table([*left.columns, *right.columns], schema=pa.schema([*left.schema, *right.schema]))


def values_in(column: pa.Array | pa.ChunkedArray, **options: Any) -> list[Any]:
    """`to_pylist`, but a time beyond Python's years, which databases write for "never", becomes text."""
    try:
        return list(column.to_pylist(**options))
    except OverflowError:
        return [_value_of(scalar, **options) for scalar in column]


def fields_in(table: pa.Table, names: Collection[str]) -> list[dict[str, Any]]:
    """Some columns of a table, by row. Arrow gives every row and struct all fields, so nulls count as absent."""
    columns = {name: values_in(table[name], maps_as_pydicts="lossy") for name in table.column_names if name in names}
    return [_plain({name: values[index] for name, values in columns.items()}) for index in range(len(table))]


def valid_text(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def _value_of(scalar: pa.Scalar, **options: Any) -> Any:
    try:
        return scalar.as_py(**options)
    except OverflowError:
        if pa.types.is_struct(scalar.type):
            return {name: _value_of(entry, **options) for name, entry in scalar.items()}
        if pa.types.is_nested(scalar.type):
            return values_in(scalar.values, **options)
        return scalar.cast(pa.string()).as_py()


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items() if entry is not None}
    if isinstance(value, list):
        return [_plain(entry) for entry in value]
    if isinstance(value, np.ndarray):  # Ray keeps the arrays that a step returns, such as token ids, as tensors.
        return value.tolist()
    return float(value) if isinstance(value, decimal.Decimal) else value
