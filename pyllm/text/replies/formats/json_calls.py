"""What the formats that write their arguments as JSON have in common."""

import json
import re
from typing import Any

from pyllm.text.replies.output import Output, parse_json
from pyllm.text.replies.parts import ToolCall
from pyllm.text.replies.rules import Rules, quoted
from pyllm.text.replies.scanner import MalformedCallError, Parser, Scanner, Sink
from pyllm.text.replies.schemas import Schema
from pyllm.text.replies.tools import NAME, Tool

_PLAIN_IN_STRING = re.compile(r'[^"\\\x00-\x1f\ud800-\udfff]*')
_PLAIN_BETWEEN_STRINGS = re.compile(r"[-+.,:\w \t\r\n]*", re.ASCII)
_ARGUMENT_KEYS = ("arguments", "parameters")

PYTHON_NAMES = {"None": "null", "True": "true", "False": "false"}
"""How a template that prints a value itself spells JSON's three words."""


def python_names(schema: Schema) -> list[str]:
    """Those of them that stand for the values of a plain boolean or null."""
    return {"boolean": ["True", "False"], "null": ["None"]}.get(schema.type or "", []) if schema.has_only() else []


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def pass_string(scanner: Scanner, sink: Sink) -> Parser[None]:
    """Hand on a JSON string. Models often leave a line break in one unescaped, which is mended."""
    sink((yield from scanner.expect('"')))
    is_escaped = False
    while True:
        if not is_escaped:
            yield from scanner.pass_span(_PLAIN_IN_STRING, sink)
        if "\ud800" <= (yield from scanner.peek()) <= "\udfff":  # A control token.
            raise MalformedCallError
        character = yield from scanner.character()
        sink(to_json(character)[1:-1] if character < " " and not is_escaped else character)
        if character == '"' and not is_escaped:
            return
        is_escaped = character == "\\" and not is_escaped


def read_string(scanner: Scanner) -> Parser[str]:
    pieces: list[str] = []
    yield from pass_string(scanner, pieces.append)
    try:
        return str(parse_json("".join(pieces)))
    except ValueError:
        raise MalformedCallError from None


def pass_object(scanner: Scanner, sink: Sink) -> Parser[None]:
    """Hand on a JSON object, as far as its braces reach. Its syntax is checked when the call ends."""
    sink((yield from scanner.expect("{")))
    depth = 1
    while depth:
        yield from scanner.pass_span(_PLAIN_BETWEEN_STRINGS, sink)
        if (yield from scanner.peek()) == '"':
            yield from pass_string(scanner, sink)
        else:
            sink(bracket := (yield from scanner.expect("{", "}", "[", "]")))
            depth += {"{": 1, "}": -1}.get(bracket, 0)


def read_name(scanner: Scanner) -> Parser[str]:
    """Read a tool's name that has no quotes."""
    yield from scanner.space()
    name = yield from scanner.span(NAME)
    if not (yield from scanner.peek()):  # It may be the start of a longer one.
        raise MalformedCallError
    return name


def read_envelope(scanner: Scanner, output: Output, *, needs_arguments: bool = False) -> Parser[None]:
    """Read `{"name": ..., "arguments": {...}}`, with its keys in any order. The caller ends the call."""
    name, has_begun = None, False
    early: list[str] = []  # Arguments that came before the name.
    seen: set[str] = set()
    delimiter = yield from scanner.expect("{")
    while delimiter != "}":
        key = yield from read_string(scanner)
        key = "arguments" if key in _ARGUMENT_KEYS else key
        if key in seen or key not in ("name", "arguments", "id", "type"):
            raise MalformedCallError
        seen.add(key)
        yield from scanner.expect(":")
        if key == "arguments":
            if has_begun := name is not None:
                output.begin_call(name or "")
            yield from _pass_arguments(scanner, output.add_arguments if has_begun else early.append)
        else:
            value = yield from read_string(scanner)
            if key == "name" and (name := value) not in output.tools:
                raise MalformedCallError
        delimiter = yield from scanner.expect(",", "}")
    if name is None or (needs_arguments and "arguments" not in seen):
        raise MalformedCallError
    if not has_begun:
        output.begin_call(name)
        output.add_arguments("".join(early) or "{}")


def read_envelopes(scanner: Scanner, output: Output) -> Parser[None]:
    """Read a JSON list of calls, or one call without the list."""
    yield from scanner.space()
    is_list = yield from scanner.take("[")
    while True:
        yield from read_envelope(scanner, output)
        output.end_call()
        if not is_list or (yield from scanner.expect(",", "]")) == "]":
            return


def _pass_arguments(scanner: Scanner, sink: Sink) -> Parser[None]:
    yield from scanner.space()
    if (yield from scanner.peek()) == '"':  # JSON text in a string, as in OpenAI's API.
        sink((yield from read_string(scanner)) or "{}")
    elif (yield from scanner.take("null")):
        sink("{}")
    else:
        yield from pass_object(scanner, sink)


def arguments_grammar(rules: Rules, tool: Tool) -> str:
    return rules.json(tool.closed_parameters, tool.where)


def envelope_grammar(rules: Rules, tool: Tool, *, key: str = "arguments", extra: str = "") -> str:
    """The expression for what `read_envelope` reads. `extra` is one for more members."""
    head = quoted(f'{{"name": {to_json(tool.name)}, "{key}": ')
    return f'{head} {arguments_grammar(rules, tool)} {extra} "}}"'


def write_envelope(call: ToolCall) -> str:
    return to_json({"name": call.name, "arguments": call.arguments})
