import json
import random
import re

import jsonschema
import numpy as np
import pytest

from pyllm.errors import ArgumentError, GrammarError
from pyllm.text.grammar import Constraint, Matcher
from pyllm.text.replies.formats import FORMATS
from tests.support.walks import allowed
from tests.text.replies import BOOK, KINDS, TOOLS, WITH_TOOLS, prepare, read, read_tokens, recorded_turns, vocabulary

SMALL = {"type": "integer", "minimum": 5, "maximum": 99}
AWKWARD = {
    "name": "book.all",
    "parameters": {
        "type": "object",
        "properties": {
            "short": {"type": "string", "minLength": 2, "maxLength": 4},
            "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
            "unit": {"anyOf": [{"enum": ["°C", "12", "null x"]}, {"type": "null"}]},
            "maybe": {"type": ["string", "null"]},
            "either": {"anyOf": [{"type": "string", "maxLength": 2}, SMALL]},
            "odd: key": {"const": True},
            "tree": {"$ref": "#/$defs/tree"},
            "pair": {"type": "array", "items": {"$ref": "#/properties/short"}, "minItems": 2, "maxItems": 3},
            "map": {"type": "object", "additionalProperties": SMALL},
        },
        "required": ["zip", "either", "tree"],
        "$defs": {
            "tree": {
                "type": "object",
                "properties": {"size": SMALL, "left": {"$ref": "#/$defs/tree"}},
                "additionalProperties": False,
            }
        },
    },
}
FREE = {"name": "free", "parameters": {"type": "object", "additionalProperties": SMALL}}
ALL_TOOLS = [*TOOLS, AWKWARD, FREE]
SCHEMAS = {tool["name"]: tool.get("parameters", {"maxProperties": 0}) for tool in ALL_TOOLS}
ANSWER = {
    "type": "object",
    "properties": {"name": {"type": "string"}},
    "required": ["name"],
    "additionalProperties": False,
}
PHRASES = ["</think>", "\n</parameter>", "</arg_value>", '<|"|>', "<escape>", '"', "}", "]", ",", "<|end|>"] + [
    "<think>"
] * 4


@pytest.fixture(autouse=True)
def no_parser_fails(monkeypatch):
    """The matcher would mend a panic of llguidance, but these grammars must not cause one."""
    monkeypatch.delattr(Matcher, "_start_over")


def walk(reply, kind, generator, phrases=()):
    """Random tokens under the mask, up to an end that it allows. Phrases are mixed in, or few walks would end."""
    tokenizer = vocabulary(kind)
    matcher, tokens, waiting = Matcher(reply.constraint, tokenizer, tokenizer.vocab_size), [], []
    phrases = [tokenizer.encode(phrase, parse_special=True) for phrase in [*PHRASES, *phrases]]
    for _ in range(3000):
        matcher.fill_mask()
        bits = np.unpackbits(matcher.mask.view(np.uint8), bitorder="little")
        options = [token for token in np.flatnonzero(bits).tolist() if token not in tokenizer.end_ids]
        if matcher.may_end and not (waiting and options) and (not options or generator.random() < 0.5):
            return tokens
        if not waiting and generator.random() < 0.6:
            waiting = list(generator.choice([phrase for phrase in phrases if bits[phrase[0]]] or [[]]))
        if not waiting or not bits[waiting[0]]:
            waiting = [generator.choice(options)]
        tokens.append(waiting.pop(0))
        matcher.accept(tokens[-1])
    raise AssertionError(f"no end to {tokenizer.decode(tokens, show_special=True)!r}")


def walks(count, kind, format, *, phrases=(), **options):
    reasoning = None if format == "harmony" else "think"
    reply = prepare(kind, tool_format=format, reasoning_format=reasoning, **options)
    generator = random.Random(f"{kind} {format}")
    for _ in range(count):
        tokens = walk(reply, kind, generator, [*FORMATS[format].markers, *phrases])
        result = read_tokens(reply, tokens)
        print(repr(vocabulary(kind).decode(tokens, show_special=True)), result)
        for name, arguments in result.calls:
            jsonschema.validate(arguments, SCHEMAS[name])
        yield result


