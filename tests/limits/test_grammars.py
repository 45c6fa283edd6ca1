"""A constraint that is too large, or that multiplies out, is refused before it takes much time or memory."""

import random
import re

import pytest

from pyllm.errors import ArgumentError, GrammarError
from pyllm.text.grammar import Constraint
from pyllm.text.grammar.expressions import match_ends
from pyllm.text.grammar.patterns import read_regex
from tests.text.replies import prepare

MAKE = "pyllm.text.grammar.budget.SECONDS = seconds; pyllm.text.grammar.Constraint.of({})"


def doubling(rule, first, last):
    return "\n".join([first, *(rule.format(number, number + 1) for number in range(60)), last])


@pytest.mark.parametrize(
    "option",
    [
        "regex='a' * 5_000_000",
        "json_schema={'pattern': 'a' * 500_000}",
        "choices=iter(str, None)",
        "choices=['a' * 20_000_000]",
        """grammar='root ::= ' + '"a" ' * 2_000_000""",
        "json_schema={'enum': list(range(2_000_000))}",
        "json_schema={'const': 'a' * 20_000_000}",
        "json_schema='[' + '{},' * 9_000_000",
        "json_schema=__import__('functools').reduce(lambda inner, _: {'anyOf': [inner, inner]}, range(40), {})",
    ],
)
def test_size(capped, option):
    with pytest.raises(GrammarError, match="too large: it has more than the limit"):
        capped(MAKE.format(option), seconds=60)


@pytest.mark.parametrize(
    "options",
    [
        {"grammar": doubling("r{0} ::= r{1} r{1}", "root ::= r0", 'r60 ::= "a"')},
        {"grammar": doubling("R{0}: R{1} R{1}", "start: R0", "R60: /[ab]?/")},
        {"grammar": 'start: "b" | /a{999999999}/'},
        {"grammar": "start: /(?:(a{999}){999,}?){999}/"},
        {"grammar": 'start: [A ~ 999999]\nA: "a"{999999}'},
        {"grammar": 'start: one{9999}\none: %lark {\nstart: "a"{9999}\n}'},
        {"json_schema": {"minItems": 999_999, "items": {"const": "a" * 999}}, "json_whitespace": 0},
    ],
)
def test_text_that_would_be_written_out(capped, options):
    with pytest.raises(GrammarError, match="longer than the limit of 2,000,000 characters"):
        capped(MAKE.format("**options"), options=options, seconds=60)


@pytest.mark.parametrize(
    "grammar",
    [
        "start: /(a{0,999999}){0,999999}/",
        'start: "{9999999}" /[{9999999}]\\x{10000}{99}\\{9999999\\}/ # "a"{9999999}',
        'start: (one | "b"){9999}\none: "a"{9999}',
        'start: one{9999} two\none: %lark {\nstart: "a"\n}\ntwo: %lark {\nstart: "a"{9999}\n}',
        'start: %json {"type": "array", "maxItems": 9, "title": "a{9999999}"}',
    ],
)
def test_what_only_looks_long_is_accepted(grammar):
    assert Constraint.of(grammar=grammar)


def test_time(capped):
    branches = [{"properties": {"kind": {"const": number}}, "required": ["kind"]} for number in range(3000)]
    with pytest.raises(GrammarError, match=r"limit of 0\.3 seconds"):
        capped(MAKE.format("json_schema=schema"), schema={"oneOf": branches}, seconds=0.3)


def test_a_pattern_that_would_backtrack_on_a_name(capped):
    schema = {"properties": {"a" * 60 + "!": {}}, "patternProperties": {"^(a+)+$": {"type": "null"}}}
    capped(MAKE.format("json_schema=schema"), schema=schema, seconds=60)


def test_matching_without_backtracking_agrees_with_python():
    generator = random.Random(0)

    def pattern(depth):
        if not depth:
            return generator.choice(["a", "b", "[ab]", ""])
        form = generator.choice(["{}{}", "(?:{}|{})", "(?:{})*{}", "(?:{})?{}", "(?:{}){{2,3}}{}", "(?:{}){{5,}}{}"])
        return form.format(pattern(depth - 1), pattern(generator.randrange(depth)))

    for source in (pattern(2) for _ in range(200)):
        expression, text = read_regex(source, "regex"), "".join(generator.choices("ab", k=6))
        assert match_ends(expression, text, {0}) == {end for end in range(7) if re.fullmatch(source, text[:end])}


@pytest.mark.parametrize("stop", [["a"] * 4097, ["a" * 10_001]])
def test_stop_strings(stop):
    with pytest.raises(ArgumentError, match="and the limit is"):
        prepare().reader(stop)
