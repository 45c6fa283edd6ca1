"""Guesses at a request's next tokens, which one step of the model can check all at once."""

from __future__ import annotations

import itertools
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyllm.engine.request import Request
    from pyllm.engine.runner import Runner


class Odds:
    """How often a kind of guess was right lately. Without news, it returns to what was expected at first."""

    _PRIOR_WEIGHT = 4

    def __init__(self) -> None:
        self._right = self._all = 0.0

    def chance(self, prior: float) -> float:
        return (self._right + prior * self._PRIOR_WEIGHT) / (self._all + self._PRIOR_WEIGHT)

    def note(self, right: int, count: int, memory: float) -> None:
        self._right, self._all = self._right * memory + right, self._all * memory + count


class Drafter(ABC):
    """Guesses for one request."""

    @abstractmethod
    def chances(self) -> Iterator[float]:
        """For each token that it could guess now, the chance that it is right if all before it are."""

    @abstractmethod
    def close(self) -> None: ...


class DraftSource(ABC):
    """What `draft=` names. It serves all of a step's requests together."""

    @abstractmethod
    def drafter(self, request: Request, runner: Runner) -> Drafter | None:
        """`runner` is that of the model which checks the guesses. None if the source is closed."""

    @abstractmethod
    def seconds_per_token(self, drafter: Drafter) -> float: ...

    @abstractmethod
    def guess(self, counts: Mapping[Drafter, int]) -> dict[Drafter, list[int]]:
        """Up to so many tokens for each of its own drafters."""


class _Repeats(Drafter):
    """Expects the text to go on as it did where its last tokens came before.

    Every token shows whether that was right, drafted or not, so learning the odds costs no step.
    """

    _LONGEST_SEARCH = 8
    _MEMORY = 0.99

    def __init__(self, request: Request) -> None:
        self._request = request
        source = request.source.tokens.tolist() if request.source else []
        self._tokens, self._first = source + request.tokens, len(source)
        self._text = _as_text(self._tokens)  # Strings are searched at the speed of memory.
        self._odds: defaultdict[int, Odds] = defaultdict(Odds)
        self._next, self._matched = self._search()

    def chances(self) -> Iterator[float]:
        for token in self._request.tokens[len(self._tokens) - self._first :]:
            self._append(token)
        for matched in itertools.count(self._matched) if self._matched else ():
            yield self._odds_after(matched).chance(prior=min(matched / (matched + 4), 0.9))

    def guess(self, count: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(self._tokens[self._next : self._next + count]), count))

    def close(self) -> None:
        pass

    def _odds_after(self, matched: int) -> Odds:
        return self._odds[min(matched, 2 * self._LONGEST_SEARCH).bit_length()]

    def _append(self, token: int) -> None:
        is_right = self._matched > 0 and self._tokens[self._next] == token
        if self._matched:
            self._odds_after(self._matched).note(is_right, 1, self._MEMORY)
        self._text += _as_text([token])
        self._tokens += [token]
        if is_right and self._matched >= self._LONGEST_SEARCH:
            self._next, self._matched = self._next + 1, self._matched + 1
        else:
            self._next, self._matched = self._search()

    def _search(self) -> tuple[int, int]:
        """Where the latest of the longest matches of the text's end is followed, and its length."""
        text, end, matched = self._text, len(self._text) - 1, 0
        while matched < self._LONGEST_SEARCH and (start := text.rfind(text[-matched - 1 :], 0, end)) >= 0:
            end, matched = start + matched + 1, matched + 1
        return end, matched


class _Ngrams(DraftSource):
    def drafter(self, request: Request, runner: Runner) -> Drafter:
        return _Repeats(request)

    def seconds_per_token(self, drafter: Drafter) -> float:
        return 0

    def guess(self, counts: Mapping[Drafter, int]) -> dict[Drafter, list[int]]:
        return {each: each.guess(count) for each, count in counts.items() if isinstance(each, _Repeats)}


NGRAMS = _Ngrams()


def _as_text(tokens: list[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
