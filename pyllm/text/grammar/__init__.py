"""Constraints on generated text: JSON schemas, regexes, choices and grammars.

Every kind is translated to a Lark grammar, from which `llguidance` computes the masks. It is imported where it is used.
"""

from pyllm.text.grammar.constraint import Constraint
from pyllm.text.grammar.json_rules import json_expression
from pyllm.text.grammar.matcher import Matcher

__all__ = ["Constraint", "Matcher", "json_expression"]
