"""Follows one text through a constraint, token by token."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm.errors import GrammarError
from pyllm.text.grammar import lark
from pyllm.text.grammar.constraint import Constraint
from pyllm.text.grammar.tokens import compiled
from pyllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

_Answer = TypeVar("_Answer")

# llguidance catches its panics, and reports them as errors. One comes when it would force a control token after a
# lexeme whose end it has not noticed. Any spoils the lexer that copies of a parser share, and so gives them the other.
_CANNOT_FORCE, _SPOILED = "has_pending_lexeme_bytes", "PoisonError"


class Matcher:
    """Says which tokens may come next. One thread at a time may use it.

    `size` is the model's number of logits. `at_start` says that the text begins here, where a vocabulary that puts a
    space before each text has that space dropped: it is the delivered text that matches.

    Where the constraint leaves no choice of text, the mask allows only the tokens that the tokenizer gives for it, or
    without `forces` every spelling.
    """

    mask: NDArray[np.uint32]
    """Bit `i % 32` of word `i // 32` allows token `i`. Always the same buffer, and only `fill_mask` writes it."""

    def __init__(
        self, constraint: Constraint, tokenizer: Tokenizer, size: int, *, at_start: bool = True, forces: bool = True
    ) -> None:
        self.forces = forces
        self._tokenizer = tokenizer
        self._grammar = compiled(constraint._source, tokenizer, arguments.integer("size", size, 1))
        self._table = self._grammar.table
        self._drops_space = at_start and tokenizer._vocabulary.adds_space
        self._blank = bytes(4 * self._table.words)
        self._use(bytearray(4 * -(-len(self._table.spellings) // 32)))
        self.reset()

    def reset(self) -> None:
        """Go back to the start of the text."""
        self._is_forcing = self.forces
        self._parser = self._grammar.parser(forcing=self.forces)
        self._opening = self._grammar.parser(opening=True) if self._drops_space else None
        """Until there is some text, a parser in step with the other whose tokens lack their leading space."""
        self._fed: list[int] = []
        self._forced: list[int] | None = None
        self._ended = False

    def clone(self) -> Matcher:
        """An independent matcher at the same place, with a mask of its own."""
        other = copy.copy(self)
        other._use(self._bytes.copy())
        other._parser, other._fed = self._parser.deep_copy(), self._fed.copy()
        other._opening = self._opening and self._opening.deep_copy()
        return other

    @property
    def may_end(self) -> bool:
        """Whether the text so far matches."""
        return self._ended or self._ask(lambda parser: parser.is_accepting())

    @property
    def must_end(self) -> bool:
        """Whether nothing but an end token can follow."""
        if self._ended or not self.may_end:
            return self._ended
        if self._parser.is_stopped():
            return True
        # llguidance does not always notice that it has finished. Often the last token could come again, saving a mask.
        if self._fed and self._fits(self._fed[-1]):
            return False
        return self._ask(lambda parser: parser.compute_bitmask()).startswith(self._blank)

    def fill_mask(self) -> None:
        """Write the tokens that may come next into `mask`. The GIL is released while they are found."""
        if (forced := self._forced_queue()) or self._ended:
            self._bytes[: len(self._blank)] = self._blank
            self._allow(forced[:1] or self._table.end_ids)
            return
        opening = self._opening is not None
        self._ask(lambda parser: parser.unsafe_compute_mask_ptr(self._address, len(self._bytes)), opening)
        for token in self._grammar.doubtful_ids:
            if not self._fits(token, opening):
                self._bytes[token >> 3] &= ~(1 << (token & 7))
        if opening and any(map(self._fits, self._table.byte_ids)):
            self._allow(self._table.space_ids)
        if self.may_end:
            self._allow(self._table.end_ids)
        elif self._bytes.startswith(self._blank):
            raise GrammarError("this model's vocabulary cannot spell any text that the constraint allows next")

    def forced_tokens(self) -> list[int]:
        """The next tokens for which `fill_mask` will, one after another, allow only that token."""
        return self._forced_queue().copy()

    def accept(self, token: int) -> None:
        """Move past a token. One that does not fit the constraint is refused, and nothing changes."""
        if type(token) is not int or not 0 <= token < self._table.size:
            token = arguments.integer("a token", token, 0, self._table.size - 1)
        forced = self._forced_queue()
        if not self._ended and (self._open_with(token) if self._opening else self._feed([token])):
            self._forced = forced[1:] if forced[1:] and forced[0] == token else None
        elif token in self._table.end_ids and self.may_end:
            self._ended, self._forced = True, []
        else:
            piece = f" ({self._tokenizer.piece(token)!r})" if token < self._tokenizer.vocab_size else ""
            raise GrammarError(f"the constraint does not allow token {token}{piece} here")

    def _use(self, buffer: bytearray) -> None:
        # A step leaves the processor's caches cold, and a bytearray is then much quicker to touch than NumPy.
        self._bytes = buffer
        self.mask = np.frombuffer(buffer, np.uint32, self._table.words)
        self._address = self.mask.ctypes.data

    def _allow(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._bytes[token >> 3] |= 1 << (token & 7)

    def _forced_queue(self) -> list[int]:
        """The masks are taken from this list until it is used up, whether or not a caller has looked at it.

        llguidance alone would tokenize the forced text anew after each token, perhaps with another outcome.
        """
        if self._forced is None:
            forced = []
            for token in [] if self._opening else self._ask(lambda parser: parser.compute_ff_tokens()):
                if token >= self._table.size:
                    break
                forced.append(token)
                if token in self._table.end_ids:
                    break
            self._forced = forced
        return self._forced

    def _feed(self, tokens: list[int]) -> bool:
        """Give the parser some tokens, unless they do not fit."""
        # To llguidance a token without text fits anywhere.
        if tokens and not self._table.spellings[tokens[0]] and not self._grammar.names(tokens[0]):
            return False
        fits = self._ask(lambda parser: parser.validate_tokens(tokens) == len(tokens) and parser.consume_tokens(tokens))
        if fits:
            self._fed += tokens
        return fits

    def _open_with(self, token: int) -> bool:
        """Feed a token that comes before any text."""
        assert self._opening
        spelling = self._table.spellings[token]
        if spelling != b" " and not self._fits(token, opening=True):
            return False
        is_named = self._grammar.names(token) and self._fits(token)
        if spelling.startswith(b" ") and not is_named:
            fits = self._feed([self._table.byte_ids[byte] for byte in spelling[1:]])
        else:
            fits = self._feed([token])
        if fits and token < self._tokenizer.vocab_size and self._tokenizer.token_bytes(token):
            self._opening = None
        elif fits:
            self._opening.consume_token(token)  # If this fails, the next question mends it.
        return fits

    def _fits(self, token: int, opening: bool = False) -> bool:
        return self._ask(lambda parser: parser.validate_tokens([token]), opening) > 0

    def _ask(self, question: Callable[[LLMatcher], _Answer], opening: bool = False) -> _Answer:
        """A parser that has failed does not raise, but gives wrong answers. So it is replaced, and asked again."""
        parser, is_new = self._opening if opening and self._opening else self._parser, False
        while True:
            answer = question(parser)
            if not parser.is_error():
                return answer
            failure = lark.failure(parser)
            if _CANNOT_FORCE in failure and self._is_forcing:
                self._is_forcing = False
            elif is_new and _SPOILED not in failure and not _is_interrupt(failure):
                raise GrammarError(f"the constraint cannot be enforced any further: {failure}")
            parser, is_new = self._start_over(opening), True
            if _is_interrupt(failure):
                raise KeyboardInterrupt

    def _start_over(self, opening: bool) -> LLMatcher:
        """With a new lexer: one that many texts share may have run out of states through theirs."""
        parser = self._grammar.parser(opening=opening, forcing=self._is_forcing, fresh=True)
        parser.consume_tokens(self._fed)
        if opening:
            self._opening = parser
        else:
            self._parser = parser
        return parser


def _is_interrupt(failure: str) -> bool:
    """Whether Ctrl-C came while llguidance was calling the tokenizer, which it takes for a reason to panic."""
    return failure.startswith("panic") and "KeyboardInterrupt" in failure
