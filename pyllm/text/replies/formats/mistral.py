"""Mistral's three generations, each after `[TOOL_CALLS]`: a JSON list, `f[CALL_ID]id[ARGS]{...}` and `f[ARGS]{...}`."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from typing import ClassVar

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.json_calls import (
    arguments_grammar,
    envelope_grammar,
    pass_object,
    read_envelopes,
    read_name,
)
from pyllm.text.replies.output import Output
from pyllm.text.replies.parts import ToolCall
from pyllm.text.replies.rules import Rules, quoted
from pyllm.text.replies.scanner import Parser, Scanner
from pyllm.text.replies.tools import Tool

_OPEN, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = "[a-zA-Z0-9]{9}"  # The templates reject any other.


class Mistral(CallFormat):
    signs: ClassVar[tuple[str, ...]] = (_OPEN, _ARGS)
    markers = (_OPEN, _CALL_ID, _ARGS)
    openers = (_OPEN,)
    separator = _OPEN

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        yield from scanner.expect(_OPEN)
        yield from scanner.space()
        if (yield from scanner.sees("[", "{")):
            yield from read_envelopes(scanner, output)
            return
        output.begin_call((yield from read_name(scanner)))
        if (yield from scanner.take(_CALL_ID)):
            yield from read_name(scanner)
        yield from scanner.take(_ARGS)
        yield from pass_object(scanner, output.add_arguments)
        output.end_call()

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        call_id = f"({rules.literal(_CALL_ID)} /{_ID}/)?" if _CALL_ID in self.signs else ""
        return f"{quoted(tool.name)} {call_id} {rules.literal(_ARGS)} {arguments_grammar(rules, tool)}"

    @staticmethod
    def new_id() -> str:
        return secrets.token_hex(5)[:9]

    @staticmethod
    def history_id(call: ToolCall, number: int) -> str:
        if re.fullmatch(_ID, call.id):
            return call.id
        return hashlib.sha256(f"{number} {call.id}".encode()).hexdigest()[:9]


class MistralWithIds(Mistral):
    signs = (_OPEN, _CALL_ID, _ARGS)


class MistralList(Mistral):
    signs = (_OPEN,)
    separator = ", "

    def grammar(self, rules: Rules, tools: Sequence[Tool], is_parallel: bool) -> str:
        # The SentencePiece models put a space after a control token.
        return f'" "? "[" {super().grammar(rules, tools, is_parallel)} "]"'

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        return envelope_grammar(rules, tool, extra=f'(/, "id": "{_ID}"/)?')
