"""DeepSeek V3, R1 and V3.1: a section of calls, each a name and JSON between markers."""

from collections.abc import Sequence
from typing import ClassVar

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.json_calls import arguments_grammar, pass_object, read_name, to_json
from pyllm.text.replies.output import Output
from pyllm.text.replies.parts import ToolCall
from pyllm.text.replies.rules import Rules
from pyllm.text.replies.scanner import Parser, Scanner
from pyllm.text.replies.tools import Tool

_OPEN_ALL, _CLOSE_ALL = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_OPEN, _SEPARATOR, _CLOSE = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class DeepSeekV31(CallFormat):
    """The name, the separator, and the arguments."""

    signs: ClassVar[tuple[str, ...]] = (_OPEN_ALL, _SEPARATOR)
    markers = (_OPEN_ALL, _CLOSE_ALL, _OPEN, _SEPARATOR, _CLOSE)
    openers = (_OPEN_ALL,)
    separator = ""
    brackets = ("", _CLOSE_ALL)
    is_writable = True

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        yield from scanner.expect(_OPEN_ALL)
        marker = yield from scanner.expect(_OPEN)
        while marker == _OPEN:
            name = yield from read_name(scanner)
            yield from scanner.expect(_SEPARATOR)
            yield from scanner.space()
            is_fenced = (yield from scanner.peek()) != "{" and name == "function"
            output.begin_call((yield from read_name(scanner)) if is_fenced else name)
            if is_fenced:
                yield from scanner.expect("```json", "```")
            yield from pass_object(scanner, output.add_arguments)
            if is_fenced:
                yield from scanner.expect("```")
            yield from scanner.expect_closer(_CLOSE)
            output.end_call()
            marker = yield from scanner.expect(_OPEN, _CLOSE_ALL)

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        before, after = map(rules.literal, self._around_arguments(tool.name))
        return f"{before} {arguments_grammar(rules, tool)} {after}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = [to_json(call.arguments).join(self._around_arguments(call.name)) for call in calls]
        return _OPEN_ALL + self.separator.join(written) + _CLOSE_ALL

    def _around_arguments(self, name: str) -> tuple[str, str]:
        return f"{_OPEN}{name}{_SEPARATOR}", _CLOSE


class DeepSeekV3(DeepSeekV31):
    """The word "function", the separator, the name, and the arguments in a Markdown fence."""

    signs = (_OPEN_ALL, _SEPARATOR, "```json")
    separator = "\n"

    def _around_arguments(self, name: str) -> tuple[str, str]:
        return f"{_OPEN}function{_SEPARATOR}{name}\n```json\n", f"\n```{_CLOSE}"
