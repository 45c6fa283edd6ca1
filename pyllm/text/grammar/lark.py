"""Checks Lark grammars with llguidance, and ties the tokens that they name to a tokenizer."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote, unquote

from pyllm.errors import GrammarError, OutOfMemoryError
from pyllm.text.grammar import budget, characters
from pyllm.text.grammar.characters import Ranges
from pyllm.text.grammar.lengths import check_lengths
from pyllm.text.grammar.scanner import error_at
from pyllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# What has no group is matched only to be passed over: strings, comments, regexes, and a negation within other text.
_PIECES = re.compile(
    r"""
    "(?:\\.|[^"\\\n])*+"?i? | (?:\#|//)[^\n]* | /(?:\\.|[^/\\])++/?[imslux]*
    | (?P<token><[^<>\s]+>) | (?P<option>\b(?:stop|temperature))\s*=
    | &\s*~ | (?P<negation>~(?!\s*\d))
    """,
    re.VERBOSE,
)
_GBNF_TOKEN = "<gbnf:"
_MOST_LINES = 100_000
_STACK_PER_LEVEL = 2**14
_REFUSED_OPTIONS = {
    "stop": "stop= would have to take back tokens; use suffix= or lazy",
    "temperature": "temperature= is not supported in a grammar",
}

_Result = TypeVar("_Result")
_stack_lock = threading.Lock()


@dataclass(frozen=True)
class Bound:
    """A grammar that names tokens by their ids only."""

    source: str
    named: Ranges
    reserved: Ranges
    """The tokens that its text must not be spelled with, as GBNF has it."""
    matches_any_byte: bool
    """Whether a terminal may match what is not UTF-8, and so the bytes that stand for a control token."""


def gbnf_token(text: str, negated: bool) -> str:
    """A token of GBNF, in a form that passes for Lark until `bind` replaces it."""
    return f"{_GBNF_TOKEN}{'!' * negated}{quote(text)}>"


def check(source: str) -> None:
    """Refuse a grammar that someone wrote in Lark, if it is invalid."""
    if source.lstrip().startswith("{"):
        raise GrammarError("grammar: this is JSON, not GBNF or Lark; a schema is passed as json_schema")
    for piece in _PIECES.finditer(source):
        if piece["option"]:
            raise error_at(source, piece.start(), _REFUSED_OPTIONS[piece["option"]])
    if message := complaint(source):
        places = list(re.finditer(r"(?:at )?(\d+)\((\d+)\): ", message))
        if not places:
            raise GrammarError(f"grammar: {_headline(message)}")
        line, column = places[-1].groups()
        raise GrammarError(f"grammar, line {line}, column {column}: {_headline(message[places[-1].end() :])}")


def check_size(source: str, where: str) -> str:
    """Refuse a grammar that was written here, if it is more than llguidance can take."""
    if message := complaint(source):
        reason = _headline(re.sub(r"(?:at )?\d+\(\d+\): ", "", message))
        raise GrammarError(f"{where} is too complex to enforce: {reason:.200}")
    return source


@functools.lru_cache(64)
def complaint(source: str) -> str:
    from llguidance import LLMatcher

    budget.expect("the constraint", len(source), budget.LARK_LENGTH, "characters as Lark")
    check_lengths(source)
    failed, messages = _with_stack(source, lambda: LLMatcher.validate_grammar_with_warnings(source, limits=_limits()))
    return messages[0] if failed else ""


def new_parser(library: LLTokenizer, source: str) -> LLMatcher:
    from llguidance import LLMatcher

    return _with_stack(source, lambda: LLMatcher(library, source, log_level=0, limits=_limits()))


def failure(parser: LLMatcher) -> str:
    """Why a parser stopped working."""
    message = _headline(parser.get_error())
    return "no token can continue the text" if "NoExtension" in message else message


@functools.lru_cache(1024)
def can_match(terminal: str) -> bool | None:
    """Whether any text matches the body of a terminal, or None if that is too hard to tell."""
    parser = new_parser(_byte_library(), f'%llguidance {{"no_forcing": true}}\nstart: T\nT: {terminal}')
    parser.compute_bitmask()
    return True if not parser.is_error() else False if "NoExtension" in parser.get_error() else None


def bind(source: str, tokenizer: Tokenizer, size: int) -> Bound:
    """Replace names of tokens by ids. A wildcard or a negation never stands for an end token."""
    ordinary = characters.without(((0, size - 1),), characters.union((end, end) for end in tokenizer.end_ids))
    named: list[tuple[int, int]] = []
    reserved: list[tuple[int, int]] = []

    def replace(piece: re.Match[str]) -> str:
        if not (text := piece["token"]):
            return piece[0]
        if from_gbnf := text.startswith(_GBNF_TOKEN):
            text = unquote(text[len(_GBNF_TOKEN) : -1])
        negated = text.startswith(("!", "<[^", "<[*"))
        ranges = characters.union(_ids(text.removeprefix("!"), tokenizer, size))
        reserved.extend(ranges if from_gbnf else ())
        ranges = characters.without(ordinary, ranges) if negated else ranges
        named.extend(ranges)
        return f"<[{','.join(f'{first}-{last}' for first, last in ranges)}]>"

    any_byte = "allow_invalid_utf8" in source or any(piece["negation"] for piece in _PIECES.finditer(source))
    return Bound(_PIECES.sub(replace, source), characters.union(named), characters.union(reserved), any_byte)


def _ids(text: str, tokenizer: Tokenizer, size: int) -> Iterator[tuple[int, int]]:
    if text.startswith("<["):
        ranges = [(int(first), int(last or first)) for first, last in re.findall(r"(\d+)(?:-(\d+))?", text)]
    else:
        added = [token for token, entry in tokenizer._vocabulary.added.items() if entry.content == text]
        tokens = added or tokenizer.encode(text, parse_special=True)
        if len(tokens) != 1:
            raise GrammarError(f"the grammar names {text}, which is not one token of this model")
        ranges = [(tokens[0], tokens[0])]
    for first, last in ranges:
        if last >= size:
            raise GrammarError(f"the grammar names {text}, but the model has only {size} tokens")
        yield first, last


def _with_stack(source: str, build: Callable[[], _Result]) -> _Result:
    """llguidance recurses from rule to rule: a chain of a few thousand would overflow an ordinary stack."""
    lines = source.count("\n")
    if lines > _MOST_LINES:
        raise GrammarError(f"the grammar is too complex to enforce: it has more than {_MOST_LINES} lines as Lark")
    levels = min(lines + source.count("(") + source.count("["), 30 * lines)  # It limits the nesting within a rule.
    if levels < 200:
        return build()
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as executor:
        with _stack_lock:
            previous = threading.stack_size(2**23 + levels * _STACK_PER_LEVEL)
            try:
                result = executor.submit(build)
            except RuntimeError as error:
                raise OutOfMemoryError(f"there is no room for a thread to compile this grammar: {error}") from error
            finally:
                threading.stack_size(previous)
        return result.result()


def _headline(message: str) -> str:
    """llguidance's message without its excerpt of the source and its dump of the state."""
    message = re.split(r"\n\s*\d+ \||\n<", message)[0]
    return " ".join(re.sub(r"(?s)regex parse error:.*\nerror:", "", message).split())


@functools.cache
def _limits() -> LLParserLimits:
    from llguidance import LLParserLimits

    # The defaults suit a server that would rather fail than be slow. These allow about ten times the work.
    return LLParserLimits(
        max_items_in_row=20_000,
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=2_000_000,
        step_max_items=2_000_000,
        verbose_errors=False,
    )


@functools.cache
def _byte_library() -> LLTokenizer:
    from llguidance import LLTokenizer

    return LLTokenizer("byte", slices=[])
