"""Kimi K2: a section of calls, each an id such as `functions.f:0` and JSON between markers."""

import re

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.json_calls import arguments_grammar, pass_object, read_name
from pyllm.text.replies.output import Output
from pyllm.text.replies.parts import ToolCall
from pyllm.text.replies.rules import Rules
from pyllm.text.replies.scanner import Parser, Scanner
from pyllm.text.replies.tools import Tool

_OPEN_ALL, _CLOSE_ALL = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_OPEN, _ARGUMENTS, _CLOSE = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


class Kimi(CallFormat):
    signs = (_OPEN_ALL, _ARGUMENTS)
    markers = (_OPEN_ALL, _CLOSE_ALL, _OPEN, _ARGUMENTS, _CLOSE)
    openers = (_OPEN_ALL,)
    separator = ""
    brackets = ("", _CLOSE_ALL)

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        yield from scanner.expect(_OPEN_ALL)
        marker = yield from scanner.expect(_OPEN)
        while marker == _OPEN:
            call_id = yield from read_name(scanner)
            output.begin_call(re.sub(r"^functions\.|:\d+$", "", call_id))
            yield from scanner.expect(_ARGUMENTS)
            yield from pass_object(scanner, output.add_arguments)
            yield from scanner.expect_closer(_CLOSE)
            output.end_call()
            marker = yield from scanner.expect(_OPEN, _CLOSE_ALL)

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        head = f"{rules.literal(f'{_OPEN}functions.{tool.name}:')} /[0-9]{{1,4}}/ {rules.literal(_ARGUMENTS)}"
        return f"{head} {arguments_grammar(rules, tool)} {rules.literal(_CLOSE)}"

    @staticmethod
    def history_id(call: ToolCall, number: int) -> str:
        """The id is the only place where the model sees the tool's name."""
        return f"functions.{call.name}:{number}"
