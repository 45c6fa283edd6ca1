"""What the formats that put each argument between tags have in common.

They write a string as it is, and any other value as JSON. So only the schema tells the number 1 from the string "1".
"""

import re
from collections.abc import Callable

from pyllm.errors import GrammarError
from pyllm.text.replies.formats.json_calls import PYTHON_NAMES, pass_string, python_names, to_json
from pyllm.text.replies.output import Output, parse_json
from pyllm.text.replies.rules import ANY_TEXT, Rules, either, quoted
from pyllm.text.replies.scanner import Parser, Scanner
from pyllm.text.replies.schemas import Schema, is_of_type, union
from pyllm.text.replies.tools import Tool

_PYTHON_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?P<single>(?:[^'\\]|\\.)*+)(?P<end>')?|\w+""", re.S)
_PYTHON_ESCAPES = {'"': '\\"', "\\'": "'", "\\x": "\\u00"}
_ANY_NAME = "/[a-zA-Z_][a-zA-Z0-9_]{0,63}/"


class TaggedValue:
    """How the values of one schema are written between tags."""

    def __init__(self, schema: Schema) -> None:
        self._branches = schema.branches
        self._words = [value for branch in self._branches for value in branch.values or () if isinstance(value, str)]
        self._others = [branch for branch in self._branches if not _lists_strings(branch)]
        self._shape: str | None = None
        """The terminal that covers every value, if there is one. If not, a string that is not listed gets quotes."""
        if len(self._branches) == 1 and self._branches[0].text_shape:
            self._shape = self._branches[0].text_shape
        elif all(branch.has_only() for branch in self._others) and self._allows_strings:
            self._shape = ANY_TEXT

    @property
    def _allows_strings(self) -> bool:
        return any(branch.type in ("string", None) for branch in self._others)

    def read(self, scanner: Scanner, output: Output, closers: tuple[str, ...]) -> Parser[None]:
        """Read a value and its closer, and add it to the arguments as JSON."""
        is_string = all(branch.type == "string" for branch in self._others)
        if self._shape and is_string:
            output.add_arguments('"')
            yield from scanner.pass_through(closers, lambda text: output.add_arguments(to_json(text)[1:-1]))
            output.add_arguments('"')
            return
        pieces: list[str] = []
        if not self._shape and (yield from scanner.sees(*('"' if is_string else '"{['))) and not self._words:
            # In JSON, a closer inside a string closes nothing. Single quotes show that this is not JSON.
            while (yield from scanner.pass_until((*closers, '"', "'"), pieces.append)) == '"':
                yield from pass_string(scanner, pieces.append)
        yield from scanner.pass_through(closers, pieces.append)
        output.add_arguments(self._as_json(scanner.spell("".join(pieces))))

    def grammar(self, rules: Rules, closer: str, where: str) -> str:
        """The expression for a value and its closer."""
        if self._shape:
            return rules.followed_by(rules.text(without=[closer.strip()], shape=self._shape), closer)
        words = [quoted(word) for word in self._words if closer.strip() not in word]
        words += [quoted(name) for branch in self._others for name in python_names(branch)]
        # If only a control token could follow a number, llguidance would panic, and the matcher have to start over.
        padding = ' " "?' if rules.is_control(closer) else ""
        others = [rules.json(union(self._others).standalone(), where) + padding] if self._others else []
        return f"{either(words + others)} {rules.literal(closer)}"

    def _as_json(self, text: str) -> str:
        if text in self._words:
            return to_json(text)
        source = _json_source(text.strip())
        try:
            value = parse_json(source)
        except ValueError:
            return to_json(text)
        if isinstance(value, str):
            return to_json(text) if self._shape else source
        fits = any(branch.type is None or is_of_type(value, branch.type) for branch in self._others)
        return source if fits or not (self._words or self._allows_strings) else to_json(text)


def _lists_strings(schema: Schema) -> bool:
    return schema.values is not None and all(isinstance(value, str) for value in schema.values)


def _json_source(text: str) -> str:
    """Some templates print values as Python does, and their models have learnt that."""

    def respell(match: re.Match[str]) -> str:
        if match["single"] is None:
            return PYTHON_NAMES.get(match[0], match[0])
        body = re.sub(r'\\.|"', lambda escape: _PYTHON_ESCAPES.get(escape[0], escape[0]), match["single"])
        return f'"{body}"' if match["end"] else match[0]

    return _PYTHON_TOKEN.sub(respell, text)


def read_argument(
    scanner: Scanner, output: Output, tool: Tool, name: str, closers: tuple[str, ...], *, is_first: bool
) -> Parser[None]:
    output.add_arguments(f"{'' if is_first else ', '}{to_json(name)}: ")
    yield from TaggedValue(Schema(tool.parameters, tool.parameters).member(name)).read(scanner, output, closers)


def arguments_grammar(rules: Rules, tool: Tool, opener: Callable[[str], str], closer: str) -> str:
    """The expression for all arguments. `opener` gives the one for what precedes a value, from that for its name."""
    rules.check(tool.closed_parameters, tool.where)
    schema, *others = Schema(tool.parameters, tool.parameters).branches
    if others or schema.members is None:
        plain = {"type", "properties", "required", "additionalProperties"}
        keywords = sorted(tool.parameters.keys() & schema.keywords.keys() - plain)
        raise GrammarError(
            f"{tool.where} have {', '.join(keywords) or 'a union'} at the top, "
            "which cannot be enforced in a format that writes each argument between tags"
        )

    def argument(name: str, value: Schema) -> str:
        return f"({opener(name)} {TaggedValue(value).grammar(rules, closer, tool.where)})"

    if not schema.members and schema.keywords.get("additionalProperties") not in (None, False):
        return argument(_ANY_NAME, schema.member("")) + "*"
    return " ".join(argument(quoted(name), value) + "?" * (not required) for name, value, required in schema.members)
