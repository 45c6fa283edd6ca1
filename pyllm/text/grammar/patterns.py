"""Reads regular expressions.

Python and JavaScript disagree on whether `\\d`, `\\w` and `\\s` reach beyond ASCII, and JSON Schema validators exist in
both. So a pattern is read narrowly, as the texts that both accept, or widely, as those that either does.
"""

import re
import sys
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from pyllm.errors import GrammarError
from pyllm.text.grammar import budget, characters
from pyllm.text.grammar.characters import Ranges
from pyllm.text.grammar.expressions import (
    ANY_TEXT,
    EMPTY,
    MOST_REPEATS,
    Choice,
    Expression,
    Repeat,
    Series,
    character,
    choice,
    repeat,
    series,
    shortest,
    walk,
)
from pyllm.text.grammar.scanner import MOST_NESTING, Scanner

_QUANTIFIER = r"[*+?]|\{(?:([0-9]+)|([0-9]*),([0-9]*))\}"
_CONTROLS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_UNENFORCEABLE = {
    r"\(\?<[=!]": "look-around",
    r"\\[1-9k]|\(\?P=": "a backreference",
    r"\\[bB]": "a word boundary",
    r"\(\?>": "an atomic group",
    r"\(\?\(": "a conditional group",
}

_Readings = tuple[Ranges, Ranges]
"""A set of characters in JavaScript and in Python."""


@dataclass(eq=False)
class _Anchor(Expression):
    at_end: bool
    position: int


@dataclass(eq=False)
class _Ahead(Expression):
    body: Expression
    is_negative: bool
    position: int


def read_regex(source: str, where: str, *, search: bool = False, widely: bool = False) -> Expression:
    """The texts that match a regex as a whole, or with `search` those in which it is found."""
    reader = _Reader(source, where, search, widely)
    return reader.settled(reader.whole())


def read_pattern(source: str, where: str) -> tuple[list[Expression], list[Expression]]:
    """What a string must and must not match for a regex to be found in it. Right after `^`, that may look ahead."""
    wanted: list[Expression] = []
    forbidden: list[Expression] = []
    for widely in (False, True) if "(?!" in source else (False,):
        reader = _Reader(source, where, True, widely)
        match whole := reader.whole():
            case Series((_Anchor(at_end=False) as start, *rest)):
                while rest and isinstance(ahead := rest[0], _Ahead):
                    del rest[0]
                    if ahead.is_negative == widely:
                        (forbidden if widely else wanted).append(reader.settled(ahead.body, is_anchored=True))
                whole = series(start, *rest)
        if not widely:
            wanted.append(reader.settled(whole))
    return wanted, forbidden


def _resolved(node: Expression, at_end: bool, padding: Expression, anchored: Expression) -> Expression:
    """The expression with one of its sides settled: `anchored` replaces an anchor, and `padding` comes without one."""
    if any(isinstance(inner, _Anchor) and inner.at_end == at_end for inner in walk(node)):
        match node:
            case _Anchor():
                return anchored
            case Choice(parts):
                return choice(*(_resolved(part, at_end, padding, anchored) for part in parts))
            case Repeat((part,), 0, 1):
                return choice(padding, _resolved(part, at_end, padding, anchored))
            case Series(parts) if at_end:
                return series(*parts[:-1], _resolved(parts[-1], at_end, padding, anchored))
            case Series(parts):
                return series(_resolved(parts[0], at_end, padding, anchored), *parts[1:])
    return series(node, padding) if at_end else series(padding, node)


