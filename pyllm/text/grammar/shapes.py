"""Multiplies out `allOf`, `anyOf`, `oneOf` and `$ref`, leaving alternatives whose demands all hold at once.

What is written is a subset of what is valid: a schema that speaks only of objects gets an object, and one that lists
properties gets no others unless it asks for them.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyllm.errors import GrammarError
from pyllm.text.grammar import budget
from pyllm.text.grammar.schema import NUMBERS, TYPES, Pattern, Schema

_MOST_SHAPES = 5000
_PROOF_DEPTH = 4


@dataclass(frozen=True)
class Shape:
    parts: tuple[Schema, ...] = ()
    rivals: tuple[tuple[Schema, Schema], ...] = ()
    """Each branch of a `oneOf` that a value must not match, after the branch that was taken."""

    @functools.cached_property
    def valid_types(self) -> frozenset[str]:
        types = frozenset(TYPES).intersection(*(part.types for part in self.parts))
        return types if self.values is None else types.intersection(map(type_of, self.values))

    @functools.cached_property
    def types(self) -> frozenset[str]:
        """The types that are written."""
        implied = frozenset().union(*(part.implied_types for part in self.parts))
        return implied if implied and len(self.valid_types) == len(TYPES) else self.valid_types

    @functools.cached_property
    def values(self) -> list[Any] | None:
        lists = [part.values for part in self.parts if part.values is not None]
        if not lists:
            return None
        common = set.intersection(*({_identity(value) for value in values} for values in lists))
        return [value for value in lists[0] if _identity(value) in common]

    @functools.cached_property
    def required(self) -> dict[str, None]:
        return {name: None for part in self.parts for name in part.required}

    @functools.cached_property
    def names(self) -> dict[str, None]:
        """The properties that it names, in the order in which they are written."""
        return {name: None for part in self.parts for name in part.properties} | self.required

    @functools.cached_property
    def is_open(self) -> bool:
        """Whether properties that it does not name are written."""
        if any(part.additional and not part.additional.types and not part.pattern_properties for part in self.parts):
            return False
        asks = any(part.additional or part.pattern_properties for part in self.parts)
        lists = any(part.lists_properties for part in self.parts)
        return asks or not lists or self.size("Properties")[0] > len(self.names)

    @property
    def name_patterns(self) -> list[Pattern]:
        return [pattern for part in self.parts for pattern, _ in part.pattern_properties]

    @property
    def lower(self) -> list[tuple[float, bool]]:
        return [bound for part in self.parts for bound in part.lower]

    @property
    def upper(self) -> list[tuple[float, bool]]:
        return [bound for part in self.parts for bound in part.upper]

    def size(self, of: str) -> tuple[int, int | None]:
        """The least and the most "Length", "Items" or "Properties"."""
        least = max((part.sizes.get(f"min{of}", 0) for part in self.parts), default=0)
        return least, min((part.sizes[f"max{of}"] for part in self.parts if f"max{of}" in part.sizes), default=None)

    def item(self, index: int) -> list[Schema]:
        found = (part.prefix[index] if index < len(part.prefix) else part.items for part in self.parts)
        return [schema for schema in found if schema]

    def member(self, name: str | None, *, possibly: Container[Pattern], surely: Container[Pattern]) -> list[Schema]:
        """What a property's value must satisfy, given the patterns that its name possibly has and surely has."""
        budget.tick()
        found = []
        for part in self.parts:
            found += [schema for pattern, schema in part.pattern_properties if pattern in possibly]
            if name is not None and name in part.properties:
                found.append(part.properties[name])
            elif part.additional and not any(pattern in surely for pattern, _ in part.pattern_properties):
                found.append(part.additional)
        return found

    def named_member(self, name: str, *, loosely: bool = False) -> list[Schema]:
        wide, narrow = ([one for one in self.name_patterns if one.matches(name, widely=w)] for w in (True, False))
        return self.member(name, possibly=narrow if loosely else wide, surely=wide if loosely else narrow)


def type_of(value: Any) -> str:
    if value is None or isinstance(value, bool | str):
        return "null" if value is None else "boolean" if isinstance(value, bool) else "string"
    return "fraction" if value % 1 else "integer"


