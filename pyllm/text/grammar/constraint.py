"""What a text has to look like, apart from any tokenizer."""

from __future__ import annotations

import functools
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pyllm.arguments import check_text
from pyllm.errors import ArgumentError, GrammarError
from pyllm.text.grammar import budget, lark
from pyllm.text.grammar.expressions import NOTHING, as_regex, literal
from pyllm.text.grammar.gbnf import gbnf_to_lark, is_gbnf
from pyllm.text.grammar.json_rules import json_grammar
from pyllm.text.grammar.patterns import read_regex
from pyllm.text.grammar.schema import is_model

# MULTILINE changes nothing for anchors at the ends of a whole match.
_FLAGS = {re.ASCII: "a", re.IGNORECASE: "i", re.DOTALL: "s", re.VERBOSE: "x"}


@dataclass(frozen=True, repr=False)
class Constraint:
    """A checked set of texts. Make one with `Constraint.of`, and follow a text through it with a `Matcher`."""

    _source: str
    _label: str
    _parse: Callable[[str], Any] | None = None

    @classmethod
    @budget.timed()
    def of(
        cls,
        *,
        json_schema: Any = None,
        regex: str | re.Pattern[str] | None = None,
        choices: Iterable[str] | None = None,
        grammar: str | None = None,
        json_whitespace: int | None = None,
    ) -> Constraint | None:
        """The constraint that one of the options describes, or None if none is given."""
        options = {"json_schema": json_schema, "regex": regex, "choices": choices, "grammar": grammar}
        if len(given := [name for name, value in options.items() if value is not None]) > 1:
            raise ArgumentError(f"{' and '.join(given)} cannot be combined; pass one of them")
        if json_schema is not None:
            source = json_grammar(json_schema, "json_schema", json_whitespace)
            if is_model(json_schema):
                return cls(source, f"json_schema={json_schema.__name__}", json_schema.model_validate_json)
            return cls(source, _label("json_schema", json_schema), json.loads)
        if json_whitespace is not None:
            raise ArgumentError("json_whitespace has no effect without json_schema")
        if regex is not None:
            return cls(_regex_grammar(regex), _label("regex", getattr(regex, "pattern", regex)))
        if choices is not None:
            texts = _checked_choices(choices)
            source = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, texts))}"
            return cls(lark.check_size(source, "choices"), _label("choices", texts))
        if grammar is not None:
            check_text(grammar, "grammar")
            budget.expect("grammar", len(grammar), budget.TEXT_LENGTH)
            return cls(_lark_of(grammar.removeprefix("\ufeff")), _label("grammar", grammar))
        return None

    @classmethod
    @budget.timed()
    def from_lark(cls, source: str) -> Constraint:
        """The constraint of a Lark grammar, which may name tokens as `<[id]>`."""
        check_text(source, "grammar")
        lark.check(source)
        return cls(source, _label("grammar", source))

    @property
    def has_value(self) -> bool:
        """Whether `parse` gives one."""
        return self._parse is not None

    def parse(self, text: str) -> Any:
        """The value of a finished text: its decoded JSON or its Pydantic instance, and None for other kinds."""
        try:
            return self._parse(text) if self._parse else None
        except Exception as error:  # A Pydantic class runs its owner's code.
            reason = f"{type(error).__name__}: {error}"
            raise GrammarError(f"the output could not be parsed: {reason}\nThe output was: {text}") from error

    def embedded(self, name: str) -> str:
        """Lark that defines the rule `name` as this constraint's texts, and changes nothing else in a grammar."""
        return f"{name}: %lark {{\n{self._source}\n}}\n"

    def __repr__(self) -> str:
        return f"Constraint({self._label})"


def _label(option: str, value: object) -> str:
    shortened = reprlib.Repr()
    shortened.maxstring, shortened.maxlevel = 100, 2
    text = shortened.repr(value)
    return f"{option}={text if len(text) <= 50 else text[:47] + '...'}"


def _regex_grammar(regex: str | re.Pattern[str]) -> str:
    if isinstance(regex, re.Pattern) and isinstance(regex.pattern, str):
        flags = "".join(letter for flag, letter in _FLAGS.items() if regex.flags & flag)
        regex = f"(?{flags})" * bool(flags) + regex.pattern
    check_text(regex, "regex")
    if (expression := read_regex(str(regex), "regex")) is NOTHING:
        raise GrammarError("regex: no text can match it")
    return lark.check_size(f"start: /{as_regex(expression)}/", "regex")


def _checked_choices(choices: Iterable[str]) -> list[str]:
    if isinstance(choices, str | bytes | Mapping) or not isinstance(choices, Iterable):
        raise GrammarError(f"choices must be a list of strings, not {reprlib.repr(choices)}")
    texts, length = [], 0
    for index, text in enumerate(choices):
        check_text(text, f"choices[{index}]")
        budget.expect("choices", length := length + len(text) + 1, budget.TEXT_LENGTH)
        texts.append(text)
    if not texts:
        raise GrammarError("choices is empty: there must be at least one")
    return texts


@functools.lru_cache(32)
def _lark_of(grammar: str) -> str:
    if not is_gbnf(grammar):
        lark.check(grammar)
        return grammar
    try:
        return lark.check_size(gbnf_to_lark(grammar), "grammar")
    except RecursionError:
        raise GrammarError("grammar is nested too deeply") from None
