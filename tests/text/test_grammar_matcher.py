"""The matcher's contract with a sampler, in each kind of vocabulary."""

import gc
import json
import random
import re
import string
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyllm.errors import ArgumentError, GrammarError
from pyllm.text import Tokenizer, encode_continuation
from pyllm.text.grammar import Constraint, Matcher, json_expression, lark
from tests.support import vocabulary
from tests.support.schemas import record, text
from tests.support.vocabulary import CONTROL, END_OF_TEXT, IM_END, IM_START, NORMAL, UNKNOWN, USER_DEFINED, VOCAB_SIZE
from tests.support.walks import allowed, walk

ENDS = [END_OF_TEXT, IM_END]


def keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def unigram_metadata():
    tokens = ["<pad>", "</s>", "<unk>", "▁", "▁a", "ab", "▁the", *string.ascii_lowercase, *'{}":']
    types = [CONTROL, CONTROL, UNKNOWN] + [NORMAL] * (len(tokens) - 3)
    scores = [-1.0] * len(tokens)
    return keys(model="t5", tokens=tokens, token_type=types, scores=scores, eos_token_id=1, add_space_prefix=True)


def wordpiece_metadata():
    letters = [*string.ascii_lowercase, *'{}":']
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", *letters, *(f"##{letter}" for letter in letters)]
    return vocabulary.wordpiece_metadata(tokens) | keys(eos_token_id=3)


def rwkv_metadata():
    tokens = ["<s>", *(repr(bytes([byte]))[2:-1] for byte in range(256)), "the", " the", r"\n\n"]
    return keys(model="rwkv", tokens=tokens, token_type=[CONTROL] + [NORMAL] * 259, eos_token_id=259)


KINDS = [
    vocabulary.bpe_metadata,
    vocabulary.sentencepiece_metadata,
    unigram_metadata,
    wordpiece_metadata,
    rwkv_metadata,
]


@pytest.fixture
def tiny(from_metadata):
    return from_metadata(vocabulary.bpe_metadata())


def start(tokenizer, size=None, at_start=True, **option):
    return Matcher(Constraint.of(**option), tokenizer, size or tokenizer.vocab_size, at_start=at_start)


def after(matcher, *tokens):
    for token in tokens:
        matcher.accept(token)
    return allowed(matcher).tolist()


@pytest.mark.parametrize("metadata", KINDS)
def test_the_delivered_text_matches_in_every_kind_of_vocabulary(from_metadata, metadata):
    tokenizer, generator = from_metadata(metadata()), random.Random(0)
    leading_space = [] if metadata is wordpiece_metadata else [" the"]  # WordPiece has no token for a space alone.
    for regex in ("the (ab|the) [a-z]{2}", " ?a+", "", *leading_space):
        for _ in range(10):
            assert re.fullmatch(regex, walk(Constraint.of(regex=regex), tokenizer, generator))
    constraint = Constraint.of(json_schema=record(the={"enum": ["a b", "ab"]}), json_whitespace=0)
    assert {walk(constraint, tokenizer, generator) for _ in range(20)} == {'{"the":"a b"}', '{"the":"ab"}'}


@pytest.mark.parametrize("name", ["bert-bge", "deepseek-llm", "falcon", "phi-3"])
def test_published_vocabularies(test_data, name):
    tokenizer, generator = Tokenizer.load(test_data / "vocab" / f"ggml-vocab-{name}.gguf"), random.Random(0)
    regex = r"the answer is [a-z]{1,9}, or \d{3}"
    for _ in range(5):
        assert re.fullmatch(regex, walk(Constraint.of(regex=regex), tokenizer, generator))


def test_the_first_space_is_dropped_only_at_the_start(spm):
    def openers(**options):
        return {spm.piece(token) for token in allowed(start(spm, **options))}

    assert {" Hello", " He", "He", " "} <= openers(regex="Hello|other")
    assert openers(regex="Hello|other", at_start=False) == {"H", "He", "o"}
    assert openers(regex=" Hello| other") == {" ", "  "}
    # A control token has no text, so the start comes after it.
    matcher = start(spm, grammar='start: <s> ("the" | "other")')
    assert after(matcher) == [spm.bos_id]
    (the,) = spm.encode("the")
    assert the in after(matcher, spm.bos_id)
    assert after(matcher, the) == [spm.eos_id]


def test_text_that_a_vocabulary_cannot_spell_is_an_error(from_metadata):
    matcher = start(from_metadata(unigram_metadata()), at_start=False, regex="é")
    assert matcher.forced_tokens() == []
    with pytest.raises(GrammarError, match="cannot spell"):
        matcher.fill_mask()


def test_end_tokens(tiny):
    matcher = start(tiny, regex="ab?")
    assert (after(matcher), matcher.may_end, matcher.must_end) == ([ord("a")], False, False)
    with pytest.raises(GrammarError, match="im_end"):
        matcher.accept(IM_END)
    assert (after(matcher, ord("a")), matcher.may_end, matcher.must_end) == ([ord("b"), *ENDS], True, False)
    for token in (ord("b"), *ENDS):
        other = matcher.clone()
        assert (after(other, token), other.may_end, other.must_end) == (ENDS, True, True)
        with pytest.raises(GrammarError):
            other.accept(ord("b"))


def test_a_grammar_may_name_an_end_token(tiny):
    matcher = start(tiny, grammar=f'start: "a" <[{IM_END}]>')
    assert matcher.forced_tokens() == [ord("a"), IM_END]
    assert (after(matcher, ord("a")), matcher.may_end) == ([IM_END], False)
    assert (after(matcher, IM_END), matcher.must_end) == (ENDS, True)


@pytest.mark.parametrize(
    "option", [{"regex": "(?s).+"}, {"grammar": "root ::= .+"}, {"grammar": 'start: T "."\nT: ~/a/'}], ids=str
)
def test_control_tokens_are_never_text(tiny, option):
    matcher = start(tiny, **option)
    assert IM_START not in after(matcher, ord("b"))
    with pytest.raises(GrammarError):
        matcher.accept(IM_START)


def test_a_control_string_is_spelled_out(tiny):
    assert start(tiny, choices=["<|im_end|>"]).forced_tokens() == list(b"<|im_end|>")


def test_gbnf_tokens(from_metadata):
    metadata = vocabulary.bpe_metadata()
    metadata["tokenizer.ggml.tokens"] += ["<think>", "</think>"]
    metadata["tokenizer.ggml.token_type"] += [USER_DEFINED] * 2
    tokenizer, opener, closer = from_metadata(metadata), VOCAB_SIZE, VOCAB_SIZE + 1
    inner = Constraint.of(grammar="root ::= <think> !</think>* </think> .* <[97,99-100]>?")
    for constraint in (inner, Constraint.from_lark("start: inner\n" + inner.embedded("inner"))):
        matcher = Matcher(constraint, tokenizer, tokenizer.vocab_size)
        assert after(matcher) == [opener]
        assert after(matcher, opener, 0xFF, IM_START) == sorted(set(range(closer + 1)) - set(ENDS))
        # As in llama.cpp, characters do not match a token that the grammar names.
        assert {opener, closer, ord("b")}.intersection(after(matcher, closer)) == {ord("b")}
        assert after(matcher, ord("c")) == ENDS
    assert after(start(tokenizer, grammar="start: <think>")) == [opener]
    assert opener in after(start(tokenizer, regex=".*"))
    for grammar, message in (("root ::= <none>", "<none>, which is not one token"), ("start: <[999]>", "only 274")):
        with pytest.raises(GrammarError, match=message):
            start(tokenizer, grammar=grammar)


