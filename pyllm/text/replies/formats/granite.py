"""Granite 3: `<|tool_call|>[{"name": "f", "arguments": {...}}, ...]`."""

from collections.abc import Sequence

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.json_calls import envelope_grammar, read_envelopes, write_envelope
from pyllm.text.replies.output import Output
from pyllm.text.replies.parts import ToolCall
from pyllm.text.replies.rules import Rules
from pyllm.text.replies.scanner import Parser, Scanner
from pyllm.text.replies.tools import Tool

_OPEN = "<|tool_call|>"


class Granite(CallFormat):
    signs = ("<|start_of_role|>", "tools")
    markers = openers = (_OPEN, "<tool_call>")  # Granite 3.1 writes the second, whatever its template asks for.
    separator = ", "
    brackets = ("[", "]")
    is_writable = True

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        yield from scanner.expect(*self.openers)
        yield from read_envelopes(scanner, output)

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        return envelope_grammar(rules, tool)

    def write(self, calls: Sequence[ToolCall]) -> str:
        return f"{_OPEN}[{', '.join(map(write_envelope, calls))}]"
