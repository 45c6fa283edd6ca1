"""Runs chat templates, which come from untrusted files, in the dialect of Jinja that transformers defined."""

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from pyllm.errors import TemplateError
from pyllm.text import meter
from pyllm.text.template import compiling
from pyllm.text.template.sandbox import Sandbox

_LONGEST_MESSAGE = 1000
_LONGEST_DATE_FORMAT = 1000


class Template:
    """A compiled chat template. Any number of threads can render it at once, each within limits of its own."""

    def __init__(self, source: str) -> None:
        try:
            with meter.metered(compiling.SECONDS):
                tree = _environment().parse(source)
                self.names = frozenset(node.name for node in tree.find_all(nodes.Name))
                """Every variable that the template mentions."""
                self._compiled = _environment().from_string(compiling.instrumented(tree))
        except TemplateError:
            raise
        except Exception as error:
            place = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise TemplateError(
                f"the chat template is broken{place}: {_one_line(error)}; give another with chat_template="
            ) from None  # Jinja's own error would show the line as it is, terminal escapes and all.

    def render(self, variables: Mapping[str, Any]) -> str:
        """The template's text for these variables."""
        try:
            with meter.metered(meter.SECONDS) as usage:
                usage.allow_for(variables)
                return self._compiled.render(variables)
        except TemplateError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way that Python can.
            raise TemplateError(f"the chat template failed on these messages: {_one_line(error)}") from None


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> Template:
    """The template with this source. Compiling takes far longer than rendering, so recent ones are kept."""
    return Template(source)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only has to render its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@functools.cache
def _environment() -> jinja2.Environment:
    extensions = [_GenerationTag, loopcontrols, compiling.Limited]
    environment = Sandbox({"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters |= compiling.HOOKS
    environment.globals |= {"raise_exception": _reject, "strftime_now": _now}
    return environment


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter is for web pages: it sorts keys, and escapes markup and non-ASCII text."""
    usage = meter.current()
    usage.expect_length((usage.shape(value)[1] + 1) * (indent if isinstance(indent, int) else len(indent or "")))
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None and len(encoder.item_separator + encoder.key_separator) <= 4:
        return encoder.encode(value)
    return Sandbox.concat(encoder.iterencode(value))


def _now(format: str) -> str:
    if len(format) > _LONGEST_DATE_FORMAT:
        raise meter.exceeded(f"has a date format longer than the limit of {_LONGEST_DATE_FORMAT:,} characters")
    return datetime.now().strftime(format)


def _reject(message: object) -> NoReturn:
    raise TemplateError(f"the chat template rejects these messages: {_one_line(message)}")


def _one_line(problem: object) -> str:
    return " ".join(str(problem)[:_LONGEST_MESSAGE].split()).rstrip(".") or type(problem).__name__
