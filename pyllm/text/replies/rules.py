"""Builds a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never backs up. So free text and the marker that ends it have to be a single terminal.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

ANY_TEXT = "/(?s:.*)/"


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def quoted(text: str) -> str:
    """The expression for exactly this text, whatever markers it spells."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Rules:
    """Each method returns an expression, and keeps the definitions that it needs."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        """`controls` has the ids of the markers that are control tokens."""
        self._controls = controls
        self._splitter = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self._names: dict[str, str] = {}
        self._definitions: list[str] = []
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._definitions, ""])

    def new_name(self) -> str:
        self._count += 1
        return f"part_{self._count}"

    def include(self, definition: str) -> None:
        self._definitions.append(definition)

    def rule(self, expression: str) -> str:
        return self._define(f": {expression}", is_terminal=False)

    def is_control(self, marker: str) -> bool:
        return marker in self._controls

    def literal(self, text: str) -> str:
        """A format's own text, with its markers as control tokens where the vocabulary has them."""
        parts = [part for part in self._splitter.split(text) if part]
        return " ".join(f"<[{self._controls[part]}]>" if self.is_control(part) else quoted(part) for part in parts)

    def opener(self, text: str) -> str:
        """A literal that settles what follows as soon as it is complete, though another terminal could go on."""
        if self._splitter.search(text):
            return self.literal(text)
        return self._define(f"[lazy]: {quoted(text)}", is_terminal=False)

    def check(self, schema: Any, where: str) -> None:
        """Refuse a schema that cannot be enforced, while the error can still name the place in the whole."""
        from pyllm.text.grammar import json_expression

        json_expression(schema, where=where)

    def json(self, schema: Any, where: str) -> str:
        from pyllm.text.grammar import json_expression

        return self.rule(json_expression(schema, where=where))

    def text(self, *, without: Sequence[str] = (), not_starting: Sequence[str] = (), shape: str = ANY_TEXT) -> str:
        """Text of some shape that holds none of the markers, and after any blanks starts with none of the terminals."""
        bans = [f"~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})" for marker in without if not self._splitter.search(marker)]
        bans += [rf"~(/\s*/ {start} {ANY_TEXT})" for start in not_starting]
        return self._define(f": {' & '.join([shape, *bans])}", is_terminal=True)

    def followed_by(self, text: str, closer: str) -> str:
        """A terminal from `text`, then the literal that ends it."""
        plain, *rest = self._splitter.split(closer)
        joined = self._define(f": {text} {quoted(plain)}", is_terminal=True) if plain else text
        return f"{joined} {self.literal(''.join(rest))}"

    def _define(self, body: str, *, is_terminal: bool) -> str:
        key = f"{is_terminal}{body}"
        if key not in self._names:
            self._names[key] = self.new_name().upper() if is_terminal else self.new_name()
            self.include(self._names[key] + body)
        return self._names[key]
