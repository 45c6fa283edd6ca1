import random
import sys

import pytest

from pyllm.errors import ArgumentError
from pyllm.text.replies.formats import FORMATS
from pyllm.text.replies.reply import prepare_reply
from tests.support.streams import TextStream
from tests.support.vocabulary import CHATML
from tests.text.replies import (
    BOOKING,
    KINDS,
    MARKERS,
    TOOLS,
    USER,
    prepare,
    read,
    read_tokens,
    recorded_turns,
    vocabulary,
)

CALLS = [("book", BOOKING), ("now", {})]
# Granite 3's templates show no calls. This is what they ask for.
GRANITE = '<|tool_call|>[{"name": "book", "arguments": {"city": "Rome"}}, {"arguments": {}, "name": "now"}]'
TURNS = recorded_turns()
ROME, NOW = ("book", {"city": "Rome"}), ("now", {})
HERMES = {"tools": TOOLS, "tool_format": "hermes", "reasoning_format": "think"}
CALL = '<tool_call>\n{"name": "book", "arguments": {"city": "Rome"}}\n</tool_call>'


def options_of(turn):
    return {"tools": TOOLS, "tool_format": turn["tool_format"], "reasoning_format": turn["reasoning_format"]}


def test_every_format_has_a_recorded_turn():
    assert {turn["tool_format"] for turn in TURNS.values()} == FORMATS.keys() - {"granite-3"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", TURNS)
def test_what_real_templates_render_is_read_back(name, kind):
    turn = TURNS[name]
    reasoning = "" if turn["reasoning_format"] == "none" else "Let me see."
    assert read(turn["text"], kind, **options_of(turn)) == ("", reasoning, CALLS[: turn["calls"]])


@pytest.mark.parametrize("name", TURNS)
def test_a_cut_call_is_text_and_never_a_call(name):
    turn, tokenizer = TURNS[name], vocabulary("control")
    reply, tokens = prepare(**options_of(turn)), tokenizer.encode(turn["text"], parse_special=True)
    inside = tokenizer.decode(tokens, show_special=True).index("Paulo") + 5
    for length in range(len(tokens)):
        result = read_tokens(reply, tokens[:length], is_cut=True)
        assert result.calls == CALLS[: len(result.calls)]
        seen = tokenizer.decode(tokens[:length], show_special=True)
        if len(seen) >= inside and not result.calls:
            assert seen.endswith(result.text)
            assert "book" in result.text


def mangled(text, generator):
    for _ in range(generator.randrange(4)):
        place = generator.randrange(len(text) + 1)
        insert = generator.choice([generator.choice(MARKERS), generator.choice('"\\{}[],: \n<x'), "", text[:20]])
        text = text[:place] + insert + text[place + generator.choice([0, 1, 9]) :]
    return text


@pytest.mark.parametrize("name", [*TURNS, "granite"])
def test_where_tokens_are_cut_makes_no_difference(name, monkeypatch):
    turn = TURNS.get(name, {"text": GRANITE, "tool_format": "granite-3", "reasoning_format": "none"})
    reply, generator = prepare("text", **options_of(turn)), random.Random(name)
    pieces = []
    monkeypatch.setattr(vocabulary("text"), "token_bytes", pieces.__getitem__)
    monkeypatch.setattr(type(vocabulary("text")), "vocab_size", 10**6)
    for _ in range(15):
        data = mangled(turn["text"] + generator.choice(["", " So.", "\n"]), generator).encode()
        settings = {"stop": generator.choice([[], ["So", "\n\n"]]), "is_cut": generator.random() < 0.5}
        results = []
        for cuts in ([], range(1, len(data)), sorted(generator.sample(range(len(data)), 30))):
            pieces[:] = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
            results.append(read_tokens(reply, range(len(pieces)), **settings))
        assert results[0] == results[1] == results[2], data


@pytest.mark.parametrize("name", TURNS)
def test_no_tokens_make_the_reader_raise(name):
    turn, tokenizer, generator = TURNS[name], vocabulary("control"), random.Random(name)
    reply = prepare(**options_of(turn))
    for _ in range(25):
        tokens = tokenizer.encode(mangled(turn["text"], generator), parse_special=True)
        tokens.insert(generator.randrange(len(tokens)), generator.randrange(tokenizer.vocab_size + 9))
        result = read_tokens(reply, tokens, stop=["<|im_start|>x"])
        assert result.text or result.reasoning or result.calls


def work_of(function):
    """The characters in the strings on which built-in methods are called, and one for each call."""
    total = 0

    def count(frame, event, callee):
        nonlocal total
        subject = getattr(callee, "__self__", None) if event == "c_call" else None
        total += 1 + (len(subject) if isinstance(subject, str) else 0)

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return total


@pytest.mark.parametrize(
    ("format", "start", "repeated"),
    [
        ("hermes", "", " "),
        ("hermes", "a", "\n"),
        ("hermes", "<think>", " <"),
        ("hermes", "", "<tool_call>{"),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "', "x\\n"),
        ("hermes", '<tool_call>{"arguments": {"a": ', "["),
        ("qwen-xml", "<tool_call><function=book><parameter=party>", "[{"),
        ("gemma-4", "<|tool_call>call:now{a:", "["),
        ("harmony", "<|channel|>", "a "),
    ],
)
def test_work_grows_in_step_with_the_reply(format, start, repeated):
    reply = prepare("text", tools=TOOLS, tool_format=format, reasoning_format=None if format == "harmony" else "think")
    short, long = (list((start + repeated * count).encode()) for count in (150, 600))
    assert work_of(lambda: read_tokens(reply, long)) < 4.2 * work_of(lambda: read_tokens(reply, short))


@pytest.mark.parametrize("stop", [[], ["e w", "<|im_start|>"]])
def test_a_plain_reply_is_the_text_stream(spm, stop):
    generator = random.Random(0)
    for tokenizer in (spm, vocabulary("added")):
        reply = prepare_reply(tokenizer, [USER], chat_template=CHATML)
        assert reply.constraint is None
        for _ in range(50):
            reader, stream = reply.reader(stop), TextStream(tokenizer, stop=stop)
            for token in generator.choices(range(200, tokenizer.vocab_size), k=20):
                assert (reader.push(token), reader.stopped) == ((stream.push(token), "", ()), stream.stopped)
            assert reader.finish(is_cut=True) == (stream.finish(), "", ())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Hello \n", (" Hello \n", "", [])),
        ("\n<think>\n Hm.\n\nSo \n</think>\n\nHello", ("Hello", "Hm.\n\nSo", [])),
        ("<think>Still going </th", ("", "Still going </th", [])),
        ("Use <think>a</think>", ("Use <think>a</think>", "", [])),
        (f"<think>{CALL}</think>No", ("No", CALL, [])),
        (f"Sure.\n\n{CALL}\n{CALL}\n", ("Sure.", "", [ROME, ROME])),
        (f"Sure.\n{CALL}\nDone.", ("Sure.\nDone.", "", [ROME])),
        (f"{CALL}\nDone.", ("Done.", "", [ROME])),
        (CALL.removesuffix("</tool_call>"), ("", "", [ROME])),
        ('<tool_call>{"arguments": {"city": "Rome"}, "name": "book"}</tool_call>', ("", "", [ROME])),
        ('<tool_call>{"name": "book", "arguments": "{\\"city\\": \\"Rome\\"}"}</tool_call>', ("", "", [ROME])),
        ('<tool_call>{"name": "now"}</tool_call>', ("", "", [NOW])),
        (CALL.replace("Rome", "a\n\tb"), ("", "", [("book", {"city": "a\n\tb"})])),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_parts_of_a_turn(text, expected, kind):
    assert read(text, kind, **HERMES) == expected


@pytest.mark.parametrize(
    "broken",
    [
        CALL.replace("book", "other"),
        CALL.replace("}}", "}"),
        CALL.replace('"Rome"', "NaN"),
        CALL.replace('"Rome"', '"\\ud800"'),
        CALL.replace('"Rome"', '"Rome",'),
        CALL.replace('"Rome"', "[" * 5000 + "]" * 5000),
        CALL.replace('"Rome"', "9" * 5000),
        CALL.replace('{"city": "Rome"}', '"[]"'),
        CALL.replace("}}", '}, "name": "now"}'),
        "<tool_call></tool_call>",
    ],
    ids=lambda text: text[20:60],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_malformed_call_is_delivered_as_text(broken, kind):
    assert read(f"Sure. {broken}\n{CALL}", kind, **HERMES) == (f"Sure. {broken}", "", [ROME])


def test_a_control_token_spelled_as_text_stays_text():
    text = f"<think>Hm</think>{CALL}"
    assert read_tokens(prepare(**HERMES), list(text.encode())) == (text, "", [])
    tokenizer = vocabulary("control")
    opener, closer = tokenizer.encode("<tool_call></tool_call>", parse_special=True)
    body = b'{"name": "book", "arguments": {"city": "</tool_call>"}}'
    assert read_tokens(prepare(**HERMES), [opener, *body, closer]).calls == [("book", {"city": "</tool_call>"})]


def test_stop_strings_apply_to_the_answer_only():
    text = f"<think>Rome</think>To Ro{CALL}me, in Rome.{CALL}"
    assert read(text, stop=["Rome"], **HERMES) == ("To Rome, in ", "Rome", [ROME])
    assert read("<think><|im_start|></think>a<|im_start|>b", stop=["<|im_start|>"], **HERMES) == ("a", "", [])
    assert read(f"a\n{CALL[:-4]}", "text", stop=["Rome"], **HERMES).text == f"a\n{CALL[:-4]}"
    assert read("ends in Ro", stop=["Rome"], **HERMES).text == "ends in Ro"
    with pytest.raises(ArgumentError, match="cannot be empty"):
        prepare(**HERMES).reader([""])


def test_the_pieces_of_a_call_come_as_they_are_written():
    for format, text in [
        ("hermes", '<tool_call>{"name": "book", "arguments": {"city": "Ro'),
        ("qwen-xml", "<tool_call>\n<function=book>\n<parameter=city>\nRo"),
        ("gemma-4", '<|tool_call>call:book{city:<|"|>Ro'),
    ]:
        reader = prepare("text", tools=TOOLS, tool_format=format).reader()
        pieces = [piece for token in text.encode() for piece in reader.push(token).tool_calls]
        assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("book", '{"city": "Ro')


def test_none_yields_no_calls_and_leaves_reasoning_in_the_text():
    assert read(CALL, "text", **HERMES, tool_choice="none") == (CALL, "", [])
    text = "<think>Hm</think>\nHello"
    assert read(text, "added", **HERMES | {"reasoning_format": "none"}) == (text, "", [])


@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        ("granite-3", GRANITE, ("", [ROME, NOW])),
        ("granite-3", GRANITE.replace("<|tool_call|>", "<tool_call>"), ("", [ROME, NOW])),
        ("llama-3", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', ("", [NOW])),
        ("llama-3", '{"name": "now", "parameters": {}}; {"name": "now", "parameters": {}};', ("", [NOW, NOW])),
        ("llama-3", '{"name": "now", "age": 3}', ('{"name": "now", "age": 3}', [])),
        ("llama-3", '{"name": "now"}', ('{"name": "now"}', [])),
        ("llama-3", 'As {"name": "now", "parameters": {}}', ('As {"name": "now", "parameters": {}}', [])),
        ("llama-3", "<|python_tag|>print(1)", ("<|python_tag|>print(1)", [])),
        ("mistral", 'Well[TOOL_CALLS] [{"name": "now", "arguments": {}}]', ("Well", [NOW])),
        ("qwen-xml", "<function=book><parameter=city>Rome</parameter></function>\n</tool_call>", ("", [ROME])),
        (
            "gemma-4",
            '<|tool_call>call:now{a: [None, -1e3], "b": {}}<tool_call|>',
            ("", [("now", {"a": [None, -1e3], "b": {}})]),
        ),
        ("harmony", "<|channel|>final<|message|>Hello", ("Hello", [])),
        ("harmony", "Hello", ("Hello", [])),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}",
            ("Wait.", [NOW]),
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>So.",
            ("Wait.\n\nSo.", []),
        ),
        ("harmony", "<|channel|>analysis to=python<|message|>1+1", ("<|channel|>analysis to=python<|message|>1+1", [])),
    ],
)
def test_what_models_write_beside_what_templates_do(format, text, expected):
    result = read(text, tools=TOOLS, tool_format=format)
    assert (result.text, result.calls) == expected


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "  null\n", "  null\n"),
        ({"type": "string"}, '"1"', '"1"'),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": "string", "pattern": "^[0-9]+$"}, "12345", "12345"),
        ({"$ref": "#/$defs/name"}, "true", "true"),
        ({"$ref": "#/$defs/loop"}, "true", True),
        ({"type": "object"}, "{'a': [True, None, '5\" disk']}", {"a": [True, None, '5" disk']}),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({"type": "array"}, "[1, {2}]", "[1, {2}]"),
        ({}, "[1]", [1]),
        ({}, "Rome", "Rome"),
    ],
)
def test_the_schema_types_a_value_between_tags(schema, text, value):
    definitions = {"name": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    tools = [{"name": "f", "parameters": {"properties": {"a": schema}, "$defs": definitions}}]
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    ((_, arguments),) = read(call, tools=tools, tool_format="qwen-xml").calls
    assert repr(arguments) == repr({"a": value})


def test_mistral_ids_have_nine_letters_and_digits():
    reader = prepare("text", tools=TOOLS, tool_format="mistral").reader()
    for token in b"[TOOL_CALLS]now[ARGS]{}":
        reader.push(token)
    assert len(reader.tool_calls[0].id) == 9
    assert reader.tool_calls[0].id.isalnum()
