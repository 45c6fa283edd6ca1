"""Cuts a grammar of characters into lexemes without changing its language.

llguidance is fast inside a lexeme and slow between two, so lexemes should be long. But its lexer is greedy and never
goes back: it would read all of "bba" as `[a-z]+`, and then miss the "a" that has to follow. So each regular stretch
starts as one lexeme, and any that could run past the end of itself or of a rival is cut up, at worst into characters.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pyllm.text.grammar import characters
from pyllm.text.grammar.characters import Ranges
from pyllm.text.grammar.expressions import (
    EMPTY,
    NOTHING,
    Character,
    Choice,
    Expression,
    Reference,
    Repeat,
    Series,
    Terminal,
    Verbatim,
    as_lark,
    as_regex,
    choice,
    rebuilt,
    references,
    repeat,
    series,
    substituted,
    walk,
)
from pyllm.text.grammar.lark import can_match

# Copying rules into each other could otherwise take exponential space.
_MOST_COPIED_NODES = 5000
_MOST_COPIED_DEPTH = 40

_BEYOND_ASCII = characters.without(characters.EVERY, ((0, 0x7F),))


@dataclass(eq=False)
class _Lexeme(Expression):
    """One place in the grammar where the lexer matches `body`, other than as an empty text."""

    body: Expression

    @functools.cached_property
    def source(self) -> str:
        return f"/{as_regex(self.body)}/" + " & /(?s:.+)/" * _may_be_empty(self.body)

    @functools.cached_property
    def openers(self) -> Ranges:
        return _openers(self.body)

    @functools.cached_property
    def prefix(self) -> str:
        """A text with which all its matches begin."""
        letters = []
        for node in walk(self.body):
            if isinstance(node, Character) and len(node.ranges) == 1 and node.ranges[0][0] == node.ranges[0][1]:
                letters.append(chr(node.ranges[0][0]))
            elif not isinstance(node, Series):
                break
        return "".join(letters)


def exact_lark(rules: Mapping[str, Expression], start: str) -> str:
    """Lark for the language of some rules, all of which can finish."""
    cut = {name: _with_lexemes(body) for name, body in _inlined(rules, start).items()}
    while greedy := _Neighbours(cut, start).greedy():
        cut = {name: _cut_up(body, greedy) for name, body in cut.items()}
    return as_lark({name: _with_terminals(body) for name, body in cut.items()}, Reference(start))


def _inlined(rules: Mapping[str, Expression], start: str) -> dict[str, Expression]:
    """The rules that `start` still needs once each regular one is copied to where it is used."""
    bodies = {name: _as_loop(name, body) for name, body in rules.items()}
    users = defaultdict(list)
    for name, body in bodies.items():
        for used in references(body):
            users[used].append(name)
    regular: dict[str, Expression] = {}
    pending = dict.fromkeys(bodies)
    while pending:
        name, _ = pending.popitem()
        body = bodies[name] = substituted(bodies[name], lambda reference: regular.get(reference.name, reference))
        is_small = next(itertools.islice(walk(body), _MOST_COPIED_NODES, None), None) is None
        if name not in regular and is_small and _is_regular(body) and _depth(body) <= _MOST_COPIED_DEPTH:
            regular[name] = body
            pending.update(dict.fromkeys(users[name]))
    needed = {start: bodies[start]}
    for name in (names := [start]):
        fresh = [used for used in references(bodies[name]) if used not in needed]
        needed.update((used, bodies[used]) for used in fresh)
        names += fresh
    return needed


def _as_loop(name: str, body: Expression) -> Expression:
    """Turn `x ::= a x | b` into `a* b`, which may be regular, and which an Earley parser reads in linear time."""

    def split(node: Expression) -> tuple[Expression, Expression]:
        """What comes before the rule's name where that ends the expression, and its other texts."""
        match node:
            case Reference() if node.name == name:
                return EMPTY, NOTHING
            case Choice(parts) if parts:
                loops, exits = zip(*map(split, parts), strict=True)
                return choice(*loops), choice(*exits)
            case Repeat((part,), 0, 1):
                loop, rest = split(part)
                return loop, repeat(rest, 0, 1)
            case Series((*before, last)):
                loop, rest = split(last)
                return series(*before, loop), series(*before, rest)
        return NOTHING, node

    loop, rest = split(body)
    return body if loop is NOTHING else series(repeat(loop, 0, None), rest)


def _depth(node: Expression) -> int:
    return 1 + max(map(_depth, node.parts), default=0)


def _is_regular(node: Expression) -> bool:
    return not any(isinstance(inner, Reference | Verbatim) for inner in walk(node))


def _may_be_empty(node: Expression, empty_rules: Iterable[str] = ()) -> bool:
    parts = (_may_be_empty(part, empty_rules) for part in node.parts)
    match node:
        case Reference(name):
            return name in empty_rules
        case Repeat():
            return node.least == 0 or all(parts)
        case Series():
            return all(parts)
    return any(parts)


def _openers(node: Expression) -> Ranges:
    if isinstance(node, Character):
        return node.ranges
    found = []
    for part in node.parts:
        found.append(_openers(part))
        if isinstance(node, Series) and not _may_be_empty(part):
            break
    return characters.union(*found)


