"""Qwen3-Coder and Qwen 3.5: `<tool_call><function=f><parameter=a>value</parameter></function></tool_call>`."""

import re

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.json_calls import read_name
from pyllm.text.replies.formats.tagged_calls import arguments_grammar, read_argument
from pyllm.text.replies.output import Output
from pyllm.text.replies.rules import Rules, quoted
from pyllm.text.replies.scanner import Parser, Scanner
from pyllm.text.replies.tools import Tool

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_KEY = re.compile(r"[^>\n\ud800-\udfff]*")


class QwenXml(CallFormat):
    signs = (_OPEN, _FUNCTION, _PARAMETER)
    markers = (_OPEN, _CLOSE)
    openers = (_OPEN,)
    stray_openers = (_FUNCTION,)
    separator = f"\n{_OPEN}"

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        is_opened = yield from scanner.take(_OPEN)
        yield from scanner.expect(_FUNCTION)
        tool = output.begin_call((yield from read_name(scanner)))
        yield from scanner.expect(">")
        output.add_arguments("{")
        is_first = True
        while (yield from scanner.expect(_PARAMETER, _END_FUNCTION)) == _PARAMETER:
            key = yield from scanner.span(_KEY)
            yield from scanner.expect(">")
            # The value has lines of its own. Any further blanks are part of it.
            yield from scanner.take("\n")
            closers = (f"\n{_END_PARAMETER}", _END_PARAMETER)
            yield from read_argument(scanner, output, tool, key, closers, is_first=is_first)
            is_first = False
        output.add_arguments("}")
        if is_opened:
            yield from scanner.expect_closer(_CLOSE)
        output.end_call()
        if not is_opened:
            yield from scanner.take(f"\n{_CLOSE}", _CLOSE)

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        arguments = arguments_grammar(
            rules, tool, lambda name: rf'"\n{_PARAMETER}" {name} ">\n"', f"\n{_END_PARAMETER}"
        )
        head, tail = f"\n{_FUNCTION}{tool.name}>", f"\n{_END_FUNCTION}\n{_CLOSE}"
        return f"{quoted(head)} {arguments} {rules.literal(tail)}"
