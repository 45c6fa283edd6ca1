"""A tokenizer's tokens as llguidance sees them, and the grammars that have been compiled for them."""

from __future__ import annotations

import copy
import functools
import threading
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pyllm.errors import Error, GrammarError
from pyllm.text.grammar import lark
from pyllm.text.grammar.characters import Ranges
from pyllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_SPECIAL = b"\xff"  # No UTF-8 holds this byte, so llguidance marks with it the tokens that text cannot match.
_KEPT_TABLES = 4
_KEPT_GRAMMARS = 32
_KEPT_TEXTS = 4096


class TokenTable:
    """The model's tokens, then, from the next word of the mask on, some that the model never sees.

    The first of those is llguidance's end token, so that the model's own are tokens which a grammar may name. The rest
    are the single bytes that the vocabulary lacks, so that any text can be fed to a parser.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, reserved: Ranges) -> None:
        self.size, self.words = size, -(-size // 32)
        self.end_ids = frozenset(token for token in tokenizer.end_ids if token < size)
        known = range(min(size, tokenizer.vocab_size))
        spellings = [b"" if _SPECIAL in data else data for data in map(tokenizer.token_bytes, known)]
        special = tokenizer._control_ids.union(self.end_ids, *(range(first, last + 1) for first, last in reserved))
        self.special_ids = special.intersection(known)
        for token in self.special_ids:
            spellings[token] = _SPECIAL + b"<%d>" % token
        spellings += [b""] * (32 * self.words - len(known)) + [_SPECIAL + b"<end>"]
        spellings += sorted({bytes([byte]) for byte in range(255)}.difference(spellings))
        self.spellings = [*spellings, b""]
        self._tokenizer = tokenizer
        self._tokenize = functools.lru_cache(_KEPT_TEXTS)(self._expected_tokens)
        self.library = self._library(self.spellings)

    @functools.cached_property
    def opening_library(self) -> LLTokenizer:
        """The tokens as they read at the start of a text, where a leading space is dropped. The last is that byte."""
        return self._library([*(data.removeprefix(b" ") for data in self.spellings[:-1]), b" "])

    @functools.cached_property
    def space_ids(self) -> list[int]:
        """The tokens that add nothing at the start of a text."""
        return [token for token in range(self.size) if self.spellings[token] == b" "]

    @functools.cached_property
    def byte_ids(self) -> list[int]:
        """A token for each byte that text can hold."""
        ids = {data[0]: token for token, data in enumerate(self.spellings) if len(data) == 1}
        return [ids[byte] for byte in range(255)]

    def _library(self, spellings: list[bytes]) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_Wrapped(spellings, 32 * self.words, weakref.proxy(self))))

    def _expected_tokens(self, data: bytes) -> list[int]:
        """The tokens that the model is used to for a stretch of forced text, spelling exactly its bytes."""
        text = data.decode()
        # Encoding may put a space first. Then let it stand for the text's own, or fall to a line before the text.
        for attempt in (text, text.removeprefix(" "), "\n" + text):
            try:
                tokens = self._tokenizer.encode(attempt)
            except Error:
                break
            start, length = len(tokens), 0
            while start and length < len(data) and tokens[start - 1] < self.size:
                start -= 1
                length += len(self.spellings[tokens[start]])
            if b"".join([self.spellings[token] or _SPECIAL for token in tokens[start:]]) == data:
                return tokens[start:]
        return self.library.greedy_tokenize(text)


@dataclass
class _Wrapped:
    """What llguidance asks of a tokenizer. The garbage collector cannot see into it, so `table` is a weak proxy."""

    tokens: list[bytes]
    eos_token_id: int
    table: TokenTable
    bos_token_id: None = None

    def __call__(self, data: bytes) -> list[int]:
        # The wrapper tries a call while the table is still being built.
        return self.table._tokenize(data) if hasattr(self.table, "library") else []


class CompiledGrammar:
    """Parsers at the start of a grammar. Copies of one are cheap, and share the states that its lexer builds."""

    def __init__(self, table: TokenTable, grammar: lark.Bound) -> None:
        self.table, self._grammar = table, grammar
        self.doubtful_ids = table.special_ids if grammar.matches_any_byte else ()
        """The special tokens that llguidance's mask may take for text."""
        self._parsers: dict[tuple[bool, bool], LLMatcher] = {}

    def parser(self, *, opening: bool = False, forcing: bool = True, fresh: bool = False) -> LLMatcher:
        # At the opening, forcing would choose tokens by how they read further on in a text.
        forcing &= not opening
        if fresh or (opening, forcing) not in self._parsers:
            source = self._grammar.source + '\n%llguidance {"no_forcing": true}' * (not forcing)
            parser = lark.new_parser(self.table.opening_library if opening else self.table.library, source)
            if parser.is_error():
                raise GrammarError(f"the constraint cannot be enforced for this model: {lark.failure(parser)}")
            self._parsers[opening, forcing] = parser
        return self._parsers[opening, forcing].deep_copy()

    def names(self, token: int) -> bool:
        return any(first <= token <= last for first, last in self._grammar.named)


class _Compiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = copy.copy(tokenizer)  # The original is the weak key under which this object is kept.
        self._table = functools.lru_cache(_KEPT_TABLES)(functools.partial(TokenTable, self._tokenizer))
        self._building = threading.Lock()
        self.compile = functools.lru_cache(_KEPT_GRAMMARS)(self._compile)

    def _compile(self, source: str, size: int) -> CompiledGrammar:
        grammar = lark.bind(source, self._tokenizer, size)
        controls = self._tokenizer._control_ids
        reserved = tuple(span for span in grammar.reserved if not controls.issuperset(range(span[0], span[1] + 1)))
        with self._building:
            return CompiledGrammar(self._table(size, reserved), grammar)


_compilers: weakref.WeakKeyDictionary[Tokenizer, _Compiler] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def compiled(source: str, tokenizer: Tokenizer, size: int) -> CompiledGrammar:
    """A Lark grammar for a model with `size` logits. Recent ones are kept for as long as the tokenizer lives."""
    with _lock:
        if tokenizer not in _compilers:
            _compilers[tokenizer] = _Compiler(tokenizer)
        compiler = _compilers[tokenizer]
    return compiler.compile(source, size)
