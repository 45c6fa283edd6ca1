"""Looks into JSON Schemas, for the formats whose arguments are not JSON."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from pyllm.text.keywords import is_annotation
from pyllm.text.replies.rules import ANY_TEXT

_MOST_REPEATS = 1_000_000
_MAX_BRANCHES = 64


class Member(NamedTuple):
    name: str
    schema: "Schema"
    is_required: bool


@dataclass(frozen=True, eq=False)
class Schema:
    """A part of the schema `root`. It may be invalid, since only a grammar needs it to be otherwise."""

    source: Any
    root: dict[str, Any]

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """Those that restrict a value."""
        if not isinstance(self.source, dict):
            return {"enum": []} if self.source is False else {}
        return {key: value for key, value in self.source.items() if not is_annotation(key, value)}

    @cached_property
    def branches(self) -> list["Schema"]:
        """Schemas whose union is this one, with references followed and unions taken apart as far as they can be."""
        found, waiting = [], [self]
        for _ in range(_MAX_BRANCHES):
            if not waiting:
                break
            schema = waiting.pop(0)
            if (parts := schema._parts()) is None:
                found.append(schema)
            else:
                waiting += parts
        return found + waiting

    @property
    def type(self) -> str | None:
        return name if isinstance(name := self.keywords.get("type"), str) else None

    @property
    def values(self) -> list[Any] | None:
        """Every value that it allows, if it does nothing but list them."""
        values = [self.keywords["const"]] if "const" in self.keywords else self.keywords.get("enum")
        if not isinstance(values, list) or not (self.has_only("const") or self.has_only("enum")):
            return None
        return [value for value in values if self.type is None or is_of_type(value, self.type)]

    @property
    def text_shape(self) -> str | None:
        """A terminal for its values, if they are strings limited by nothing but their length."""
        if self.type != "string" or not self.has_only("minLength", "maxLength"):
            return None
        least, most = self.size("Length")
        return ANY_TEXT if self.has_only() else f"/(?s:.{{{least},{'' if most is None else most}}})/"

    @property
    def members(self) -> list[Member] | None:
        """An object's named members, if it restricts each of them on its own."""
        properties, required = self.keywords.get("properties", {}), self.keywords.get("required", [])
        is_valid = isinstance(properties, dict) and isinstance(required, list)
        if not is_valid or self.type != "object" or not self.has_only("properties", "required", "additionalProperties"):
            return None
        names = [name for name in dict.fromkeys([*properties, *required]) if properties.get(name) is not False]
        return [Member(name, self.member(name), name in required) for name in names]

    def size(self, of: str) -> tuple[int, int | None]:
        """The least and the most "Length" or "Items", which some generators write as floats, or as the largest int."""
        least, most = (
            int(min(value, _MOST_REPEATS)) if isinstance(value, int | float) and value >= 0 else None
            for value in map(self.keywords.get, (f"min{of}", f"max{of}"))
        )
        return least or 0, most

    def member(self, name: str) -> "Schema":
        """The schema of an object's member."""
        for branch in self.branches:
            if isinstance(properties := branch.keywords.get("properties"), dict) and name in properties:
                return self.part(properties[name])
        return self.part(self.keywords.get("additionalProperties") or True)

    def part(self, source: Any) -> "Schema":
        return Schema(source, self.root)

    def has_only(self, *keywords: str) -> bool:
        """Whether it restricts nothing but these and the type."""
        return self.keywords.keys() <= {"type", *keywords}

    def standalone(self) -> Any:
        """The schema, with the root to which its references point."""
        moved = _with_references_moved(self.keywords)
        return moved if moved == self.keywords else moved | {"$defs": {"root": _with_references_moved(self.root)}}

    def _parts(self) -> list["Schema"] | None:
        match self.keywords:
            case {"$ref": str(reference), **others} if others in ({}, {"type": "object", "properties": {}}):
                return self._followed(reference)
            case {"anyOf": list(parts), **others} | {"allOf": [_] as parts, **others} if not others:
                return list(map(self.part, parts))
            case {"type": list(names)}:
                return [self.part(self.keywords | {"type": name}) for name in names]
        return None

    def _followed(self, reference: str) -> list["Schema"] | None:
        start, *steps = unquote(reference).split("/")
        target: Any = self.root if start == "#" else None
        for step in steps:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return None if target is None else [self.part(target)]


def union(schemas: list[Schema]) -> Schema:
    first, *others = schemas
    return first.part({"anyOf": [schema.source for schema in schemas]}) if others else first


def is_of_type(value: Any, name: str) -> bool:
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    kind = kinds.get(type(value), "null")
    return kind == name or (kind, name) == ("integer", "number")


def _with_references_moved(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_references_moved, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _with_references_moved(item) for key, item in value.items() if key != "$id" or isinstance(item, dict)}
    if isinstance(reference := value.get("$ref"), str) and reference.partition("/")[0] == "#":
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved
