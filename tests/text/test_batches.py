import pytest

from pyllm.errors import ArgumentError
from pyllm.text import encode_pairs, encode_texts
from tests.support.vocabulary import END_OF_TEXT, IM_END, bpe_metadata

BOS, EOS = END_OF_TEXT, IM_END


@pytest.fixture
def framed(from_metadata):
    return from_metadata(bpe_metadata(add_bos=True) | {"tokenizer.ggml.add_eos_token": True})


@pytest.mark.parametrize("count", [0, 1, 2000])
def test_texts_are_framed_and_stay_text(framed, count):
    assert encode_texts(framed, ["a<|im_end|>", ""] * count) == [[BOS, *b"a<|im_end|>", EOS], [BOS, EOS]] * count


def test_a_limit_keeps_the_closing_token(framed):
    assert encode_texts(framed, ["abc", "ab", "a"], limit=4) == [[BOS, 97, 98, EOS], [BOS, 97, 98, EOS], [BOS, 97, EOS]]


@pytest.mark.parametrize(
    ("pair", "kept"),
    [(("a", "uvwxyz"), ("a", "uvwx")), (("abcdef", "z"), ("abcd", "z")), (("abcdef", "wxyz"), ("abc", "wx"))],
)
def test_the_longer_text_of_a_pair_is_cut_first(framed, pair, kept):
    first, second = map(str.encode, kept)
    assert encode_pairs(framed, [pair], limit=9) == [([BOS, *first, EOS, BOS, *second, EOS], [0] * 9)]


@pytest.mark.parametrize(
    ("encode", "items", "limit", "message"),
    [
        (encode_texts, "text", None, "texts must be a list, not str"),
        (encode_texts, ["a", 5], None, "text 1 must be a string"),
        (encode_texts, ["a"], 2, "no room for text beside 2 special tokens"),
        (encode_pairs, ["ab"], None, "pair 0 must be two strings"),
        (encode_pairs, [("a", "\ud83d")], None, "pair 0 is not valid Unicode"),
        (encode_pairs, [("a", "b")], 4, "no room"),
    ],
)
def test_bad_arguments_are_named(framed, encode, items, limit, message):
    with pytest.raises(ArgumentError, match=message):
        encode(framed, items, limit=limit)
