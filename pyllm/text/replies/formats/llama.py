"""Llama 3.1 to 3.3: `{"name": "f", "parameters": {...}}` as the whole answer, perhaps after `<|python_tag|>`."""

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.json_calls import envelope_grammar, read_envelope
from pyllm.text.replies.output import Output
from pyllm.text.replies.rules import Rules
from pyllm.text.replies.scanner import Parser, Scanner
from pyllm.text.replies.tools import Tool

_TAG = "<|python_tag|>"


class Llama3(CallFormat):
    signs = ("<|start_header_id|>", "ipython", '"parameters": ')
    markers = (_TAG,)
    openers = (_TAG,)
    bare_start = r'/\{\s*"(name|parameters|arguments|type|id)"/'
    separator = "; "

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        is_tagged = yield from scanner.take(_TAG)
        while True:
            yield from read_envelope(scanner, output, needs_arguments=not is_tagged)
            output.end_call()
            blanks = yield from scanner.space()
            if not (yield from scanner.take(";")) and (yield from scanner.peek()) != "{":
                output.add_text(blanks)
                return
            yield from scanner.space()
            if not (yield from scanner.peek()):
                return

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        return envelope_grammar(rules, tool, key="parameters")
