"""Checks a JSON schema and reads it into a graph, whatever its draft. Each error names its place by a JSON pointer."""

from __future__ import annotations

import difflib
import json
import re
import reprlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from pyllm.arguments import check_text
from pyllm.errors import ArgumentError, GrammarError
from pyllm.text.grammar import budget
from pyllm.text.grammar.expressions import MOST_REPEATS, Expression, match_ends
from pyllm.text.grammar.formats import INTEGER_FORMATS, STRING_FORMATS, UNENFORCEABLE_FORMATS
from pyllm.text.grammar.patterns import read_pattern, read_regex
from pyllm.text.keywords import ANNOTATIONS, is_annotation

# A "fraction" is a number that is not an integer, so that no value has two types.
TYPES = ("object", "array", "string", "integer", "fraction", "boolean", "null")
NUMBERS = frozenset({"integer", "fraction"})

_DRAFTS = {"draft-04": 4, "draft-06": 6, "draft-07": 7, "draft/2019-09": 2019, "draft/2020-12": 2020}
_FIRST_DRAFT = {"const": 6, "propertyNames": 6, "prefixItems": 2020}
_KEYWORDS_OF = {
    "object": "properties required additionalProperties patternProperties propertyNames minProperties maxProperties",
    "array": "items prefixItems additionalItems minItems maxItems uniqueItems",
    "string": "minLength maxLength pattern",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf ge gt le lt",
}
_TYPE_OF_KEYWORD = {keyword: name for name, keywords in _KEYWORDS_OF.items() for keyword in keywords.split()}
_ENFORCED = {*_TYPE_OF_KEYWORD, "type", "enum", "const", "format", "$ref", "allOf", "anyOf", "oneOf"}
_UNENFORCEABLE = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "contentSchema", "$vocabulary"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")

_Path = tuple[str, ...]


@dataclass(eq=False)
class Pattern:
    """The strings in which every validator finds a regex, and those in which some validator does."""

    narrow: Expression
    wide: Expression

    def matches(self, text: str, *, widely: bool) -> bool:
        return len(text) in match_ends(self.wide if widely else self.narrow, text, {0})


@dataclass(eq=False)
class Schema:
    """What one object of a schema demands."""

    place: str
    types: frozenset[str] = frozenset(TYPES)
    implied_types: frozenset[str] = frozenset()
    """The types that its keywords are about."""
    values: list[Any] | None = None
    """The scalars that it allows. An array or an object in an `enum` becomes a schema in `any_of`."""

    all_of: list[Schema] = field(default_factory=list)
    any_of: list[list[Schema]] = field(default_factory=list)
    one_of: list[Schema] = field(default_factory=list)
    overridden_by: Schema | None = None
    """Up to draft 7, validators look only at the `$ref` of an object that has one."""

    sizes: dict[str, int] = field(default_factory=dict)
    """`minLength`, `maxItems` and the like."""
    lower: list[tuple[float, bool]] = field(default_factory=list)
    upper: list[tuple[float, bool]] = field(default_factory=list)
    """Bounds, each with whether it is exclusive."""
    step: float | None = None
    patterns: list[Expression] = field(default_factory=list)
    forbidden_patterns: list[Expression] = field(default_factory=list)

    prefix: list[Schema] = field(default_factory=list)
    items: Schema | None = None
    unique_at: str = ""
    """The place of `uniqueItems`, if that is true."""

    properties: dict[str, Schema] = field(default_factory=dict)
    lists_properties: bool = False
    required: list[str] = field(default_factory=list)
    pattern_properties: list[tuple[Pattern, Schema]] = field(default_factory=list)
    additional: Schema | None = None
    names: Schema | None = None


def is_model(schema: object) -> bool:
    """Whether this is a Pydantic class, told without importing Pydantic."""
    return isinstance(schema, type) and hasattr(schema, "model_json_schema")


def read_schema(document: Any, where: str) -> Schema:
    """The graph of a schema that is given as a dict, a boolean, JSON text or a Pydantic class."""
    if is_model(document):
        try:
            document = document.model_json_schema()
        except Exception as error:
            raise GrammarError(f"{where}: {document.__name__} has no JSON schema: {error}") from error
    elif isinstance(document, str):
        budget.expect(where, len(document), budget.LARK_LENGTH)
        try:
            document = json.loads(document.removeprefix("\ufeff"))
        except ValueError as error:
            raise GrammarError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(document, Mapping | bool):
        raise GrammarError(f"{where} must be a dict, True, JSON text or a Pydantic class, not {reprlib.repr(document)}")
    budget.expect_small_schema(document, where)
    return _Reader(_unwrapped(document), where).read()


