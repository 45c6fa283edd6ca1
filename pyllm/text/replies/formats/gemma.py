"""Gemma 4 and FunctionGemma: `call:f{key:value}`, like JSON with bare keys and a token around each string."""

import re
from typing import Any, ClassVar

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.json_calls import PYTHON_NAMES, pass_string, python_names, read_name, to_json
from pyllm.text.replies.output import MAX_DEPTH, Output
from pyllm.text.replies.rules import ANY_TEXT, Rules, either, quoted
from pyllm.text.replies.scanner import MalformedCallError, Parser, Scanner, Sink
from pyllm.text.replies.schemas import Member, Schema, union
from pyllm.text.replies.tools import Tool

_BARE_KEY = re.compile(r'[^:,{}\[\]<"\ud800-\udfff]*')
_SCALAR = re.compile(r"[-+.\w]*", re.ASCII)


class _Gemma(CallFormat):
    closer: ClassVar[str]
    quote: ClassVar[str]

    def read(self, scanner: Scanner, output: Output) -> Parser[None]:
        yield from scanner.expect(*self.openers)
        yield from scanner.expect("call:")
        output.begin_call((yield from read_name(scanner)))
        yield from self._pass_value(scanner, output.add_arguments, 0)
        yield from scanner.expect_closer(self.closer)
        output.end_call()

    def call_grammar(self, rules: Rules, tool: Tool) -> str:
        rules.check(tool.closed_parameters, tool.where)
        schema = Schema(tool.closed_parameters, tool.parameters)
        arguments = _ValueGrammar(rules, self.quote, tool.where).value(schema)
        return f"{quoted(f'call:{tool.name}')} {arguments} {rules.literal(self.closer)}"

    def _pass_value(self, scanner: Scanner, sink: Sink, depth: int) -> Parser[None]:
        """Hand on a value as JSON. JSON itself is accepted too."""
        if depth > MAX_DEPTH:
            raise MalformedCallError
        yield from scanner.space()
        if (yield from self._pass_string(scanner, sink)):
            return
        if not (bracket := (yield from scanner.take("{", "["))):
            word = yield from scanner.span(_SCALAR)
            sink(PYTHON_NAMES.get(word, word))
            return
        sink(bracket)
        closer = "}" if bracket == "{" else "]"
        yield from scanner.space()
        delimiter = yield from scanner.take(closer)
        while delimiter != closer:
            sink(", " if delimiter else "")
            if bracket == "{":
                yield from scanner.space()
                if not (yield from self._pass_string(scanner, sink)):
                    sink(to_json((yield from scanner.span(_BARE_KEY)).rstrip()))
                yield from scanner.expect(":")
                sink(": ")
            yield from self._pass_value(scanner, sink, depth + 1)
            delimiter = yield from scanner.expect(",", closer)
        sink(closer)

    def _pass_string(self, scanner: Scanner, sink: Sink) -> Parser[bool]:
        """Hand on a string, if one comes next."""
        if (yield from scanner.take(self.quote)):
            sink('"')
            yield from scanner.pass_through((self.quote,), lambda text: sink(to_json(text)[1:-1]))
            sink('"')
        elif (yield from scanner.sees('"')):
            yield from pass_string(scanner, sink)
        else:
            return False
        return True


class Gemma4(_Gemma):
    separator, closer, quote = "<|tool_call>", "<tool_call|>", '<|"|>'
    openers = signs = (separator,)
    markers = (separator, closer, quote)
    shows_words_as_reasoning = True  # As content they would follow the results, and end the turn.


class FunctionGemma(_Gemma):
    separator, closer, quote = "<start_function_call>", "<end_function_call>", "<escape>"
    openers = signs = (separator,)
    markers = (separator, closer, quote)


class _ValueGrammar:
    """Gemma's syntax for a schema's values. What it cannot express, such as a string's pattern, is written as JSON."""

    def __init__(self, rules: Rules, quote: str, where: str) -> None:
        self._rules, self._quote, self._where = rules, quote, where
        self._names: dict[int, str] = {}  # By the identity of the source, so that recursion ends.

    def value(self, schema: Schema) -> str:
        if id(schema.source) not in self._names:
            name = self._names[id(schema.source)] = self._rules.new_name()
            own = [(branch, self._own_syntax(branch)) for branch in schema.branches]
            choices = [expression for _, expression in own if expression]
            choices += [quoted(word) for branch in schema.branches for word in python_names(branch)]
            if rest := [branch for branch, expression in own if not expression]:
                choices.append(self._rules.json(union(rest).standalone(), self._where))
            if not all(branch.keywords for branch in schema.branches):
                choices.append(self._string(ANY_TEXT))
            self._rules.include(f"{name}: {either(choices)}")
        return self._names[id(schema.source)]

    def _own_syntax(self, schema: Schema) -> str | None:
        if schema.text_shape:
            return self._string(schema.text_shape)
        if schema.values:
            return either(map(self._constant, schema.values))
        if schema.members:
            return self._object(schema.members)
        if schema.type == "array" and schema.has_only("items", "minItems", "maxItems"):
            items = schema.keywords.get("items", True)
            if isinstance(items, dict) or items is True:
                return self._array(schema.part(items), *schema.size("Items"))
        return None

    def _string(self, shape: str) -> str:
        text = self._rules.text(without=[self._quote], shape=shape)
        return f"{self._rules.literal(self._quote)} {self._rules.followed_by(text, self._quote)}"

    def _constant(self, value: Any) -> str:
        if isinstance(value, str) and value and self._quote not in value:
            return self._string(quoted(value))
        return quoted(to_json(value))

    def _array(self, items: Schema, least: int, most: int | None) -> str:
        if most == 0:
            return '"[" "]"'
        item = self.value(items)
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, members: list[Member]) -> str:
        # From the last member to the first: `first` is the rest if nothing came before, and `later` if something did.
        first, later, is_optional = "", "", True
        # The templates sort the keys.
        for name, schema, is_required in sorted(members, key=lambda member: member.name.lower(), reverse=True):
            is_bare = name and _BARE_KEY.fullmatch(name) and name == name.strip()
            member = f"{quoted(f'{name if is_bare else to_json(name)}:')} {self.value(schema)}"
            first = self._rules.rule(f"{member} {later}" + ("" if is_required or not first else f" | {first}"))
            later = self._rules.rule(f'("," {member}){"" if is_required else "?"} {later}')
            is_optional &= not is_required
        return f'"{{" {first}{"?" if is_optional else ""} "}}"'
