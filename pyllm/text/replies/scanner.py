"""Lets a parser be written as if it had the whole text, though the text arrives a token at a time.

A parser is a generator, which yields whenever it needs more text. Nothing is scanned twice, bar a marker's length.
"""

import functools
import re
from collections.abc import Callable, Collection, Generator, Mapping
from typing import TypeAlias, TypeVar

from pyllm.text.stream import with_stand_ins

_Result = TypeVar("_Result")
Parser: TypeAlias = Generator[None, None, _Result]
Sink: TypeAlias = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedCallError(Exception):
    """The text that began like a call is not one. The reader turns it back into text."""


class Scanner:
    """The unread text. In a literal, a marker that the vocabulary has as a control token matches only that token."""

    def __init__(self, stand_ins: Mapping[str, str], markers: Collection[str]) -> None:
        self.is_cut = False
        """Whether the text ended before the model had finished."""
        self._form = functools.cache(lambda literal: with_stand_ins(literal, stand_ins))
        self._markers = {ord(stand_in): control for control, stand_in in stand_ins.items() if control in markers}
        self._spellings = dict.fromkeys(map(ord, stand_ins.values())) | self._markers
        self._text = ""
        self._place = 0
        self._is_closed = False
        self._record: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text, self._place = self._text[self._place :] + text, 0

    def close(self, *, is_cut: bool) -> None:
        """End the text. From now on no parser waits."""
        self._is_closed, self.is_cut = True, is_cut

    def spell(self, text: str) -> str:
        """The text with its markers written out, and without other control tokens."""
        return text.translate(self._spellings) if self._spellings else text

    def spell_markers(self, text: str) -> str:
        """The text with its markers written out. It keeps the control tokens that stop strings are waiting for."""
        return text.translate(self._markers) if self._markers else text

    def start_recording(self) -> None:
        """Keep what is read from here on, in place of what was kept before."""
        self._record = []

    def stop_recording(self) -> str:
        record, self._record = self._record, None
        return "".join(record or ())

    def peek(self) -> Parser[str]:
        """The next character, unread, or nothing at the end."""
        while self._place == len(self._text) and not self._is_closed:
            yield
        return self._text[self._place : self._place + 1]

    def character(self) -> Parser[str]:
        """Read the next character, which must exist."""
        if not (yield from self.peek()):
            raise MalformedCallError
        return self._advance(self._place + 1)

    def sees(self, *literals: str) -> Parser[str]:
        """The first of the literals that comes next, unread, or nothing."""
        for literal in literals:
            form = self._form(literal)
            while (ahead := self._text[self._place : self._place + len(form)]) != form:
                if self._is_closed or not form.startswith(ahead):
                    break
                yield
            else:
                return literal
        return ""

    def take(self, *literals: str) -> Parser[str]:
        """Read the first of the literals that comes next, if any does."""
        literal = yield from self.sees(*literals)
        self._advance(self._place + len(self._form(literal)))
        return literal

    def expect(self, *literals: str) -> Parser[str]:
        """Read one of the literals, after any blanks."""
        yield from self.space()
        if not (literal := (yield from self.take(*literals))):
            raise MalformedCallError
        return literal

    def expect_closer(self, closer: str) -> Parser[None]:
        """Read a call's last marker, which a model may leave out if it ends its turn there."""
        yield from self.space()
        if (yield from self.peek()) or self.is_cut:
            yield from self.expect(closer)

    def space(self) -> Parser[str]:
        return self.span(_SPACE)

    def span(self, run: re.Pattern[str]) -> Parser[str]:
        """Read the longest run of a class of characters, given as `[class]*`."""
        pieces: list[str] = []
        yield from self.pass_span(run, pieces.append)
        return "".join(pieces)

    def pass_span(self, run: re.Pattern[str], sink: Sink) -> Parser[None]:
        """As `span`, but hand the text on as it comes."""
        while True:
            if (match := run.match(self._text, self._place)) and match[0]:
                sink(self._advance(match.end()))
            if self._place < len(self._text) or self._is_closed:
                return
            yield

    def pass_until(self, literals: tuple[str, ...], sink: Sink) -> Parser[str]:
        """Hand on the text before the earliest of the literals, and return that one unread; nothing at the end."""
        forms = {self._form(literal): literal for literal in literals}
        whole, whole_or_begun = _finders(tuple(forms))
        while True:
            match = (whole if self._is_closed else whole_or_begun).search(self._text, self._place)
            if text := self._advance(match.start() if match else len(self._text)):
                sink(text)
            if match and match[0] in forms:
                return forms[match[0]]
            if self._is_closed:
                return ""
            yield

    def pass_through(self, closers: tuple[str, ...], sink: Sink) -> Parser[None]:
        """Hand on the text of a value, and read the closer that must end it."""
        closer = yield from self.pass_until(closers, lambda text: sink(self.spell(text)))
        if not closer:
            raise MalformedCallError
        yield from self.take(closer)

    def _advance(self, end: int) -> str:
        text, self._place = self._text[self._place : end], end
        if self._record is not None:
            self._record.append(text)
        return text


@functools.lru_cache(maxsize=256)
def _finders(literals: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for any of the literals, and for that or the start of one at the end of the text."""
    whole = "|".join(map(re.escape, literals)) or "(?!)"
    starts = {re.escape(literal[:length]) + r"\Z" for literal in literals for length in range(1, len(literal))}
    return re.compile(whole), re.compile("|".join([whole, *starts]))
