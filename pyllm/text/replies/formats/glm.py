"""GLM 4.5 to 4.7: `<tool_call>f<arg_key>a</arg_key><arg_value>value</arg_value></tool_call>`."""

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.json_calls import read_name
from pyllm.text.replies.formats.tagged_calls import arguments_grammar, read_argument
from pyllm.text.replies.output import Output
from pyllm.text.replies.rules import Rules, quoted
from pyllm.text.replies.scanner import Parser, Scanner
from pyllm.text.replies.tools import Tool

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_KEY, _END_KEY, _VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_BREAK = r'"\n"?'  # GLM 4.7 dropped the line breaks between tags.


class Glm(CallFormat):
    signs = (_OPEN, _KEY, _VALUE)
    markers = (_OPEN, _CLOSE, _KEY, _END_KEY, _VALUE, _END_VALUE)
    openers = (_OPEN,)

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        yield from scanner.expect(_OPEN)
        tool = output.begin_call((yield from read_name(scanner)))
        output.add_arguments("{")
        is_first = True
        while (yield from scanner.expect(_KEY, _CLOSE)) == _KEY:
            key: list[str] = []
            yield from scanner.pass_through((_END_KEY,), key.append)
            yield from scanner.expect(_VALUE)
            yield from read_argument(scanner, output, tool, "".join(key).strip(), (_END_VALUE,), is_first=is_first)
            is_first = False
        output.add_arguments("}")
        output.end_call()

    def separator_grammar(self, rules: Rules) -> str:
        return f"{_BREAK} {rules.literal(_OPEN)}"

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        def opener(name: str) -> str:
            return f"{_BREAK} {rules.literal(_KEY)} {name} {rules.literal(_END_KEY)} {_BREAK} {rules.literal(_VALUE)}"

        arguments = arguments_grammar(rules, tool, opener, _END_VALUE)
        return f"{quoted(tool.name)} {arguments} {_BREAK} {rules.literal(_CLOSE)}"