def accepts(reply, kind, text):
    tokenizer = vocabulary(kind)
    matcher = Matcher(reply.constraint, tokenizer, tokenizer.vocab_size)
    try:
        for token in tokenizer.encode(text, parse_special=True):
            matcher.accept(token)
    except GrammarError:
        return False
    return matcher.may_end


every_format = pytest.mark.parametrize("format", FORMATS)
two_kinds = pytest.mark.parametrize("kind", ["control", "text"])


@every_format
@pytest.mark.parametrize("kind", KINDS)
def test_required_gives_valid_calls_and_nothing_else(format, kind):
    for result in walks(5, kind, format, tools=ALL_TOOLS, tool_choice="required"):
        assert result.calls
        assert not result.text or format == "harmony"  # It may announce its call.


@every_format
@two_kinds
def test_a_named_tool_once(format, kind):
    choice = {"type": "function", "function": {"name": "book.all"}}
    for result in walks(3, kind, format, tools=ALL_TOOLS, tool_choice=choice, parallel_tool_calls=False):
        assert [name for name, _ in result.calls] == ["book.all"]


@every_format
@two_kinds
def test_auto_without_parallel_calls(format, kind):
    openers = getattr(FORMATS[format], "openers", ()) * 20
    results = walks(12, kind, format, phrases=openers, tools=TOOLS[1:], parallel_tool_calls=False)
    assert max(len(result.calls) for result in results) == 1


@every_format
@two_kinds
def test_either_calls_or_a_conforming_answer(format, kind):
    outcomes = set()
    for result in walks(16, kind, format, tools=TOOLS[1:], constraint=Constraint.of(json_schema=ANSWER)):
        outcomes.add(bool(result.calls))
        if result.calls:
            assert not result.text
        else:
            jsonschema.validate(json.loads(result.text), ANSWER)
    assert outcomes == {False, True}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", ["hermes", "harmony"])
@pytest.mark.parametrize("pattern", [r"\n ?[ab]\n", r"[^x]{8,12}x"])
def test_the_answer_after_reasoning_is_exactly_what_the_constraint_allows(format, kind, pattern):
    results = list(walks(20, kind, format, constraint=Constraint.of(regex=pattern)))
    assert all(re.fullmatch(pattern, result.text) for result in results)
    assert any(result.reasoning for result in results)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "turn"), recorded_turns().items())
def test_the_grammars_allow_what_real_templates_render(name, turn, kind):
    options = {"tools": TOOLS, "tool_format": turn["tool_format"], "reasoning_format": turn["reasoning_format"]}
    # The blanks after reasoning are those of the template in use.
    gap = re.search(r"</think>(\s*)|$", turn["text"])[1] or ""
    options["chat_template"] = WITH_TOOLS.replace("+ message.content", f"+ '</think>{gap}' + message.content")
    text = turn["text"].rstrip()
    if name == "functiongemma-vllm":  # It writes lists as JSON, and the model as Gemma 4 does.
        text = text.replace('[{"age": 1.5}, {}]', "[{age:1.5},{}]").replace(">\n<", "><")
    assert accepts(prepare(kind, **options, tool_choice="required"), kind, text)
    assert not accepts(prepare(kind, **options, tool_choice="required"), kind, text.replace("aisle", "floor"))
    assert not accepts(prepare(kind, **options, tool_choice="now"), kind, text)
    assert not accepts(prepare(kind, **options, tool_choice="none"), kind, text)
    assert accepts(prepare(kind, **options, parallel_tool_calls=False), kind, text) == (turn["calls"] == 1)
    assert accepts(prepare(kind, **options | {"tools": [BOOK | {"strict": True}, TOOLS[1]]}), kind, text)


@every_format
@two_kinds
@pytest.mark.parametrize("options", [{"tool_choice": "none"}, {"parallel_tool_calls": False}])
def test_an_answer_is_free_unless_a_call_is_demanded(format, kind, options):
    text = "<|channel|>final<|message|>" * (format == "harmony") + '{"If": a < b}, then b [is] more.\n'
    assert accepts(prepare(kind, tools=TOOLS, tool_format=format, **options), kind, text)