def _with_lexemes(node: Expression) -> Expression:
    if isinstance(node, Verbatim):
        return Verbatim(node.source)  # Each place needs an identity of its own.
    if isinstance(node, Choice) and not _is_regular(node):
        words = choice(*filter(_is_regular, node.parts))
        return choice(*(_with_lexemes(part) for part in (words, *itertools.filterfalse(_is_regular, node.parts))))
    if not _is_regular(node):
        return rebuilt(node, _with_lexemes)
    if node is NOTHING:
        return node
    return repeat(_Lexeme(node), int(not _may_be_empty(node)), 1) if _openers(node) else EMPTY


def _cut_up(node: Expression, greedy: set[_Lexeme]) -> Expression:
    if isinstance(node, _Lexeme) and node in greedy:
        return rebuilt(node.body, _with_lexemes)
    return rebuilt(node, lambda part: _cut_up(part, greedy))


def _with_terminals(node: Expression) -> Expression:
    return Terminal(node.source) if isinstance(node, _Lexeme) else rebuilt(node, _with_terminals)


class _Neighbours:
    """Which lexemes and tokens can come after which."""

    def __init__(self, rules: Mapping[str, Expression], start: str) -> None:
        self._empty: set[str] = set()
        while fresh := {name for name in rules.keys() - self._empty if _may_be_empty(rules[name], self._empty)}:
            self._empty |= fresh
        self._first: dict[str, set[Expression]] = {name: set() for name in rules}
        self._after_rule: dict[str, set[Expression]] = {name: set() for name in rules}
        self._after: dict[Expression | None, set[Expression]] = {None: self._first[start]}
        known = -1
        while known < (known := sum(map(len, [*self._first.values(), *self._after_rule.values()]))):
            for name in reversed(list(rules)):
                self._first[name] |= self._leading(rules[name])
            for name, body in rules.items():
                self._record(body, set(self._after_rule[name]))

    def greedy(self) -> set[_Lexeme]:
        """The lexemes that could go on where the lexer ought to stop, for their own sake or a rival's."""
        found: set[_Lexeme] = set()
        overrun = functools.cache(self._overrun)
        for rivals in self._rivals():
            for lexeme in rivals - found:
                if isinstance(lexeme.body, Character):
                    continue
                overruns = sorted({overrun(rival) for rival in rivals if _overlap(rival, lexeme)} - {""})
                if overruns and can_match(f"({lexeme.source}) & ({' | '.join(overruns)})") is not False:
                    found.add(lexeme)
        return found

    def _overrun(self, lexeme: _Lexeme) -> str:
        """A terminal for the lexeme, then a character that may follow it, then anything."""
        after = characters.union(*(node.openers for node in self._after[lexeme] if isinstance(node, _Lexeme)))
        if characters.intersection(after, _BEYOND_ASCII):
            after = characters.union(after, _BEYOND_ASCII)  # The lexer decides at a character's first byte.
        return f"({lexeme.source}) /{characters.as_regex(after)}(?s:.*)/" if after else ""

    def _rivals(self) -> list[set[_Lexeme]]:
        """Groups such that the lexemes which the parser expects at any one time are all in one of them."""
        groups = {node: set(after) for node, after in self._after.items()}
        leaders: dict[Expression | None, Expression | None] = {}

        def leader(node: Expression | None) -> Expression | None:
            while node in leaders:
                node = leaders[node]
            return node

        # Two that are expected together may match the same text, and then what follows either is expected together.
        pending = set(groups)
        seen: set[frozenset[Expression]] = set()
        while pending:
            group = frozenset(groups[leader(pending.pop())])
            for pair in itertools.combinations(() if group in seen else group, 2):
                one, other = map(leader, pair)
                if one is not other and _overlap(*pair):
                    leaders[other] = one
                    groups[one] |= groups.pop(other)
                    pending.add(one)
            seen.add(group)
        distinct = {frozenset(group) for group in groups.values()}
        return [{node for node in group if isinstance(node, _Lexeme)} for group in distinct]

    def _leading(self, node: Expression) -> set[Expression]:
        if isinstance(node, Reference):
            return self._first[node.name]
        found: set[Expression] = {node} if isinstance(node, _Lexeme | Verbatim) else set()
        for part in node.parts:
            found |= self._leading(part)
            if isinstance(node, Series) and not _may_be_empty(part, self._empty):
                break
        return found

    def _record(self, node: Expression, after: set[Expression]) -> None:
        if isinstance(node, Reference):
            self._after_rule[node.name] |= after
        elif isinstance(node, _Lexeme | Verbatim):
            self._after[node] = after
        elif isinstance(node, Repeat) and node.most != 1:
            after = after | self._leading(node)
        for part in reversed(node.parts):
            self._record(part, after)
            if isinstance(node, Series):
                after = self._leading(part) | (after if _may_be_empty(part, self._empty) else set())


def _overlap(one: Expression, other: Expression) -> bool:
    """Whether two lexemes or tokens could begin alike."""
    if not (isinstance(one, _Lexeme) and isinstance(other, _Lexeme)):
        return True
    if not (one.prefix.startswith(other.prefix) or other.prefix.startswith(one.prefix)):
        return False
    return any(first <= end and start <= last for first, last in one.openers for start, end in other.openers)
