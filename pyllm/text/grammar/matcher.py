"""Follows one text through a constraint, token by token."""

from __future__ import annotations

import copy

import numpy as np

from pyllm.errors import GrammarError
from pyllm.text.grammar.constraint import Constraint
from pyllm.text.grammar.tokens import token_table
from pyllm.text.tokenizer import Tokenizer


class Matcher:
    def __init__(self, constraint: Constraint, tokenizer: Tokenizer, size: int, *, at_start: bool = True) -> None:
        self._table = token_table(tokenizer, size)
        self._source = constraint._for_tokenizer(tokenizer, size)
        self._buffer = np.zeros(-(-len(self._table.spellings) // 32), np.uint32)
        self.mask = self._buffer[: self._table.words]
        self.reset()

    def reset(self) -> None:
        self._parser = self._table.parser(self._source, False).deep_copy()
        self._ended = False
        self._check()

    def clone(self) -> Matcher:
        other = copy.copy(self)
        other._parser, other._buffer = self._parser.deep_copy(), self._buffer.copy()
        other.mask = other._buffer[: self._table.words]
        return other

    def fill_mask(self) -> None:
        self._parser.unsafe_compute_mask_ptr(self._buffer.ctypes.data, self._buffer.nbytes)
        self._check()
        if self.may_end:
            for token in self._table.end_ids:
                self.mask[token >> 5] |= 1 << (token & 31)

    def accept(self, token: int) -> None:
        if not self._parser.try_consume_tokens([token]) and not (token in self._table.end_ids and self.may_end):
            raise GrammarError(f"the constraint does not allow token {token} here")

    def forced_tokens(self) -> list[int]:
        return self._parser.compute_ff_tokens()[:1]

    @property
    def may_end(self) -> bool:
        return self._parser.is_accepting()

    @property
    def must_end(self) -> bool:
        return self._parser.is_stopped()

    def _check(self) -> None:
        if self._parser.is_error():
            raise GrammarError(self._parser.get_error())
