"""A tokenizer that works on bytes."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

import numpy as np

from pyllm.errors import ArgumentError

if TYPE_CHECKING:
    from pyllm.compat.base import Base


class LlamaTokenizer:
    """A `Llama`'s tokenizer."""

    def __init__(self, llama: Base) -> None:
        self._tokenizer = llama._tokenizer
        self._padding = range(self._tokenizer.vocab_size, llama.n_vocab())

    @classmethod
    def from_ggml_file(cls, path: str | os.PathLike[str]) -> Self:
        """The tokenizer of a GGUF file, without its weights."""
        from pyllm.compat.llama import Llama

        return cls(Llama(path, vocab_only=True))

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        """The ids of UTF-8 text. `add_bos` adds what the model wants around it; `special` parses control strings."""
        if not isinstance(text, bytes | bytearray):
            raise ArgumentError(f"tokenize takes bytes, such as text.encode(), not {type(text).__name__}")
        try:
            return self.encode(text.decode(), add_bos, special)
        except UnicodeDecodeError as error:
            raise ArgumentError(f"the text is not UTF-8: {error.reason} at byte {error.start}") from None

    def detokenize(
        self, tokens: Iterable[int], prev_tokens: Iterable[int] | None = None, special: bool = False
    ) -> bytes:
        """The bytes of some ids, with those of control tokens if `special`. They do not depend on `prev_tokens`."""
        if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
            raise ArgumentError(f"detokenize takes a list of token ids, not {type(tokens).__name__}")
        ids = list(tokens)
        data = b"".join([self._spell(token, special) for token in ids])
        return data.removeprefix(b" ") if ids[:1] == [self._tokenizer.bos_id] and self._adds_space else data

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        """`tokenize` for a string."""
        return self._tokenizer.encode(text, add_special=add_bos, parse_special=special)

    def decode(self, tokens: Iterable[int]) -> str:
        """`detokenize` to a string, without the parts of characters that are cut off."""
        return self.detokenize(tokens).decode(errors="ignore")

    @functools.cached_property
    def _adds_space(self) -> bool:
        return b"".join(map(self._tokenizer.token_bytes, self._tokenizer.encode("a"))).startswith(b" ")

    def _spell(self, token: int, special: bool) -> bytes:
        if isinstance(token, int | np.integer) and int(token) in self._padding:
            return b""
        data = self._tokenizer.token_bytes(token)
        return self._tokenizer.piece(token).encode() if special and not data else data
