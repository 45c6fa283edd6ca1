"""What a text has to look like, apart from any tokenizer."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyllm.errors import GrammarError
from pyllm.text.grammar.schema import json_expression


@dataclass(frozen=True)
class Constraint:
    _source: str
    _parse: Callable[[str], Any] | None = None

    @classmethod
    def of(cls, *, json_schema=None, regex=None, choices=None, grammar=None, json_whitespace=None):
        import llguidance

        if json_schema is not None:
            expression = json_expression(json_schema, where="json_schema", whitespace=json_whitespace)
            return cls.from_lark(f"start: {expression}", parse=getattr(json_schema, "model_validate_json", json.loads))
        if regex is not None:
            return cls.from_lark(f"start: /{llguidance.regex_to_lark(regex)}/")
        if choices is not None:
            return cls.from_lark("start: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in choices))
        return None if grammar is None else cls.from_lark(llguidance.grammar_from("gbnf", grammar))

    @classmethod
    def from_lark(cls, source: str, *, parse: Callable[[str], Any] | None = None) -> Constraint:
        import llguidance

        if message := llguidance.LLMatcher.validate_grammar(source):
            raise GrammarError(message)
        return cls(source, parse)

    def parse(self, text: str) -> Any:
        return self._parse(text) if self._parse else None

    def embedded(self, name: str) -> str:
        return f"{name}: %lark {{\n{self._source}\n}}\n"

    def _for_tokenizer(self, tokenizer: Any, size: int) -> str:
        return self._source