def test_a_grammar_only_where_one_is_needed():
    constraint = Constraint.of(json_schema=ANSWER)
    assert prepare(tools=TOOLS, tool_format="hermes", reasoning_format="think").constraint is None
    assert prepare(constraint=constraint).constraint is constraint
    assert prepare(constraint=constraint, chat_template=WITH_TOOLS + "<think></think>").constraint is constraint
    opened = prepare(constraint=constraint, chat_template=WITH_TOOLS + "<think>\n")
    assert accepts(opened, "control", 'Hm.\n</think>\n\n{"name": "a"}')
    assert not accepts(opened, "control", '{"name": "a"}')


@every_format
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(format):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}]
    assert prepare(tools=tools, tool_format=format).constraint is None
    with pytest.raises(GrammarError, match=r"(?s)(?=.*'f')(?=.*uniqueItems)"):
        prepare(tools=tools, tool_format=format, tool_choice="required")


def test_demands_that_cannot_be_met():
    tools = [{"name": "f", "parameters": {"minProperties": 1, "additionalProperties": True}}]
    with pytest.raises(GrammarError, match="minProperties"):
        prepare(tools=tools, tool_format="glm", tool_choice="required")
    with pytest.raises(ArgumentError, match="no answer for the constraint"):
        prepare(tools=TOOLS, tool_format="hermes", tool_choice="now", constraint=Constraint.of(regex="a"))


@every_format
def test_bounded_values_before_a_control_token(format):
    bounded = [SMALL, {"minimum": 5, "maximum": 6, "multipleOf": 0.5}, {"enum": [1, 10, "a", "ab"]}]
    bounded += [{"type": "string", "maxLength": 1}, {"type": "integer", "multipleOf": 3, "minimum": 0, "maximum": 9999}]
    properties = dict(zip("abcde", bounded, strict=True))
    tools = [{"name": "free", "parameters": {"properties": properties, "required": [*properties]}}]
    reply = prepare(tools=tools, tool_format=format, tool_choice="required", parallel_tool_calls=False)
    generator = random.Random(0)
    for _ in range(8):
        ((_, arguments),) = read_tokens(reply, walk(reply, "control", generator, FORMATS[format].markers)).calls
        jsonschema.validate(arguments, tools[0]["parameters"])


@pytest.mark.parametrize(
    ("format", "before"), [("harmony", "<|channel|>final<|message|>"), ("think", "<think></think>\n\n")]
)
def test_a_bounded_number_as_the_answer(format, before):
    tokenizer, reply = (
        vocabulary("control"),
        prepare(constraint=Constraint.of(json_schema=SMALL), reasoning_format=format),
    )
    matcher = Matcher(reply.constraint, tokenizer, tokenizer.vocab_size)
    for token in [*tokenizer.encode(before + "41", parse_special=True), tokenizer.eos_id]:
        assert token in allowed(matcher)
        matcher.accept(token)
    assert matcher.must_end


@pytest.mark.parametrize("format", ["qwen-xml", "glm", "gemma-4"])
def test_annotations_and_odd_spellings_of_a_schema_change_no_grammar(format):
    def source(**parameters):
        tools = [{"name": "f", "parameters": parameters}]
        return prepare(tools=tools, tool_format=format, tool_choice="required").constraint._source

    plain = {"a": {"type": "string", "maxLength": 9}, "b": {"type": "array", "minItems": 2, "maxItems": 10**6}}
    odd = {
        "a": {"type": "string", "maxLength": 9.0, "format": "path", "example": "/", "x-order": 1},
        "b": {"type": "array", "minItems": 2.0, "maxItems": 2**31 - 1},
    }
    assert source(properties=odd, required=None, **{"x-origin": "server"}) == source(properties=plain)
    assert source(properties=None) == source()


def test_a_restricted_string_may_look_like_broken_json():
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "string", "pattern": "."}}}}]
    call = '<tool_call>\n<function=f>\n<parameter=a>\n[^"]+\n</parameter>\n</function>\n</tool_call>'
    assert read(call, tools=tools, tool_format="qwen-xml").calls == [("f", {"a": '[^"]+'})]