@pytest.mark.parametrize("size", [100, 256, VOCAB_SIZE, 288, 1000])
def test_the_mask_has_the_models_size(tiny, size):
    matcher = start(tiny, size, regex="(?s).*")
    buffer = matcher.mask
    tokens = after(matcher, ord("a"))
    assert matcher.mask is buffer and buffer.shape == (-(-size // 32),)
    assert tokens == [token for token in after(start(tiny, regex="(?s).*")) if token < size]
    for token in (size, -1, VOCAB_SIZE, 0xFF, "a"):
        with pytest.raises(ArgumentError):
            matcher.accept(token)
    assert after(matcher) == tokens


def test_clone_and_reset(tiny):
    matcher = start(tiny, regex="a(bx|cy)")
    assert after(matcher, ord("a")) == list(b"bc")
    other = matcher.clone()
    assert (after(other, ord("b")), after(matcher, ord("c"))) == ([ord("x")], [ord("y")])
    assert other.mask.tolist() != matcher.mask.tolist()
    matcher.reset()
    assert (after(matcher), after(other)) == ([ord("a")], [ord("x")])


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_forced_tokens_are_the_tokenizers_own(test_data, name):
    tokenizer = Tokenizer.load(test_data / "vocab" / f"ggml-vocab-{name}.gguf")
    sentence = "Hello, the naïve reader of 東京 wrote <b>"
    first, *rest = tokenizer.encode(sentence)
    matcher = start(tokenizer, choices=[sentence])
    matcher.accept(first)
    assert matcher.forced_tokens() == matcher.forced_tokens() == rest


def test_a_failed_parser_raises_instead_of_ending(tiny, monkeypatch):
    from llguidance import LLParserLimits

    monkeypatch.setattr(lark, "_limits", lambda: LLParserLimits(max_items_in_row=20))
    matcher = start(tiny, grammar='start: "a" start | "b" start |')
    with pytest.raises(GrammarError, match="cannot be enforced any further"):
        after(matcher, *b"a" * 50)
    with pytest.raises(GrammarError):
        start(tiny, grammar='start: "a" stuck\nstuck: stuck "b"').clone().accept(ord("b"))


def test_texts_do_not_use_up_each_others_lexer_states(tiny, monkeypatch):
    from llguidance import LLParserLimits

    monkeypatch.setattr(lark, "_limits", lambda: LLParserLimits(max_lexer_states=200))
    regex, generator = "[ab]*a[ab]{12}c", random.Random(0)
    for _ in range(50):
        matcher = start(tiny, regex=regex)
        for token in generator.choices(b"ab", k=15):
            assert set(b"ab") <= set(after(matcher, token))


def test_threads_share_a_constraint_and_a_tokenizer(spm):
    constraint = Constraint.of(json_schema=record(Hello=text(9), world=text(9)))

    def run(seed):
        return json.loads(walk(constraint, spm, random.Random(seed)))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(12))) == list(map(run, range(12)))


def test_the_cache_does_not_keep_a_tokenizer_alive(from_metadata):
    tokenizer = from_metadata(vocabulary.sentencepiece_metadata())
    after(start(tokenizer, regex="Hello"))
    encoder = weakref.ref(tokenizer._encoder)
    del tokenizer
    gc.collect()
    gc.collect()
    assert encoder() is None


SMALL = json_expression({"type": "integer", "minimum": 5, "maximum": 99}, where="small")


@pytest.mark.parametrize("metadata", KINDS[:2])
def test_a_control_token_after_a_lexeme_that_llguidance_has_not_ended(from_metadata, metadata, capfd):
    """It panics there, which also spoils the lexer of the other texts."""
    tokenizer = from_metadata(metadata())
    (control,) = tokenizer.encode("<s>" if metadata is KINDS[1] else "<|im_start|>", parse_special=True)
    grammar = f'start: "n=" number <[{control}]> "done"\nnumber: {SMALL}'
    digits = [token for digit in "41" for token in encode_continuation(tokenizer, digit)]

    def run(matcher):
        assert after(matcher, *encode_continuation(tokenizer, "n="), *digits) == [control]
        after(matcher, control, *encode_continuation(tokenizer, "done"))
        return matcher.must_end

    first, bystander = (start(tokenizer, at_start=False, grammar=grammar) for _ in range(2))
    assert run(first)
    for other in (bystander.clone(), start(tokenizer, at_start=False, grammar=grammar)):
        assert not other.may_end and other.forced_tokens() == encode_continuation(tokenizer, "n=")
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(run, [bystander, *(start(tokenizer, grammar=grammar) for _ in range(3))]))
    assert capfd.readouterr() == ("", "")


def test_an_interrupt_within_llguidance_is_not_lost(tiny, monkeypatch, capfd):
    def interrupt(_):
        raise KeyboardInterrupt

    matcher = start(tiny, regex="abc[de]")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(matcher._table, "_tokenize", interrupt)
        matcher.forced_tokens()
    assert matcher.forced_tokens() == list(b"abc")
    assert capfd.readouterr() == ("", "")


def test_a_pattern_that_was_compiled_for_many_lines(tiny):
    assert start(tiny, regex=re.compile("^ab$", re.MULTILINE)).forced_tokens() == list(b"ab")
