"""What a format of tool calls consists of."""

import secrets
from collections.abc import Sequence
from typing import ClassVar

from pyllm.text.replies.output import Output
from pyllm.text.replies.parts import ToolCall
from pyllm.text.replies.rules import Rules, either
from pyllm.text.replies.scanner import Parser, Scanner
from pyllm.text.replies.tools import Tool


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class CallFormat:
    """One family's way of writing calls: how to recognise it, read it and enforce it."""

    signs: ClassVar[tuple[str, ...]]
    """Strings that are all in the source of a chat template that uses this format."""
    countersigns: ClassVar[tuple[str, ...]] = ()
    """Strings that show a template with those signs to use some other format."""
    markers: ClassVar[tuple[str, ...]]
    """The strings that a vocabulary may have as control tokens."""
    openers: ClassVar[tuple[str, ...]]
    """What ends the answer's text and starts the calls."""
    bare_start: ClassVar[str] = ""
    """If an answer may be a JSON call without an opener, the terminal for how that begins."""
    stray_openers: ClassVar[tuple[str, ...]] = ()
    """How a call begins if the model forgets its opener. These are read, but a grammar never allows them."""
    separator: ClassVar[str]
    """What stands between two calls in the grammar."""
    brackets: ClassVar[tuple[str, str]] = ("", "")
    """What stands between the opener and the first call in the grammar, and after the last."""
    shows_words_as_reasoning: ClassVar[bool] = False
    """Whether its templates can put the words of a turn before its calls only as reasoning."""
    is_writable: ClassVar[bool] = False
    """Whether it has `write`, which a format needs if some of its templates show no calls or no tools."""

    def is_used_by(self, source: str) -> bool:
        """Whether a chat template writes calls in this format, or asks for them in it."""
        source = source.replace('\\"', '"')
        return all(sign in source for sign in self.signs) and not any(sign in source for sign in self.countersigns)

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        """Read an opener and the calls that it opens, or raise `MalformedCallError`."""
        raise NotImplementedError

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        """The expression for one call of a tool."""
        raise NotImplementedError

    def separator_grammar(self, rules: Rules) -> str:
        return rules.literal(self.separator)

    def grammar(self, rules: Rules, tools: Sequence[Tool], is_parallel: bool) -> str:
        """The expression for all that follows the first opener."""
        call = rules.rule(either(self.call_grammar(rules, tool) for tool in tools))
        more = f"({self.separator_grammar(rules)} {call})*" if is_parallel else ""
        return f"{rules.literal(self.brackets[0])} {call} {more} {rules.literal(self.brackets[1])}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        """The calls as the model would write them."""
        raise NotImplementedError

    @staticmethod
    def new_id() -> str:
        return new_call_id()

    @staticmethod
    def history_id(call: ToolCall, number: int) -> str:
        """The id under which the template shows a conversation's call of this number."""
        return call.id or f"call_{number}"
