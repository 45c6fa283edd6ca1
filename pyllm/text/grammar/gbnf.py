"""Reads GBNF, the grammar format of llama.cpp."""

import re

from pyllm.errors import GrammarError
from pyllm.text.grammar import characters
from pyllm.text.grammar.expressions import (
    ANY_CHARACTER,
    EMPTY,
    MOST_REPEATS,
    Expression,
    Reference,
    Verbatim,
    character,
    choice,
    repeat,
    series,
    shortest,
    without_dead_ends,
)
from pyllm.text.grammar.lark import gbnf_token
from pyllm.text.grammar.lexemes import exact_lark
from pyllm.text.grammar.scanner import MOST_NESTING, Scanner, error_at

_NAME = r"[a-zA-Z0-9-]+"
_SPACE = r"(?:[ \t]|#[^\r\n]*)*+"
_SPACE_OR_LINES = r"(?:[ \t\r\n]|#[^\r\n]*)*+"
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}


def is_gbnf(source: str) -> bool:
    """Whether the first thing after any comments is a rule with `::=`, which cannot begin a Lark grammar."""
    return re.match(r"(?:\s|(?:#|//)[^\r\n]*)*+[^:\"/]*::=", source) is not None


def gbnf_to_lark(source: str) -> str:
    rules = without_dead_ends(_Reader(source).rules())
    if "root" not in rules:
        raise GrammarError("grammar: no text can finish the rule 'root'")
    return exact_lark(rules, "root")


class _Reader(Scanner):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._first_uses: dict[str, int] = {}

    def rules(self) -> dict[str, Expression]:
        rules = {}
        while self.take(_SPACE_OR_LINES) and self.position < len(self.source):
            name = self._expect(_NAME, "a rule's name (to go on with a rule, end the line before with |)")[0]
            self.take(_SPACE)
            self._expect("::=", "::= after a name of letters, digits and dashes")
            rules[name] = self._alternatives(0)  # As in llama.cpp, a later definition replaces an earlier one.
            self._expect(r"[\r\n]|\Z", "the end of the rule")
        for name, position in self._first_uses.items():
            if name not in rules:
                raise self._error(f"the rule {name!r} is not defined", position)
        if "root" not in rules:
            raise self._error("there is no rule named 'root'", 0)
        return rules

    def _error(self, message: str, position: int) -> GrammarError:
        return error_at(self.source, position, message)

    def _expect(self, pattern: str, what: str) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        found = repr(self.source[self.position]) if self.position < len(self.source) else "the end"
        raise self._error(f"expected {what}, but found {found}", self.position)

    def _alternatives(self, depth: int) -> Expression:
        options: list[Expression] = []
        while not options or self.take(r"\|"):
            self.take(_SPACE_OR_LINES)
            options.append(self._series(depth))
        return choice(*options)

    def _series(self, depth: int) -> Expression:
        space = _SPACE_OR_LINES if depth else _SPACE
        parts: list[Expression] = []
        while self.take(space):
            start = self.position
            if counts := self._counts(space):
                if not parts:
                    raise self._error("there is nothing to repeat", start)
                parts[-1] = repeat(parts[-1], *counts)
                if shortest(parts[-1]) > MOST_REPEATS:
                    raise self._error(f"this asks for more than {MOST_REPEATS} characters", start)
            elif (atom := self._atom(depth)) is not None:
                parts.append(atom)
            else:
                break
        return series(*parts)

    def _counts(self, space: str) -> tuple[int, int | None] | None:
        if match := self.take(r"[*+?]"):
            return int(match[0] == "+"), 1 if match[0] == "?" else None
        if not self.sees(r"\{"):
            return None
        match = self._expect(space.join([r"\{", "([0-9]+)", "(?:,", "([0-9]*)", r")?\}"]), "{m}, {m,} or {m,n}")
        least, most = match[1], match[1] if match[2] is None else match[2]
        if max(float(least), float(most or 0)) > MOST_REPEATS:
            raise self._error(f"a count can be at most {MOST_REPEATS}", match.start())
        if most and int(most) < int(least):
            raise self._error(f"{match[0]} has its counts in the wrong order", match.start())
        return int(least), int(most) if most else None

    def _atom(self, depth: int) -> Expression | None:
        start = self.position
        if self.take('"'):
            codes = []
            while not self.take('"'):
                codes.append(self._code(start))
            return series(*(character(((code, code),)) for code in codes))
        if match := self.take(r"\[(\^?)"):
            return self._class(bool(match[1]), start)
        if match := self.take(r"(!?)(?=<)"):
            return self._token(bool(match[1]))
        if match := self.take(_NAME):
            self._first_uses.setdefault(match[0], start)
            return Reference(match[0])
        if self.take(r"\("):
            if depth >= MOST_NESTING:
                raise self._error(f"groups are nested more than {MOST_NESTING} deep", start)
            inner = self._alternatives(depth + 1)
            self._expect(r"\)", ")")
            return inner
        return ANY_CHARACTER if self.take(r"\.") else None

    def _class(self, negated: bool, start: int) -> Expression:
        members = []
        while not self.take(r"\]"):
            first = self._code(start)
            members.append((first, self._code(start) if self.take(r"-(?!\])") else first))
        if not members:
            return EMPTY  # llama.cpp reads [] and [^] as it reads "".
        ranges = characters.union((first, last) for first, last in members if first <= last)
        return character(characters.gaps(ranges) if negated else ranges)

    def _token(self, negated: bool) -> Expression:
        if not self.sees(r"<\["):
            return Verbatim(gbnf_token(self._expect(r"<[^>]*>", "a token that ends with >")[0], negated))
        ids = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
        match = self._expect(rf"<\[{ids}(?:,{ids})*\]>", "token ids such as <[7]> or <[7,10-12]>")
        if any(int(first) > int(last) for first, last in re.findall("([0-9]+)-([0-9]+)", match[0])):
            raise self._error("this range of tokens runs backwards", match.start())
        return Verbatim(gbnf_token(match[0], negated))

    def _code(self, opener: int) -> int:
        if match := self.take(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"):
            return int(match[0][2:], 16)
        if match := self.take(r'\\([trn\\"\[\]-])'):
            return ord(_ESCAPES.get(match[1], match[1]))
        if match := self.take(r"[^\\]"):
            return ord(match[0])
        if self.position < len(self.source):
            raise self._error(f"bad escape {self.source[self.position : self.position + 2]}", self.position)
        raise self._error(f"this {self.source[opener]} is never closed", opener)
