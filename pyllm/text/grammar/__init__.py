"""Constraints on generated text: JSON schemas, regexes, choices and grammars, enforced by `llguidance`.

Every kind becomes a Lark grammar. `llguidance` is imported where it is used.
"""

from pyllm.text.grammar.constraint import Constraint
from pyllm.text.grammar.matcher import Matcher
from pyllm.text.grammar.schema import json_expression

__all__ = ["Constraint", "Matcher", "json_expression"]
