"""A reply in any format of calls and reasoning. The first two bytes choose those, and the rest is its text."""

import functools

from tests.text.replies import KINDS, TOOLS, prepare, read_tokens, recorded_turns, vocabulary

GRANITE = '<|tool_call|>[{"name": "book", "arguments": {"city": "Rome"}}, {"arguments": {}, "name": "now"}]'
TURNS = [*recorded_turns().values(), {"text": GRANITE, "tool_format": "granite-3", "reasoning_format": "none"}]


@functools.cache
def _reply(number, kind):
    return prepare(kind, tools=TOOLS, **{name: TURNS[number][name] for name in ("tool_format", "reasoning_format")})


def seeds():
    return [bytes([number, number]) + turn["text"].encode() for number, turn in enumerate(TURNS)]


def run(data):
    number, flags = data[:2].ljust(2)
    kind, text = KINDS[flags % 3], data[2:]
    reply, options = _reply(number % len(TURNS), kind), {"is_cut": bool(flags & 4), "stop": ["Rome"] * (flags >> 7)}
    result = read_tokens(reply, vocabulary(kind).encode(text.decode(errors="replace"), parse_special=True), **options)
    assert all(name in ("book", "now") and isinstance(arguments, dict) for name, arguments in result.calls)
    if kind == "text":  # The first 256 tokens are the bytes.
        assert read_tokens(reply, list(text), **options) == result
