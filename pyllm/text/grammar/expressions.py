"""The tree that regexes, GBNF and JSON schemas are read into, and how it is written as a regex or as Lark."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from pyllm.text.grammar import budget, characters
from pyllm.text.grammar.characters import Ranges

MOST_REPEATS = 1_000_000
_MOST_BRACKETS = 12  # llguidance refuses a rule that nests much deeper.


class Expression:
    """A set of texts. Build compound ones with `series`, `choice` and `repeat`, which simplify."""

    parts: tuple[Expression, ...] = ()


@dataclass(eq=False)
class Character(Expression):
    ranges: Ranges


@dataclass(eq=False)
class Series(Expression):
    parts: tuple[Expression, ...] = field()


@dataclass(eq=False)
class Choice(Expression):
    parts: tuple[Expression, ...] = field()


@dataclass(eq=False)
class Repeat(Expression):
    parts: tuple[Expression] = field()
    least: int
    most: int | None


@dataclass(eq=False)
class Reference(Expression):
    """The rule of this name."""

    name: str


@dataclass(eq=False)
class Terminal(Expression):
    """The body of a Lark terminal, which llguidance's lexer matches in one piece."""

    source: str


@dataclass(eq=False)
class Verbatim(Expression):
    """Lark that cannot stand in a terminal: a token or a nested grammar."""

    source: str


EMPTY, NOTHING = Series(()), Choice(())
ANY_CHARACTER = Character(characters.EVERY)
ANY_TEXT = Repeat((ANY_CHARACTER,), 0, None)


def character(ranges: Ranges) -> Expression:
    ranges = characters.intersection(ranges, characters.EVERY)
    return Character(ranges) if ranges else NOTHING


def series(*parts: Expression) -> Expression:
    kept = tuple(part for part in parts if part is not EMPTY)
    return NOTHING if NOTHING in kept else Series(kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def choice(*parts: Expression) -> Expression:
    kept = tuple(part for part in parts if part is not NOTHING)
    return Choice(kept) if len(kept) > 1 else kept[0] if kept else NOTHING


def repeat(part: Expression, least: int, most: int | None) -> Expression:
    if most is not None and most < least:
        return NOTHING
    if most == 0 or part is EMPTY or (part is NOTHING and least == 0):
        return EMPTY
    return part if part is NOTHING or least == most == 1 else Repeat((part,), least, most)


def walk(expression: Expression) -> Iterator[Expression]:
    budget.tick()
    yield expression
    for part in expression.parts:
        yield from walk(part)


def shortest(expression: Expression) -> int:
    """The length of its shortest text, taking a rule for one character. llguidance spells out all that is forced."""
    budget.tick()
    lengths = list(map(shortest, expression.parts))
    if isinstance(expression, Repeat):
        return expression.least * lengths[0]
    return sum(lengths) if isinstance(expression, Series) else min(lengths, default=1)


def match_ends(expression: Expression, text: str, starts: set[int]) -> set[int]:
    """Where its matches from any of `starts` end. Python's `re` could backtrack for ever, and not be stopped."""
    budget.tick()
    match expression:
        case Character(ranges):
            codes = ((start, ord(text[start])) for start in starts if start < len(text))
            return {start + 1 for start, code in codes if any(first <= code <= last for first, last in ranges)}
        case Series(parts):
            for part in parts:
                starts = match_ends(part, text, starts)
            return starts
        case Repeat((part,), least, most):
            # Past the text's length, more repeats can only match nothing.
            for _ in range(min(least, len(text) + 1)):
                starts = match_ends(part, text, starts)
            ends, count = set(starts), least
            while starts and count != most:
                starts, count = match_ends(part, text, starts) - ends, count + 1
                ends |= starts
            return ends
    return set().union(*(match_ends(part, text, starts) for part in expression.parts))


def references(expression: Expression) -> list[str]:
    return list(dict.fromkeys(node.name for node in walk(expression) if isinstance(node, Reference)))


def rebuilt(expression: Expression, change: Callable[[Expression], Expression]) -> Expression:
    """The expression with each of its own parts changed."""
    budget.tick()
    if not expression.parts:
        return expression
    parts = map(change, expression.parts)
    if isinstance(expression, Repeat):
        return repeat(next(parts), expression.least, expression.most)
    return series(*parts) if isinstance(expression, Series) else choice(*parts)


def substituted(expression: Expression, rule: Callable[[Reference], Expression]) -> Expression:
    if isinstance(expression, Reference):
        return rule(expression)
    return rebuilt(expression, lambda part: substituted(part, rule))


def without_dead_ends(rules: Mapping[str, Expression]) -> dict[str, Expression]:
    """Drop the rules that can never finish and the paths into them, which llguidance would let a text enter."""
    users = defaultdict(list)
    for name, body in rules.items():
        for used in references(body):
            users[used].append(name)
    alive: set[str] = set()

    def pruned(name: str) -> Expression:
        return substituted(rules[name], lambda reference: reference if reference.name in alive else NOTHING)

    pending = dict.fromkeys(rules)
    while pending:
        name, _ = pending.popitem()
        if name not in alive and pruned(name) is not NOTHING:
            alive.add(name)
            pending.update(dict.fromkeys(users[name]))
    return {name: pruned(name) for name in rules if name in alive}


def as_regex(expression: Expression, spell: Callable[[Ranges], str] = characters.as_regex) -> str:
    """An expression of characters only, in syntax that Python and Rust share."""
    budget.tick()
    parts = [as_regex(part, spell) for part in expression.parts]
    budget.expect("the constraint", sum(map(len, parts)), budget.LARK_LENGTH, "characters as Lark")
    match expression:
        case Character(ranges):
            return spell(ranges)
        case Repeat(_, least, most):
            return f"(?:{parts[0]}){_suffix(least, most)}"
        case Series():
            return "".join(parts) or "(?:)"
    return f"(?:{'|'.join(parts)})" if parts else r"[^\s\S]"


def as_lark(rules: Mapping[str, Expression], start: Expression) -> str:
    """A grammar of the rules that `start` reaches. Rules and terminals are named by numbers."""
    names: dict[str, str] = {}
    terminals: dict[str, str] = {}
    pending = [("start", start)]

    def written(expression: Expression, depth: int = 0) -> str:
        budget.tick()
        if depth > _MOST_BRACKETS and expression.parts:
            pending.append((f"s{len(pending)}", expression))
            return pending[-1][0]
        parts = [written(part, depth + 1) for part in expression.parts]
        match expression:
            case Reference(name):
                if name not in names:
                    names[name] = f"r{len(names)}"
                    pending.append((names[name], rules[name]))
                return names[name]
            case Terminal(source):
                return terminals.setdefault(source, f"T{len(terminals)}")
            case Verbatim(source):
                return source
            case Repeat(_, least, most):
                return f"({parts[0]}){_suffix(least, most)}"
            case Choice():
                return f"({' | '.join(parts)})"
        return " ".join(parts) or '""'

    lines = [f"{name}: {written(body)}" for name, body in pending]
    return "\n".join([*lines, *(f"{name}: {source}" for source, name in terminals.items())])


def literal(text: str) -> str:
    """A text as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _suffix(least: int, most: int | None) -> str:
    signs = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return signs.get((least, most), f"{{{least},{'' if most is None else most}}}")
