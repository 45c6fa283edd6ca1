import random

import pytest

from pyllm.errors import ArgumentError
from tests.support.streams import TextStream
from tests.support.vocabulary import IM_END, IM_START, VOCAB_SIZE


def run(tokenizer, ids, **options):
    stream = TextStream(tokenizer, **options)
    return [*map(stream.push, ids), stream.finish()], stream.stopped


def test_an_emoji_arrives_whole(bpe):
    assert run(bpe, "a🦙".encode()) == (["a", "", "", "", "🦙", ""], False)


def test_the_limit_falls_inside_a_character(bpe):
    assert run(bpe, "a🦙".encode()[:3]) == (["a", "", "", "\ufffd"], False)


def test_any_tokens_join_to_the_full_decode(bpe, spm):
    generator = random.Random(0)
    for tokenizer in (bpe, spm):
        likely = [*tokenizer.encode("é🦙 the 한", add_special=True), *tokenizer.end_ids] * 20
        for _ in range(1000):
            ids = generator.choices([*likely, *range(tokenizer.vocab_size)], k=generator.randrange(12))
            assert "".join(run(tokenizer, ids, stop=["the end"])[0]) == tokenizer.decode(ids)


def test_a_prompt_is_continued_wherever_it_ends(spm):
    text = "Hello the 🦙 world"
    ids = spm.encode(text, add_special=True)
    for cut in range(len(ids)):
        shown = spm.decode(ids[:cut]).rstrip("\ufffd")
        assert shown + "".join(run(spm, ids[cut:], prompt=ids[:cut])[0]) == text


def test_a_reply_after_a_control_token_starts_without_a_space(spm):
    assert run(spm, spm.encode("Hello"), prompt=spm.encode("the</s>", parse_special=True))[0] == ["Hello", ""]


def test_control_tokens_and_padding_rows_have_no_text(bpe):
    assert run(bpe, [97, IM_START, VOCAB_SIZE, VOCAB_SIZE + 50, 98]) == (["a", "", "", "", "b", ""], False)


@pytest.mark.parametrize(
    ("text", "stop", "pieces", "stopped"),
    [
        ("ab##cd", ["##"], ["a", "b", "", "", "", "", ""], True),
        ("a#b", ["##"], ["a", "", "#b", ""], False),
        ("a#", ["##"], ["a", "", "#"], False),
        ("aaab", ["aab"], ["", "", "a", "", ""], True),
        ("Hello", ["o", "el"], ["H", ""], True),
        ("a]^-", ["^-", "]x", "\\"], ["a", "", "]", "", ""], True),
        ("aéb", "éb", ["a", "", "", "", ""], True),
    ],
)
def test_stop_strings(bpe, text, stop, pieces, stopped):
    assert run(bpe, bpe.encode(text), stop=stop) == (pieces, stopped)


def test_stop_strings_against_their_definition(bpe):
    generator = random.Random(0)
    for _ in range(2000):
        text, *stops = ("".join(generator.choices("abé", k=generator.randint(1, most))) for most in (12, 4, 4))
        seen = next((text[:end] for end in range(len(text)) if text[:end].endswith(tuple(stops))), text)
        starts = [seen.find(stop) for stop in stops if stop in seen]
        pieces, stopped = run(bpe, text.encode(), stop=stops)
        assert ("".join(pieces), stopped) == (seen[: min(starts, default=None)], bool(starts))


def test_a_stop_string_may_name_a_control_token(bpe):
    assert run(bpe, [97, 60, IM_START, 98], stop=["<|im_start|>"]) == (["a", "", "<", "", ""], True)
    assert run(bpe, b"<|im_start|>", stop=["<|im_start|>"])[1]
    assert run(bpe, [97, IM_START, 117], stop=["<|im_start|>u"]) == (["a", "", "", ""], True)
    assert run(bpe, [IM_START, 97, IM_END, IM_START], stop=["<|im_start|>u"]) == (["", "a", "", "", ""], False)


@pytest.mark.parametrize(
    ("stop", "message"), [([""], "cannot be empty"), ([5], "not int"), (5, "not int"), (["\ud800"], "surrogate")]
)
def test_bad_stop_strings(bpe, stop, message):
    with pytest.raises(ArgumentError, match=message):
        TextStream(bpe, stop=stop)
