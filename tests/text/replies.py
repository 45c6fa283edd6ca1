"""What the tests of replies share: tools, tiny templates, and vocabularies with the markers in each of three ways."""

import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

from pyllm.text import Tokenizer
from pyllm.text.replies.reply import prepare_reply
from tests.support.vocabulary import CHATML, CONTROL, NORMAL, USER_DEFINED, bpe_metadata, write_vocabulary_gguf

MARKERS = """
<think> </think> [THINK] [/THINK] <tool_call> </tool_call> <|tool_call|> <|python_tag|> [TOOL_CALLS] [CALL_ID] [ARGS]
<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>
<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|>
<|tool_call_end|> <arg_key> </arg_key> <arg_value> </arg_value> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>
<start_function_call> <end_function_call> <escape> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|>
""".split()  # noqa: SIM905
KINDS = ["control", "added", "text"]

WITH_TOOLS = "{{ tools | tojson }}" + CHATML
USER = {"role": "user", "content": "Hi"}

BOOK = {
    "name": "book",
    "description": "Books a trip.",
    "parameters": {
        "type": "object",
        # In the order of the alphabet, which is the only one that Gemma has.
        "properties": {
            "city": {"type": "string"},
            "code": {"type": "string"},
            "direct": {"type": "boolean"},
            "nights": {"type": "integer"},
            "party": {"type": "array", "items": {"type": "object", "properties": {"age": {"type": "number"}}}},
            "seat": {"enum": ["aisle", "window"]},
        },
        "required": ["city"],
    },
}
TOOLS = [BOOK, {"name": "now", "description": "Tells the time."}]
BOOKING = {
    "city": 'São "Paulo" 🦙\n  {a:[1, \\ <b>',
    "code": "123",
    "direct": True,
    "nights": 3,
    "party": [{"age": 1.5}, {}],
    "seat": "aisle",
}


@functools.cache
def vocabulary(kind):
    """The tiny byte-level tokenizer, with the markers as control tokens, as other added tokens, or not at all."""
    metadata = bpe_metadata(chat_template=WITH_TOOLS)
    # Tokens that straddle the edges of markers.
    extra = dict.fromkeys((">{", '"}', "}<", "><", "</", '{"', "ĊĊ", ">Ċ", "Ċ<", "}]", '":'), NORMAL)
    if kind != "text":
        extra |= dict.fromkeys(MARKERS, CONTROL if kind == "control" else USER_DEFINED)
    metadata["tokenizer.ggml.tokens"] += extra
    metadata["tokenizer.ggml.token_type"] += extra.values()
    with tempfile.TemporaryDirectory() as folder:
        return Tokenizer.load(write_vocabulary_gguf(Path(folder) / "vocabulary.gguf", metadata))


def prepare(kind="control", messages=(USER,), **options):
    return prepare_reply(vocabulary(kind), messages, **options)


class Result(NamedTuple):
    text: str
    reasoning: str
    calls: list
    """The name and the arguments of each complete call."""


def read_tokens(reply, tokens, *, stop=(), is_cut=False):
    """What a reader makes of the tokens. Checks that the pieces of each call join to it."""
    reader = reply.reader(stop)
    deltas = [*map(reader.push, tokens), reader.finish(is_cut=is_cut)]
    streamed = []
    for piece in (piece for delta in deltas for piece in delta.tool_calls):
        if piece.index == len(streamed):
            streamed.append([piece.id, piece.name, piece.arguments])
        else:
            assert (piece.index, piece.id, piece.name) == (len(streamed) - 1, None, None)
            streamed[-1][2] += piece.arguments
    by_id = {call_id: (name, arguments) for call_id, name, arguments in streamed}
    assert len(by_id) == len(streamed)
    for call in reader.tool_calls:
        assert (by_id[call.id][0], json.loads(by_id[call.id][1])) == (call.name, call.arguments)
    text, reasoning = ("".join(delta[part] for delta in deltas) for part in range(2))
    (text + reasoning).encode()
    return Result(text, reasoning, [(call.name, call.arguments) for call in reader.tool_calls])


def read(text, kind="control", *, stop=(), is_cut=False, **options):
    tokens = vocabulary(kind).encode(text, parse_special=True)
    return read_tokens(prepare(kind, **options), tokens, stop=stop, is_cut=is_cut)


def recorded_turns():
    """Assistant turns as public chat templates render them, by the template's name."""
    return json.loads(Path(__file__).with_name("recorded_turns.json").read_text(encoding="utf-8"))
