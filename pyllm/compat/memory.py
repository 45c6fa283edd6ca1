"""The one sequence that llama-cpp-python's programs take a model to have."""

from collections.abc import Sequence

import numpy as np

import pyllm
from pyllm.compat.errors import PromptTooLongError
from pyllm.compat.hooks import Logits


class Memory:
    """The tokens that count as evaluated, and two places that may hold their keys and values.

    Completions leave those among the model's prefixes, and `eval` in a context. They move only when a program turns
    from one kind of call to the other.
    """

    def __init__(self, model: pyllm.Model, adapter: pyllm.Adapter | None) -> None:
        self.model, self.adapter = model, adapter
        self.tokens: list[int] = []
        self._prefix: list[int] = []
        """The latest that the model has kept."""
        self._context: pyllm.Context | None = None
        self._read: list[int] = []
        """What the context holds."""
        self._scores, self._scored = np.empty((0, model.vocab_size), np.float32), 0
        """The logits after its first tokens, and how many rows of those are valid."""
        self._last: Logits | None = None

    def before_completion(self, prompt: Sequence[int]) -> None:
        """Lets the completion use what `eval` has read of its prompt."""
        if self._context and common_length(self._read, prompt) > common_length(self._prefix, prompt):
            self._prefix = self.model.restore_prefix(self._context.save(), lora=self.adapter)

    def after_completion(self, tokens: list[int]) -> None:
        self.tokens = self._prefix = tokens

    def save(self) -> bytes:
        if self._context and self._context.tokens() == self.tokens:
            return self._context.save()
        return self.model.save_prefix(self.tokens, lora=self.adapter)

    def restore(self, state: bytes) -> None:
        self.after_completion(self.model.restore_prefix(state, lora=self.adapter))

    def last_logits(self, tokens: list[int]) -> Logits:
        """Makes these the tokens, and returns the logits after the last."""
        if self.has_all_logits(tokens):
            row: Logits = self._scores[len(tokens) - 1]
        elif self._last is not None and tokens == self._read:
            row = self._last
        else:
            row = self._last = self._read_again(tokens, len(tokens) - 1)[0]
        self.tokens = tokens
        return row

    def all_logits(self, tokens: list[int]) -> Logits:
        """Makes these the tokens, and returns the logits after each."""
        if (start := min(common_length(self._read, tokens), self._scored)) < len(tokens):
            rows = self._read_again(tokens, start)
            if len(tokens) > len(self._scores):
                grown = np.empty((min(2 * len(tokens), self.model.n_ctx), self.model.vocab_size), np.float32)
                grown[:start], self._scores = self._scores[:start], grown
            self._scores[start : len(tokens)], self._scored = rows, len(tokens)
        self.tokens = tokens
        return self._scores[: len(tokens)]

    def has_all_logits(self, tokens: Sequence[int]) -> bool:
        return len(tokens) <= min(common_length(self._read, tokens), self._scored)

    def _read_again(self, tokens: list[int], first: int) -> Logits:
        """The logits after each token from the position `first` on."""
        if len(tokens) > self.model.n_ctx:
            raise PromptTooLongError.of(len(tokens), self.model.n_ctx)
        context = self._context = self._context or self.model.context(lora=self.adapter)
        kept = min(common_length(self._read, tokens), first)
        # These come first, so that they claim nothing that a failure could take away.
        self._read, self._scored, self._last = self._read[:kept], min(self._scored, kept), None
        if (shared := min(common_length(self._prefix, tokens), first)) > kept:
            context.restore(self.model.save_prefix(tokens[:shared], lora=self.adapter))
            kept = shared
        context.rewind(length=kept)
        rows = context.decode(tokens[kept:], logits="last" if first == len(tokens) - 1 else "all")
        self._read = tokens.copy()
        return rows[first - len(tokens) :]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences start with alike."""
    first, second = list(first[: len(second)]), list(second[: len(first)])
    return len(first) if first == second else next(index for index, token in enumerate(first) if token != second[index])