class _Reader(Scanner):
    def __init__(self, source: str, where: str, search: bool, widely: bool) -> None:
        budget.expect(where, len(source), budget.REGEX_LENGTH)
        super().__init__(source)
        self._where, self._search, self._widely = where, search, widely
        self._line_ends = characters.of("\n\r\u2028\u2029" if search else "\n"), characters.of("\n")
        self._combine: Callable[[Ranges, Ranges], Ranges] = characters.union if widely else characters.intersection

    def error(self, message: str, position: int | None = None) -> GrammarError:
        return GrammarError(f"{self._where}, position {self.position if position is None else position}: {message}")

    def whole(self) -> Expression:
        expression = self.alternatives("", 0)
        if self.position < len(self.source):
            raise self.error("this ) closes no group")
        return expression

    def settled(self, expression: Expression, *, is_anchored: bool = False) -> Expression:
        """The whole texts that an expression stands for, without its anchors."""
        padding = ANY_TEXT if self._search else EMPTY
        # Python's $ also matches before a last line feed.
        slack = repeat(character(characters.of("\n")), 0, 1) if self._widely else EMPTY
        expression = _resolved(expression, False, EMPTY if is_anchored else padding, EMPTY)
        expression = _resolved(expression, True, padding, slack)
        for node in walk(expression):
            if isinstance(node, _Ahead):
                raise self.error("look-around cannot be enforced", node.position)
            if isinstance(node, _Anchor):
                raise self.error("an anchor can only be enforced at the start or the end", node.position)
        return expression

    def alternatives(self, flags: str, depth: int) -> Expression:
        while depth == 0 and (match := self.take(r"\(\?([aisux]+)\)")):
            flags += match[1]
        options: list[list[Expression]] = [[]]
        while self._skip(flags) and not self.sees(r"\)"):
            if self.take(r"\|"):
                options.append([])
            else:
                options[-1].append(self._repeated(self._atom(flags, depth), flags))
        return choice(*(series(*parts) for parts in options))

    def _skip(self, flags: str) -> bool:
        """Move past comments, and tell whether anything is left."""
        self.take(r"(?:\(\?#[^)]*\)|[ \t-\r]|#[^\n]*)*" if "x" in flags else r"(?:\(\?#[^)]*\))*")
        return self.position < len(self.source)

    def _repeated(self, atom: Expression, flags: str) -> Expression:
        self._skip(flags)
        if not (match := self.take(_QUANTIFIER)):
            return atom
        signs = {"*": ("0", ""), "+": ("1", ""), "?": ("0", "1")}
        least, most = signs.get(match[0]) or (match[1] or match[2] or "0", match[1] or match[3])
        if max(float(least), float(most or 0)) > MOST_REPEATS:
            raise self.error(f"a count can be at most {MOST_REPEATS}", match.start())
        if most and int(most) < int(least):
            raise self.error(f"{match[0]} has its counts in the wrong order", match.start())
        if self.sees(r"\+"):
            raise self.error("a possessive quantifier cannot be enforced")
        self.take(r"\?")  # Laziness does not change which texts match.
        if int(least) * shortest(atom) > MOST_REPEATS:
            raise self.error(f"this asks for more than {MOST_REPEATS} characters", match.start())
        return repeat(atom, int(least), int(most) if most else None)

    def _atom(self, flags: str, depth: int) -> Expression:
        start = self.position
        for pattern, name in _UNENFORCEABLE.items():
            if self.sees(pattern):
                raise self.error(f"{name} cannot be enforced")
        if self.sees(_QUANTIFIER):
            raise self.error("there is nothing to repeat")
        if match := self.take(r"(\^|\\A)|\$|\\[Zz]"):
            return _Anchor(not match[1], start)
        if self.sees(r"\("):
            return self._group(flags, depth)
        if self.take(r"\."):
            readings, negated = ((), ()) if "s" in flags else self._line_ends, True
        elif match := self.take(r"\[(\^?)"):
            readings, negated = self._class(flags, start), bool(match[1])
        else:
            readings, negated = self._member(flags), False
        return character(self._combine(*(map(characters.gaps, readings) if negated else readings)))

    def _group(self, flags: str, depth: int) -> Expression:
        start = self.position
        if depth >= MOST_NESTING:
            raise self.error(f"groups are nested more than {MOST_NESTING} deep")
        if match := self.take(r"\(\?([aisux]*)(?:-([isx]+))?:"):
            flags = "".join(set(flags + match[1]) - set(match[2] or ""))
        elif not self.take(r"\(\?P?<\w+>|\(\?[=!]|\((?!\?)"):
            raise self.error("unknown kind of group; the flags are a, i, s, u and x, and come first or as (?i:...)")
        inner = self.alternatives(flags, depth + 1)
        if not self.take(r"\)"):
            raise self.error("this ( is never closed", start)
        opener = self.source[start : start + 3]
        return _Ahead(inner, opener == "(?!", start) if opener in ("(?=", "(?!") else inner

    def _class(self, flags: str, start: int) -> _Readings:
        members: list[_Readings] = []
        while not (members and self.take(r"\]")):
            if self.position == len(self.source):
                raise self.error("this [ is never closed", start)
            if self.sees(r"\[:\^?[a-z]+:\]"):
                raise self.error("POSIX classes are not supported; write the range out")
            members.append(self._member(flags, in_class=True))
        javascript, python = zip(*members, strict=True)
        return characters.union(*javascript), characters.union(*python)

    def _member(self, flags: str, *, in_class: bool = False) -> _Readings:
        """A character, a named set, or in a class a range."""
        start = self.position
        if match := self.take(r"\\([dswDSW])"):
            modes = re.ASCII, re.ASCII if "a" in flags else re.UNICODE
            javascript, python = (characters.shorthand(match[1], mode) for mode in modes)
            return javascript, python
        if match := self.take(r"\\([pP])(?:\{([^}]*)\}|(.))"):
            if not (ranges := characters.category(match[2] or match[3])):
                raise self.error(f"{match[0]} is not a general category, such as \\p{{L}} or \\p{{Nd}}", start)
            ranges = characters.gaps(ranges) if match[1] == "P" else ranges
            return ranges, ranges
        first = last = self._code()
        if in_class and self.take(r"-(?=[^\]])") and (last := self._code()) < first:
            raise self.error("this range runs backwards", start)
        ranges = ((first, last),)
        if "i" not in flags:
            return ranges, ranges
        cased = characters.in_any_case(ranges)
        if "a" in flags:
            ascii_only = ((0, 0x7F),)
            cased = characters.in_any_case(characters.intersection(ranges, ascii_only))
            cased = characters.union(ranges, characters.intersection(cased, ascii_only))
        return cased, cased

    def _code(self) -> int:
        start = self.position
        if match := self.take(r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})"):
            return ord(bytes.fromhex(match[1] + match[2]).decode("utf-16-be"))
        if match := self.take(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[xu]\{[0-9a-fA-F]{1,6}\})"):
            if (code := int(match[0][2:].strip("{}"), 16)) <= sys.maxunicode:
                return code
        elif match := self.take(r"\\([0-7]{1,3})"):
            return int(match[1], 8)
        elif match := self.take(r"\\([abfnrtv])"):
            return ord(_CONTROLS[match[1]])
        elif match := self.take(r"\\N\{([^}]*)\}"):
            try:
                return ord(unicodedata.lookup(match[1]))
            except (KeyError, TypeError):
                raise self.error(f"no character is named {match[1]!r}", start) from None
        elif match := self.take(r"\\[^0-9A-Za-z]|[^\\]"):
            return ord(match[0][-1])
        raise self.error(f"bad escape {self.source[start : start + 2]}", start)
