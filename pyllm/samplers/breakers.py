"""The runs of tokens that spell DRY's sequence breakers."""

import functools
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import ArgumentError
from pyllm.samplers.sampler import Vocabulary
from pyllm.text import Tokenizer, encode_continuation

_Runs = frozenset[tuple[int, ...]]

# Going through a vocabulary takes longer than a short reply.
_finders: weakref.WeakKeyDictionary[Tokenizer, Callable[[str], _Runs]] = weakref.WeakKeyDictionary()


def breaker_table(breakers: Sequence[str | Sequence[int]], vocabulary: Vocabulary) -> NDArray[np.int32]:
    """A row for each run, in ascending order and filled up with -1."""
    runs: set[tuple[int, ...]] = set()
    for breaker in breakers:
        if isinstance(breaker, str):
            runs |= _finder(vocabulary.tokenizer_for("DRY, unless its sequence breakers are token ids,"))(breaker)
        elif max(breaker) < vocabulary.size:
            runs.add(tuple(breaker))
        else:
            raise ArgumentError(
                f"a sequence breaker has token {max(breaker)}, outside the vocabulary of {vocabulary.size}"
            )
    width = max(map(len, runs), default=1)
    return np.array([run + (-1,) * (width - len(run)) for run in sorted(runs)], np.int32).reshape(-1, width)


def _finder(tokenizer: Tokenizer) -> Callable[[str], _Runs]:
    if tokenizer not in _finders:
        _finders[tokenizer] = functools.lru_cache(256)(functools.partial(_runs_of, weakref.proxy(tokenizer)))
    return _finders[tokenizer]


def _runs_of(tokenizer: Tokenizer, text: str) -> _Runs:
    """Each token that holds the text, and each that ends in a part of it, followed by the tokens of the rest."""
    whole = text.encode()
    parts = {text[:cut].encode(): tuple(encode_continuation(tokenizer, text[cut:])) for cut in range(1, len(text))}
    starts, runs = tuple(parts), set[tuple[int, ...]]()
    for token in range(tokenizer.vocab_size):
        if whole in (spelling := tokenizer._spell(token)):
            runs.add((token,))
        elif spelling.endswith(starts):
            runs |= {(token, *rest) for start, rest in parts.items() if spelling.endswith(start)}
    return frozenset(runs)
