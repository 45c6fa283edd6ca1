"""Varied JSON schemas, for walks under a mask and for generation with a real model."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    name: str
    bounded: bool
    """Whether its values have a greatest size."""
    schema: Any


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def text(most, least=0):
    return {"type": "string", "minLength": least, "maxLength": most}


def integer(least, most):
    return {"type": "integer", "minimum": least, "maximum": most}


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def formatted(name):
    return {"type": "string", "format": name}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


BOOLEAN, NUMBER, NULL = {"type": "boolean"}, {"type": "number"}, {"type": "null"}

SCHEMAS = [
    Case("person", True, record(name=text(20, 1), age=integer(0, 120), member=BOOLEAN)),
    Case("optional properties", True, record("abc", a=BOOLEAN, b=integer(-5, 5), c=text(5), d=NULL)),
    Case("non-ASCII enum", True, record(città={"enum": ["Zürich", "東京", "São Paulo", "Київ", "🌍"]})),
    Case("mixed enum", True, {"enum": [1, 12, -2.5, 'a"b\\c\n', None, True, [1, "x"], {"k": {"é": []}}]}),
    Case("free numbers", True, record(count={"type": "integer"}, weight=NUMBER)),
    Case(
        "bounds",
        True,
        record(
            chance={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
            latitude={"type": "number", "minimum": -90, "maximum": 90},
            debt={"type": "number", "maximum": -0.55},
            year={"type": "integer", "exclusiveMinimum": 1899, "maximum": 2100},
        ),
    ),
    Case(
        "multiples",
        True,
        record(
            dozen={"type": "integer", "multipleOf": 12},
            stars={"type": "number", "multipleOf": 0.5, "minimum": 0, "maximum": 5},
            hours={"type": "number", "multipleOf": 0.25, "minimum": 0},
        ),
    ),
    Case(
        "anchored patterns",
        True,
        record(code={"type": "string", "pattern": r"^[A-Z]{3}-\d{4}$"}, colour={"pattern": "^#[0-9a-f]{6}$"}),
    ),
    Case(
        "searched pattern", True, record(note=text(12) | {"pattern": r"\d|^ok"}, path=text(8) | {"pattern": r'[\\"]$'})
    ),
    Case("dates", True, record(day=formatted("date"), at=formatted("date-time"), lasts=formatted("duration"))),
    Case("addresses", True, record(id=formatted("uuid"), v4=formatted("ipv4"), v6=formatted("ipv6"))),
    Case("email", True, record(email=formatted("email"))),
    Case("list of tags", True, array({"enum": ["red", "green", "blue"]}, 2, 5)),
    Case(
        "tuple",
        True,
        {"type": "array", "prefixItems": [text(6), integer(1, 9), BOOLEAN], "items": False, "minItems": 2},
    ),
    Case("matrix", True, array(array(integer(0, 9), 2, 2), 2, 3)),
    Case("anyOf", True, record(value={"anyOf": [text(8), integer(0, 999), NULL, record(inner=BOOLEAN)]})),
    Case("list of types", True, record(value={"type": ["string", "integer", "null"], "maxLength": 4, "minimum": 7})),
    Case(
        "$ref",
        True,
        record(start=ref("point"), end=ref("point")) | {"$defs": {"point": record(x=integer(-9, 9), y=integer(-9, 9))}},
    ),
    Case(
        "tagged oneOf",
        True,
        {
            "oneOf": [ref("cat"), ref("dog")],
            "$defs": {
                "cat": record(kind={"const": "cat"}, lives=integer(1, 9)),
                "dog": record(kind={"const": "dog"}, tricks=array(text(6), 0, 2)),
            },
        },
    ),
    Case(
        "allOf",
        True,
        {
            "allOf": [
                {"type": "object", "properties": {"id": integer(1, 500)}, "required": ["id"]},
                {"properties": {"id": {"minimum": 100}, "label": text(6)}, "required": ["label"]},
            ]
        },
    ),
    Case(
        "draft 4",
        True,
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "type": "array",
            "items": [{"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}],
            "additionalItems": {"$ref": "#/definitions/flag"},
            "minItems": 1,
            "maxItems": 3,
            "definitions": {"flag": BOOLEAN},
        },
    ),
    Case(
        "some of the properties",
        True,
        record("wxyz", w=BOOLEAN, x=BOOLEAN, y=NULL, z=text(2)) | {"minProperties": 2, "maxProperties": 3},
    ),
    Case("free text", False, record(title={"type": "string"}, words={"type": "array", "items": {"type": "string"}})),
    Case("tree", False, record(value=integer(0, 9), children=array({"$ref": "#"}, 0, 2))),
    Case(
        "linked list",
        False,
        ref("node") | {"$defs": {"node": record(item=text(4), next={"anyOf": [ref("node"), NULL]})}},
    ),
    Case(
        "map",
        False,
        {
            "type": "object",
            "properties": {"a": {"type": "integer"}},
            "patternProperties": {"^x_": BOOLEAN},
            "additionalProperties": text(3),
            "required": ["a"],
        },
    ),
    Case("any JSON", False, {}),
]
