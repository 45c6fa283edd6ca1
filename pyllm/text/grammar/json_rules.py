"""Writes the grammar of a JSON schema.

llguidance has a compiler of its own, `%json`, but it cannot limit a number's digits, lets some numbers out of their
bounds, and lets an escaped spelling of a property's name bring a value of any type. Here each character has one
spelling, so that names, patterns and lengths mean the same before and after a string is decoded.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from pyllm import arguments
from pyllm.errors import GrammarError
from pyllm.text.grammar import budget, characters, lark
from pyllm.text.grammar.characters import Ranges
from pyllm.text.grammar.expressions import (
    ANY_CHARACTER,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Expression,
    Reference,
    Terminal,
    as_lark,
    as_regex,
    choice,
    literal,
    references,
    repeat,
    series,
    without_dead_ends,
)
from pyllm.text.grammar.numbers import number
from pyllm.text.grammar.schema import NUMBERS, Schema, read_schema
from pyllm.text.grammar.shapes import Shape, distinct, shapes_of

DEFAULT_WHITESPACE = 20

_MOST_WHITESPACE = 1000
_MOST_RULES = 50_000
_MOST_OVERLAPPING_PATTERNS = 5
_MOST_UNIQUE_VALUES = 10  # There is a rule for each set of them.
_ESCAPED = '"\\' + "".join(map(chr, range(0x20)))


def json_expression(schema: Any, *, where: str, whitespace: int | None = None) -> str:
    """An expression for a Lark rule that matches the JSON texts of a schema. Errors start with `where`."""
    return f"%lark {{\n{json_grammar(schema, where, whitespace)}\n}}"


@budget.timed()
def json_grammar(schema: Any, where: str, whitespace: int | None) -> str:
    """The same as a whole grammar."""
    whitespace = DEFAULT_WHITESPACE if whitespace is None else whitespace
    writer = _Writer(arguments.integer("json_whitespace", whitespace, 0, _MOST_WHITESPACE), where)
    try:
        return lark.check_size(writer.grammar(read_schema(schema, where)), where)
    except RecursionError:
        raise GrammarError(f"{where} is nested too deeply, or contains itself other than through $ref") from None


class _Writer:
    def __init__(self, whitespace: int, where: str) -> None:
        self._where = where
        # Formatters put no space before a comma or a colon, and without it a name and its colon can be forced as one.
        self._space = repeat(Terminal(rf"/[ \t\n\r]{{1,{whitespace}}}/"), 0, min(whitespace, 1))
        self._comma, self._colon = series(_text(","), self._space), series(_text(":"), self._space)
        self._rules: dict[str, Expression] = {}
        self._values: dict[tuple[Schema, ...], Reference] = {}
        self._pending: list[tuple[Schema, ...]] = []

    def grammar(self, root: Schema) -> str:
        start = self._value([root])
        for schemas in self._pending:
            options = [option for shape in shapes_of(schemas) for option in self._options(shape)]
            self._rules[self._values[schemas].name] = choice(*options)
        alive = without_dead_ends(self._rules)
        if start.name not in alive:
            raise GrammarError(f"{self._culprit(start.name, alive)}: no finite value can satisfy this")
        return as_lark(alive, start)

    def _culprit(self, name: str, alive: dict[str, Expression]) -> str:
        """The place of the innermost value that keeps a rule from finishing."""
        places = {value.name: schemas[-1].place for schemas, value in self._values.items() if schemas}
        trail = [name]
        while dead := [used for used in references(self._rules[trail[-1]]) if used not in alive and used not in trail]:
            trail.append(dead[0])
        return next(places[name] for name in reversed(trail) if name in places)

    def _rule(self, body: Expression) -> Reference:
        if len(self._rules) >= _MOST_RULES:
            raise GrammarError(f"{self._where} is too complex to enforce: it needs more than {_MOST_RULES} rules")
        name = str(len(self._rules))
        self._rules[name] = body
        return Reference(name)

    def _value(self, schemas: Iterable[Schema]) -> Reference:
        """The rule for a value that satisfies all the schemas. It is written later, as it may refer to itself."""
        key = tuple(dict.fromkeys(schemas))
        if key not in self._values:
            self._values[key] = self._rule(NOTHING)
            self._pending.append(key)
        return self._values[key]

    def _options(self, shape: Shape) -> Iterator[Expression]:
        if "object" in shape.types:
            yield self._enclosed("{}", *self._members(shape))
        if "array" in shape.types:
            yield self._enclosed("[]", *self._items(shape))
        if "string" in shape.types:
            yield _quoted(_string(shape), shape.parts[-1].place if shape.parts else self._where)
        if shape.types & NUMBERS:
            yield number(shape)
        for value, name in ((True, "boolean"), (False, "boolean"), (None, "null")):
            if name in shape.types and (shape.values is None or any(listed is value for listed in shape.values)):
                yield _text(json.dumps(value))

    def _enclosed(self, brackets: str, content: Expression, may_be_empty: bool) -> Expression:
        inside = repeat(series(content, self._space), int(not may_be_empty), 1)
        return series(_text(brackets[0]), self._space, inside, _text(brackets[1]))

    def _list(self, entry: Expression, least: int, most: int | None) -> Expression:
        """At least one entry, with commas between them."""
        return series(entry, repeat(series(self._comma, entry), max(least - 1, 0), None if most is None else most - 1))

    def _items(self, shape: Shape) -> tuple[Expression, bool]:
        """What an array with some items holds, and whether it may have none."""
        least, most = shape.size("Items")
        if most is not None and most < least:
            return NOTHING, False
        listed = max((len(part.prefix) for part in shape.parts), default=0)
        if most not in (0, 1) and (place := next((part.unique_at for part in shape.parts if part.unique_at), "")):
            items = shapes_of(shape.item(0))
            values = distinct(value for item in items for value in item.values or ())
            if listed or len(values) > _MOST_UNIQUE_VALUES or any(item.values is None for item in items):
                raise GrammarError(
                    f"{place}: uniqueItems cannot be enforced, unless the items are an enum of up to "
                    f"{_MOST_UNIQUE_VALUES} values"
                )
            entries = [self._value([*shape.item(0), Schema(place, values=[value])]) for value in values]
            return self._without_repeats(entries, least, most), least == 0
        listed = listed if most is None else min(listed, most)
        rest: Expression = NOTHING
        if most != listed:
            rest = self._list(self._value(shape.item(listed)), least - listed, most and most - listed)
        for index in reversed(range(listed)):
            more = repeat(series(self._comma, rest), int(index + 1 < least), 1)
            rest = self._rule(series(self._value(shape.item(index)), more))
        return rest, least == 0

    def _without_repeats(self, entries: list[Reference], least: int, most: int | None) -> Expression:
        """A `_list` in which each entry comes at most once, in any order."""

        @functools.cache
        def rest(unused: tuple[Reference, ...]) -> Expression:
            if (count := len(entries) - len(unused)) == most:
                return NOTHING
            options = []
            for entry in unused:
                more = rest(tuple(other for other in unused if other is not entry))
                options.append(series(entry, repeat(series(self._comma, more), int(count + 1 < least), 1)))
            return self._rule(choice(*options))

        return rest(tuple(entries))

    def _members(self, shape: Shape) -> tuple[Expression, bool]:
        """What an object with some properties holds, and whether it may have none."""
        least, most = shape.size("Properties")
        keys = self._keys(shape)
        # The ways to write the named properties so far, by how many are present, as far as that matters.
        heads: dict[int, Expression] = {0: EMPTY}
        for name in shape.names:
            member = series(_text(_dumps(name)), self._colon, self._value(shape.named_member(name)))
            if keys and not lark.can_match(f"({keys}) & {_contents(name)}"):
                member = NOTHING
            grown = defaultdict(list)
            for count, head in heads.items():
                if name not in shape.required:
                    grown[count].append(head)
                if most is None or count < most:
                    more = count + 1 if most is not None else min(count + 1, max(least, 1))
                    grown[more].append(series(head, self._comma if count else EMPTY, member))
            heads = {count: self._rule(choice(*ways)) if count else EMPTY for count, ways in grown.items()}

        other = choice(*self._other_members(shape, keys)) if shape.is_open else NOTHING
        if other is not NOTHING:
            other = self._rule(other)
            # A grammar cannot keep these names from repeating, so only one of them is sure to count.
            if least > len(shape.names) + 1:
                place = next(part.place for part in shape.parts if part.sizes.get("minProperties") == least)
                raise GrammarError(f"{place}: minProperties cannot be enforced, as names could repeat; name more")
        options = []
        for count, head in heads.items():
            if count and count >= least:
                options.append(head)
            if count + 1 >= least:
                rest = self._list(other, 1, None if most is None else most - count)
                options.append(series(head, self._comma if count else EMPTY, rest))
        return choice(*options), 0 in heads and least == 0

    def _keys(self, shape: Shape) -> str:
        """A terminal for what `propertyNames` allows between the quotes, if the shape has that keyword."""
        if not (schemas := [part.names for part in shape.parts if part.names]):
            return ""
        options = [f"({_string(name)})" for name in shapes_of(schemas) if "string" in name.types]
        return " | ".join(options) or _regex(NOTHING)

    def _other_members(self, shape: Shape, keys: str) -> Iterator[Expression]:
        """The properties that a shape does not name: a kind for each set of patterns that a name can have."""
        patterns = shape.name_patterns
        most = len(patterns) if len(patterns) <= _MOST_OVERLAPPING_PATTERNS else 1
        # Like `properties`, patterns say which names are meant, unless others are asked for.
        least = int(bool(patterns) and not any(part.additional for part in shape.parts))
        for had in itertools.chain(*(itertools.combinations(patterns, count) for count in range(least, most + 1))):
            schemas = shape.member(None, possibly=had, surely=had)
            if not all(schema.types for schema in schemas):
                continue
            demands = [f"({keys})" if keys else _regex(ANY_TEXT), *(_regex(pattern.narrow) for pattern in had)]
            taken = [*map(_contents, shape.names), *(_regex(one.wide) for one in patterns if one not in had)]
            demands += [f"~({' | '.join(taken)})"] if taken else []
            name = _quoted(" & ".join(demands), shape.parts[-1].place if shape.parts else self._where)
            yield series(name, self._colon, self._value(schemas))


def _dumps(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _text(text: str) -> Terminal:
    return Terminal(literal(text))


def _contents(text: str) -> str:
    """A terminal for what stands between the quotes of a JSON string."""
    return literal(_dumps(text)[1:-1])


def _regex(expression: Expression) -> str:
    """The same for any text of an expression."""
    return f"/{as_regex(expression, _spelled)}/"


@functools.lru_cache(1024)
def _spelled(ranges: Ranges) -> str:
    plain = characters.without(ranges, characters.of(_ESCAPED))
    if plain == ranges:
        return characters.as_regex(plain)
    escaped = [letter for letter in _ESCAPED if any(first <= ord(letter) <= last for first, last in ranges)]
    options = ["\\\\" + _dumps(letter)[2:-1].replace("\\", "\\\\") for letter in escaped]
    return f"(?:{'|'.join([characters.as_regex(plain), *options] if plain else options)})"


def _string(shape: Shape) -> str:
    """A terminal for what stands between the quotes of a shape's strings."""
    demands = [_regex(pattern) for part in shape.parts for pattern in part.patterns]
    if shape.values is not None:
        listed = [_contents(value) for value in shape.values if isinstance(value, str)]
        demands.append(f"({' | '.join(listed)})")
    if shape.size("Length") != (0, None) or not demands:
        demands.append(_regex(repeat(ANY_CHARACTER, *shape.size("Length"))))
    demands += [f"~{_regex(pattern)}" for part in shape.parts for pattern in part.forbidden_patterns]
    return " & ".join(demands)


def _quoted(contents: str, place: str) -> Expression:
    source = rf'"\"" ({contents}) "\""'
    if (can_match := lark.can_match(source)) is None:
        raise GrammarError(f"{place}: these demands on a string are too complex to enforce together")
    return Terminal(source) if can_match else NOTHING
