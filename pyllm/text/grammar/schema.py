"""JSON schemas as expressions of a Lark grammar."""

import json
from typing import Any


def json_expression(schema: Any, *, where: str, whitespace: int | None = None) -> str:
    """A `%json {...}` expression for a schema."""
    if isinstance(schema, type):
        schema = schema.model_json_schema()
    schema = json.loads(schema) if isinstance(schema, str) else {} if schema is True else schema
    most = 1 if whitespace is None else whitespace
    options = {"whitespace_pattern": f"[ \\n\\t]{{1,{most}}}"} if most else {"whitespace_flexible": False}
    return "%json " + json.dumps(schema | {"x-guidance": options})