def distinct(values: Iterable[Any]) -> list[Any]:
    return list({_identity(value): value for value in values}.values())


def shapes_of(schemas: Iterable[Schema]) -> list[Shape]:
    """The alternatives for a value that satisfies all the schemas."""
    shapes = _expanded(schemas, loosely=False)
    for shape in shapes:
        for taken, rival in shape.rivals:
            if not all(_excludes(shape, other, _PROOF_DEPTH) for other in _expanded([rival], loosely=True)):
                raise GrammarError(
                    f"{taken.place}: oneOf cannot be enforced, as a value of this branch might also match branch "
                    f"{rival.place.rpartition('/')[2]}; use anyOf, or require a property whose const tells them apart"
                )
    return shapes


def _expanded(schemas: Iterable[Schema], *, loosely: bool, start: Shape | None = None) -> list[Shape]:
    """`loosely` takes the reading under which the most values are valid."""
    shapes = [start or Shape()]
    for schema in schemas:
        shapes = _bounded(schema, (found for shape in shapes for found in _with_schema(shape, schema, loosely)))
    return shapes


def _with_schema(shape: Shape, schema: Schema, loosely: bool) -> list[Shape]:
    budget.tick()
    if loosely and schema.overridden_by:
        return _with_schema(shape, schema.overridden_by, loosely)
    if schema in shape.parts:
        return [shape]
    shape = Shape((*shape.parts, schema), shape.rivals)
    shapes = _expanded(schema.all_of, loosely=loosely, start=shape) if shape.valid_types else []

    def branches(bases: list[Shape], group: list[Schema]) -> Iterator[Shape]:
        for base in bases:
            for taken in group:
                rivals = [(taken, other) for other in schema.one_of if group is schema.one_of and other is not taken]
                yield from _with_schema(Shape(base.parts, (*base.rivals, *rivals)), taken, loosely)

    for group in filter(None, [*schema.any_of, schema.one_of]):
        shapes = _bounded(schema, branches(shapes, group))
    return shapes


def _bounded(schema: Schema, shapes: Iterable[Shape]) -> list[Shape]:
    kept = []
    for shape in shapes:
        kept.append(shape)
        if len(kept) > _MOST_SHAPES:
            raise GrammarError(f"{schema.place}: this multiplies out to more than {_MOST_SHAPES} alternatives")
    return kept


def _excludes(written: Shape, valid: Shape, depth: int) -> bool:
    """Whether it is sure that no value written for one shape is valid for another."""
    budget.tick()
    types = written.types & valid.valid_types
    if written.values is not None and valid.values is not None:
        return {_identity(value) for value in written.values}.isdisjoint(map(_identity, valid.values))

    def apart(mine: list[Schema], theirs: list[Schema]) -> bool:
        others = _expanded(theirs, loosely=True)
        return all(_excludes(one, other, depth - 1) for one in _expanded(mine, loosely=False) for other in others)

    def sizes_differ(of: str) -> bool:
        (least, most), (other_least, other_most) = written.size(of), valid.size(of)
        return (most is not None and most < other_least) or (other_most is not None and other_most < least)

    def objects_differ() -> bool:
        if not written.is_open and not valid.required.keys() <= written.names.keys():
            return True
        names = written.required | valid.required if depth else {}
        return any(apart(written.named_member(name), valid.named_member(name, loosely=True)) for name in names)

    def arrays_differ() -> bool:
        present = min(max(written.size("Items")[0], valid.size("Items")[0]), _PROOF_DEPTH) if depth else 0
        return sizes_differ("Items") or any(apart(written.item(index), valid.item(index)) for index in range(present))

    def numbers_differ() -> bool:
        pairs = ((low, high) for low in written.lower + valid.lower for high in written.upper + valid.upper)
        return any(low[0] > high[0] or (low[0] == high[0] and (low[1] or high[1])) for low, high in pairs)

    proofs = {"object": objects_differ, "array": arrays_differ, **dict.fromkeys(NUMBERS, numbers_differ)}
    proofs["string"] = lambda: sizes_differ("Length")
    return all(name in proofs and proofs[name]() for name in types)


def _identity(value: Any) -> tuple[bool, Any]:
    """In JSON 1 equals 1.0, but not true."""
    return isinstance(value, bool), value
