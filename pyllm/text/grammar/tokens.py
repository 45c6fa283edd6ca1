"""A tokenizer's tokens as llguidance sees them."""

from __future__ import annotations

import functools
import threading
import weakref
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from pyllm.errors import Error
from pyllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_SPECIAL = b"\xff"  # No UTF-8 holds this byte, so llguidance marks with it the tokens that text cannot match.
_KEPT_GRAMMARS = 32

_tables: weakref.WeakKeyDictionary[Tokenizer, dict[int, TokenTable]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def token_table(tokenizer: Tokenizer, size: int) -> TokenTable:
    """The table for a model with `size` logits. It is built once, and lives as long as the tokenizer."""
    with _lock:
        tables = _tables.setdefault(tokenizer, {})
        if size not in tables:
            tables[size] = TokenTable(tokenizer, size)
        return tables[size]


class TokenTable:
    """The model's tokens, then from the next word of the mask on some that the model never sees.

    The first of those is llguidance's end token. The model's own are then tokens like any other, which a grammar may
    name. The rest are the single bytes that the vocabulary lacks, so that any text can be fed to a parser.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.words = -(-size // 32)
        self.end_ids = frozenset(token for token in tokenizer.end_ids if token < size)
        known = range(min(size, tokenizer.vocab_size))
        self.delivered = [*map(tokenizer.token_bytes, known), *[b""] * (size - len(known))]
        """What each token adds to the text."""
        special = tokenizer._control_ids | tokenizer.end_ids
        self.spellings = [b"" if _SPECIAL in data else data for data in self.delivered]
        for token in special.intersection(known):
            self.spellings[token] = _SPECIAL + tokenizer.piece(token).encode()
        self.spellings += [b""] * (32 * self.words - size) + [_SPECIAL + b"<[end]>"]
        self.spellings += sorted({bytes([byte]) for byte in range(255)}.difference(self.spellings))
        self._encoder = tokenizer._encoder
        self.library = self._build(self.spellings, None)
        self.parser = functools.lru_cache(_KEPT_GRAMMARS)(self._compile)

    @functools.cached_property
    def opening_library(self) -> LLTokenizer:
        """The tokens as they read at the start of a text, where a leading space is dropped."""
        return self._build([data.removeprefix(b" ") for data in self.spellings], [])

    def _compile(self, source: str, opening: bool) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        library = self.opening_library if opening else self.library
        source += '\n%llguidance {"no_forcing": true}' if opening else ""
        return LLMatcher(library, source, log_level=0, limits=LLParserLimits(verbose_errors=False))

    def _build(self, spellings: list[bytes], slices: list[str] | None) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        table = weakref.proxy(self)

        class Tokens(SimpleNamespace):
            def __call__(self, data: bytes) -> list[int]:
                return table._tokenize(data)

        tokens: Any = Tokens(tokens=spellings, eos_token_id=32 * self.words, bos_token_id=None)
        return LLTokenizer(TokenizerWrapper(tokens), slices=slices)

    def _tokenize(self, data: bytes) -> list[int]:
        """The tokens that the model would expect for a stretch of forced text, spelling exactly its bytes."""
        text = data.decode()
        for attempt in (text, text.removeprefix(" "), "\n" + text):
            try:
                tokens = self._encoder.encode(attempt, parse_special=False)
            except Error:
                break
            rest, start = data, len(tokens)
            while start and tokens[start - 1] < len(self.delivered) and (last := self.spellings[tokens[start - 1]]):
                if not rest.endswith(last):
                    break
                rest, start = rest[: -len(last)], start - 1
            if not rest:
                return tokens[start:]
        return self.library.greedy_tokenize(text) if hasattr(self, "library") else []
