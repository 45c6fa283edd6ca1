"""Hermes, Qwen 2.5 and 3, Granite 4 and many more: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

from collections.abc import Sequence

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.json_calls import envelope_grammar, read_envelope, write_envelope
from pyllm.text.replies.output import Output
from pyllm.text.replies.parts import ToolCall
from pyllm.text.replies.rules import Rules
from pyllm.text.replies.scanner import Parser, Scanner
from pyllm.text.replies.tools import Tool

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(CallFormat):
    signs = (_OPEN, '"name')
    countersigns = ("<tool_calls>",)
    markers = (_OPEN, _CLOSE)
    openers = (_OPEN,)
    separator = f"\n{_OPEN}"
    is_writable = True

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        yield from scanner.expect(_OPEN)
        yield from read_envelope(scanner, output)
        yield from scanner.expect_closer(_CLOSE)
        output.end_call()

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        return rf'"\n" {envelope_grammar(rules, tool)} "\n" {rules.literal(_CLOSE)}'

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"{_OPEN}\n{write_envelope(call)}\n{_CLOSE}" for call in calls)
