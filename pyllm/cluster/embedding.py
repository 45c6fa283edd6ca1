"""Embeddings for a batch of rows."""

import reprlib
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from pyllm import Model, arguments
from pyllm.cluster.tasks import LoraSources, Result, Row, Task, is_absent
from pyllm.errors import ArgumentError, Error

_OUTPUTS = pa.schema({"embedding": pa.list_(pa.float32())})


class Embedding(Task):
    def __init__(
        self,
        *,
        column: str = "text",
        normalize: bool = True,
        pooling: str | None = None,
        truncate: bool = False,
        prefix: str = "",
        batch_rows: int = 256,
        lora: LoraSources = None,
        **unknown: object,
    ) -> None:
        for name in unknown:
            raise ArgumentError(f"embedding has no option named {name!r}")
        super().__init__([column], _OUTPUTS, prefix=prefix, batch_rows=batch_rows, lora=lora)
        self._options: dict[str, Any] = {
            "normalize": arguments.flag("normalize", normalize),
            "pooling": None if pooling is None else arguments.choice("pooling", pooling, ["mean", "first", "last"]),
            "truncate": arguments.flag("truncate", truncate),
        }

    def _try_options(self, model: Model) -> None:
        if model.embed([[0]], lora=self._adapters, **self._options)[0].ndim != 1:
            raise ArgumentError("the model gives an embedding for each token, and a row holds one: name a pooling")

    def _compute(self, model: Model, rows: Sequence[Row]) -> list[Result]:
        """One bad text fails a list before any of it runs, so halving finds the bad ones at little cost."""
        try:
            vectors = model.embed([self._text_of(row) for row in rows], lora=self._adapters, **self._options)
        except Error as error:
            if len(rows) <= 1:
                return [type(error)(str(error).replace("text 0", "the text", 1))] * len(rows)
            middle = len(rows) // 2
            return self._compute(model, rows[:middle]) + self._compute(model, rows[middle:])
        return [{"embedding": vector} for vector in vectors]

    def _text_of(self, row: Row) -> str | list[int]:
        name = self.inputs[0]
        if is_absent(text := row.fields.get(name)):
            raise ArgumentError(f"the row has no {name!r}")
        if not isinstance(text, str | list):
            raise ArgumentError(f"{name} must be text or token ids, not {reprlib.repr(text)}")
        return text