def _unwrapped(document: Any) -> Any:
    """The schema within one of the forms in which OpenAI's API takes it. None of them is a schema itself."""
    match document:
        case {"type": "json_schema", "json_schema": Mapping() as inner, **others} if not others:
            return _unwrapped(inner)
        case {"schema": Mapping() as schema, **others} if others.pop("type", "json_schema") == "json_schema":
            return schema if others.keys() <= {"name", "description", "strict"} else document
    return document


def types_named(name: str) -> frozenset[str]:
    return NUMBERS if name == "number" else frozenset({name})


class _Reader:
    def __init__(self, document: Any, where: str) -> None:
        self._document, self._where = document, where
        self._schemas: dict[_Path, Schema] = {}
        self._pending: list[_Path] = []
        self._draft = self._read_draft()
        self._bases: dict[_Path, str] = {}
        self._addresses: dict[str, _Path] = {}
        self._index(document, (), "file:///")

    def read(self) -> Schema:
        root = self._schema(())
        for path in self._pending:
            self._fill(self._schemas[path], path)
        finished: set[Schema] = set()
        for schema in self._schemas.values():
            _refuse_cycles(schema, set(), finished)
        return root

    def _place(self, path: _Path) -> str:
        pointer = "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in path)
        return f"{self._where} at {pointer}" if path else self._where

    def _error(self, path: _Path, message: str) -> GrammarError:
        return GrammarError(f"{self._place(path)}: {message}")

    def _at(self, path: _Path) -> Any:
        budget.tick()
        value = self._document
        for step in path:
            value = value[int(step)] if isinstance(value, list | tuple) else value[step]
        return value

    def _expect(self, path: _Path, is_right: bool, what: str) -> None:
        if not is_right:
            raise self._error(path, f"this must be {what}, not {reprlib.repr(self._at(path))}")

    def _read_draft(self) -> int | None:
        """The declared draft. Without one, each keyword is taken in whichever form it has."""
        address = self._document.get("$schema") if isinstance(self._document, Mapping) else None
        if address is None or re.fullmatch(r"https?://json-schema\.org/schema#?", str(address)):
            return None
        for name, draft in _DRAFTS.items():
            if f"json-schema.org/{name}/schema" in str(address):
                return draft
        raise self._error(("$schema",), f"{address!r} is not a draft of JSON Schema from 4 to 2020-12")

    def _index(self, value: Any, path: _Path, base: str) -> None:
        """Note the addresses that `$id` and `$anchor` give to subschemas."""
        budget.tick()
        if isinstance(value, list | tuple):
            for index, entry in enumerate(value):
                self._index(entry, (*path, str(index)), base)
        elif isinstance(value, Mapping):
            if isinstance(name := value.get("id" if self._draft == 4 else "$id"), str):
                base, anchor = _joined(base, name)
                self._addresses.setdefault(f"{base}#{anchor}", path)
            if isinstance(name := value.get("$anchor"), str):
                self._addresses.setdefault(f"{base}#{name}", path)
            self._addresses.setdefault(f"{base}#", path)
            self._bases[path] = base
            for keyword, inner in value.items():
                if keyword in _NAMED_SCHEMAS and isinstance(inner, Mapping):
                    for name, entry in inner.items():
                        self._index(entry, (*path, keyword, name), base)
                elif keyword not in ("enum", "const", "default", "examples"):
                    self._index(inner, (*path, keyword), base)

    def _schema(self, path: _Path) -> Schema:
        """The node for a subschema, which is filled in later: it may refer to itself."""
        if path not in self._schemas:
            self._expect(path, isinstance(self._at(path), Mapping | bool), "a schema (an object or a boolean)")
            self._schemas[path] = Schema(self._place(path))
            self._pending.append(path)
        return self._schemas[path]

    def _entries(self, path: _Path, *, least: int = 0) -> list[_Path]:
        value = self._at(path)
        self._expect(path, isinstance(value, list | tuple) and len(value) >= least, "a list" + " with entries" * least)
        return [(*path, str(index)) for index in range(len(value))]

    def _members(self, path: _Path) -> list[tuple[str, _Path]]:
        self._expect(path, isinstance(self._at(path), Mapping), "an object")
        return [(self._text(path, name), (*path, name)) for name in self._at(path)]

    def _text(self, path: _Path, value: Any) -> str:
        try:
            check_text(value, reprlib.repr(value))
        except ArgumentError as error:
            raise self._error(path, str(error)) from None
        return str.__str__(value)

    def _number(self, path: _Path) -> float:
        value = self._at(path)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        self._expect(path, is_number and abs(value) <= sys.float_info.max, "a finite number")
        return float(value) if isinstance(value, float) else int(value)

    def _fill(self, schema: Schema, path: _Path) -> None:
        keywords = self._at(path)
        if isinstance(keywords, bool):
            schema.types = schema.types if keywords else frozenset()
            return
        for keyword, at in self._members(path):
            if keyword == "x-guidance":
                raise self._error(at, "a schema cannot set llguidance's options; for whitespace, pass json_whitespace")
            if is_annotation(keyword, keywords[keyword]):
                continue
            if keyword == "not" and (keywords[keyword] is True or keywords[keyword] == {}):  # Zod's `undefined`.
                schema.all_of.append(Schema(self._place(at), frozenset()))
            elif keyword in _ENFORCED:
                if self._draft and self._draft < _FIRST_DRAFT.get(keyword, 0):
                    raise self._error(at, f"the draft that $schema names does not have {keyword}")
                if keyword in _TYPE_OF_KEYWORD:
                    schema.implied_types |= types_named(_TYPE_OF_KEYWORD[keyword])
                self._read_keyword(schema, keywords, at)
            elif keyword in _UNENFORCEABLE:
                raise self._error(at, f"{keyword} cannot be enforced")
            else:
                similar = difflib.get_close_matches(keyword, _ENFORCED | ANNOTATIONS, 1, 0.75)
                hint = f"did you mean {similar[0]}?" if similar else "an annotation of your own can start with x-"
                raise self._error(at, f"{keyword!r} is not a keyword of JSON Schema; {hint}")

    def _read_keyword(self, schema: Schema, keywords: Mapping[str, Any], at: _Path) -> None:
        keyword, value = at[-1], keywords[at[-1]]
        match keyword:
            case "type":
                names = value if isinstance(value, list | tuple) else [value]
                known = ("object", "array", "string", "integer", "number", "boolean", "null")
                self._expect(at, bool(names) and all(name in known for name in names), f"among {', '.join(known)}")
                schema.types = frozenset().union(*map(types_named, names))
            case "const":
                schema.all_of.append(self._constants([at]))
            case "enum":
                schema.all_of.append(self._constants(self._entries(at, least=1)))
            case "$ref":
                schema.all_of.append(self._schema(self._target(at)))
                schema.overridden_by = schema.all_of[-1] if self._draft and self._draft <= 7 else None
            case "allOf":
                schema.all_of += map(self._schema, self._entries(at, least=1))
            case "anyOf":
                schema.any_of.append([self._schema(entry) for entry in self._entries(at, least=1)])
            case "oneOf":
                schema.one_of += map(self._schema, self._entries(at, least=1))
            case "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties":
                self._expect(at, self._number(at) >= 0 and value % 1 == 0, "an integer of at least 0")
                self._expect(at, keyword.startswith("max") or value <= MOST_REPEATS, f"at most {MOST_REPEATS}")
                schema.sizes[keyword] = min(int(value), MOST_REPEATS)
            case "minimum" | "maximum":
                exclusive = keywords.get(f"exclusive{keyword.title()}") is True
                (schema.lower if keyword == "minimum" else schema.upper).append((self._number(at), exclusive))
            case "exclusiveMinimum" | "exclusiveMaximum" if isinstance(value, bool) and self._draft in (None, 4):
                if (bound := keyword.removeprefix("exclusive").lower()) not in keywords:
                    raise self._error(at, f"as a boolean, this needs {bound} beside it")
            case "exclusiveMinimum" | "exclusiveMaximum":
                self._expect(at, self._draft != 4, "a boolean in draft 4")
                (schema.lower if keyword == "exclusiveMinimum" else schema.upper).append((self._number(at), True))
            case "ge" | "gt" | "le" | "lt":
                # Pydantic leaves a bound under its own name if the field has a validator or is a union.
                (schema.lower if keyword[0] == "g" else schema.upper).append((self._number(at), keyword[1] == "t"))
            case "multipleOf":
                self._expect(at, self._number(at) > 0, "above 0")
                schema.step = self._number(at)
            case "pattern":
                wanted, schema.forbidden_patterns = read_pattern(self._text(at, value), self._place(at))
                schema.patterns += wanted
            case "format":
                self._read_format(schema, at, self._text(at, value))
            case "items" if not isinstance(value, list | tuple):
                schema.items = self._schema(at)
            case "items" | "prefixItems":
                if keyword == "items" and (self._draft == 2020 or "prefixItems" in keywords):
                    raise self._error(at, "since draft 2020-12, a list of schemas goes in prefixItems")
                schema.prefix += map(self._schema, self._entries(at))
            case "additionalItems":
                if isinstance(keywords.get("items"), list | tuple):
                    schema.items = self._schema(at)
                elif value is not True:
                    raise self._error(at, "this has no effect unless items is a list")
            case "uniqueItems":
                self._expect(at, isinstance(value, bool), "a boolean")
                schema.unique_at = self._place(at) if value else ""
            case "properties":
                schema.properties = {name: self._schema(inner) for name, inner in self._members(at)}
                schema.lists_properties = True
            case "required":
                schema.required = [self._text(entry, self._at(entry)) for entry in self._entries(at)]
            case "patternProperties":
                for source, inner in self._members(at):
                    readings = (read_regex(source, self._place(inner), search=True, widely=w) for w in (False, True))
                    schema.pattern_properties.append((Pattern(*readings), self._schema(inner)))
            case "additionalProperties":
                schema.additional = self._schema(at)
            case "propertyNames":
                schema.names = self._schema(at)

    def _read_format(self, schema: Schema, at: _Path, name: str) -> None:
        if name in STRING_FORMATS:
            schema.patterns.append(read_regex(f"(?a){STRING_FORMATS[name]}", name))
            schema.implied_types |= {"string"}
        elif name in INTEGER_FORMATS:
            least, most = INTEGER_FORMATS[name]
            schema.lower.append((least, False))
            schema.upper.append((most, False))
        # Beside its definition, a format of the author's own is a label.
        elif name in UNENFORCEABLE_FORMATS or self._at(at[:-1]).keys().isdisjoint({"pattern", "enum", "const"}):
            raise self._error(at, f"the format {name!r} cannot be enforced; use a pattern")

    def _target(self, at: _Path) -> _Path:
        reference = self._text(at, self._at(at))
        base, fragment = _joined(self._bases.get(at[:-1], self._bases[()]), reference)
        if f"{base}#" not in self._addresses:
            raise self._error(at, f"{reference!r} is in another document, and none is fetched")
        try:
            if not fragment.startswith("/"):
                return self._addresses[f"{base}#{fragment}"]
            steps = (step.replace("~1", "/").replace("~0", "~") for step in fragment.split("/")[1:])
            self._at(path := (*self._addresses[f"{base}#"], *steps))
        except (LookupError, TypeError, ValueError):
            raise self._error(at, f"{reference!r} points to nothing") from None
        return path

    def _constants(self, paths: list[_Path]) -> Schema:
        """A schema that allows just the values at some paths."""
        place = self._place(paths[0][:-1])
        scalars: list[Any] = []
        options = []
        for path in paths:
            value = self._at(path)
            if isinstance(value, Mapping):
                members = {name: self._constants([inner]) for name, inner in self._members(path)}
                options.append(Schema(place, frozenset({"object"}), properties=members, required=list(members)))
                options[-1].additional = Schema(place, frozenset())
            elif isinstance(value, list | tuple):
                entries = [self._constants([entry]) for entry in self._entries(path)]
                sizes = dict.fromkeys(("minItems", "maxItems"), len(entries))
                options.append(Schema(place, frozenset({"array"}), prefix=entries, sizes=sizes))
            elif isinstance(value, str):
                scalars.append(self._text(path, value))
            else:
                self._expect(path, value is None or isinstance(value, int | float), "a JSON value")
                scalars.append(value if value is None or isinstance(value, bool) else self._number(path))
        listed = Schema(place, values=scalars)
        return Schema(place, any_of=[[listed, *options]]) if options else listed


def _joined(base: str, reference: str) -> tuple[str, str]:
    """The document that a reference is in, and its fragment."""
    address, _, fragment = reference.partition("#")
    try:
        return urldefrag(urljoin(base, address)).url if address else base, unquote(fragment)
    except ValueError:
        return address, fragment


def _in_place(schema: Schema) -> Iterator[Schema]:
    for group in (schema.all_of, schema.one_of, *schema.any_of):
        yield from group


def _refuse_cycles(schema: Schema, entered: set[Schema], finished: set[Schema]) -> None:
    if schema in finished:
        return
    if schema in entered:
        raise GrammarError(f"{schema.place}: this refers to itself with no array or object in between")
    entered.add(schema)
    for inner in _in_place(schema):
        _refuse_cycles(inner, entered, finished)
    finished.add(schema)
