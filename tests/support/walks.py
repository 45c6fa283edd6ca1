"""Drives a `Matcher` as a sampler would."""

import functools

import numpy as np

from pyllm.errors import GrammarError
from pyllm.text.grammar import Matcher
from tests.support.streams import TextStream


def allowed(matcher):
    matcher.fill_mask()
    return np.flatnonzero(np.unpackbits(matcher.mask.view(np.uint8), bitorder="little"))


@functools.cache
def _closers(tokenizer):
    short = (tokenizer.token_bytes(token).strip() for token in range(tokenizer.vocab_size))
    return np.array([data in (b'"', b"]", b"}", b",", b")") for data in short])


def walk(constraint, tokenizer, random, limit=400):
    """The delivered text of random tokens under the mask, or None if it had not ended by the limit."""
    matcher, stream = Matcher(constraint, tokenizer, tokenizer.vocab_size), TextStream(tokenizer)
    text, forced = "", []
    for _ in range(limit):
        forced = forced or matcher.forced_tokens()
        tokens = allowed(matcher)
        if forced:
            assert tokens.tolist() == [forced.pop(0)]
        ends = tokenizer.end_ids.intersection(tokens[np.isin(tokens, list(tokenizer.end_ids))].tolist())
        assert ends == (tokenizer.end_ids if matcher.may_end else set())
        assert matcher.must_end == (len(tokens) == len(ends))
        if matcher.must_end or (ends and random.random() < 0.3):
            return text + stream.finish()
        tokens = tokens[~np.isin(tokens, list(ends))]
        if random.random() < 0.3 and (closing := _closers(tokenizer)[tokens]).any():
            tokens = tokens[closing]
        token = int(random.choice(tokens))
        matcher.accept(token)
        text += stream.push(token)
    return None


def accepts(constraint, tokenizer, text):
    """Whether a text matches, fed byte by byte through the tiny byte-level vocabulary."""
    matcher = Matcher(constraint, tokenizer, tokenizer.vocab_size)
    try:
        for byte in text.encode():
            matcher.accept(byte)
    except GrammarError as error:
        assert "does not allow" in str(error)
        return False
    return matcher.may_end
