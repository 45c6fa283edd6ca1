"""The samplers that move the logits of particular tokens. `last_n` is how far back they look: -1 for all the way."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pyllm.arguments import LARGEST_LENGTH, check_text, integer, number
from pyllm.errors import ArgumentError
from pyllm.samplers.breakers import breaker_table
from pyllm.samplers.sampler import Description, Sampler, Vocabulary, count_or_all, parameter

_LARGEST = 1e20  # So that no sum of penalties overflows.
_MOST_BREAKERS = 256
_LONGEST_BREAKER = 64


def _window(last_n: int) -> int:
    return LARGEST_LENGTH if last_n < 0 else last_n


def _biases(name: str, given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise ArgumentError(f"{name} must map token ids to numbers, not be {reprlib.repr(given)}")
    biases = {}
    for key, value in given.items():
        # JSON has only strings for keys.
        is_numeral = isinstance(key, str) and key.isascii() and key.isdecimal() and len(key) <= 10
        token = integer(f"a token id in {name}", int(key) if is_numeral else key)
        if token in biases:
            raise ArgumentError(f"{name} has token {token} twice")
        is_ban = isinstance(value, float | np.floating) and value == -math.inf
        biases[token] = -math.inf if is_ban else number(f"{name}[{token}]", value, -_LARGEST, _LARGEST)
    return biases


class LogitBias(Sampler):
    """Adds to the logits of some token ids. Minus infinity rules a token out."""

    biases: Mapping[int, float] = parameter(_biases)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        if (highest := max(self.biases, default=0)) >= vocabulary.size:
            raise ArgumentError(f"the logit bias names token {highest}, outside the vocabulary of {vocabulary.size}")
        tokens, values = np.fromiter(self.biases, np.int32), np.fromiter(self.biases.values(), np.float32)
        return {"kind": "bias", "tokens": tokens, "values": values}


class Penalties(Sampler):
    """Scales a recent token's logit down by `repeat`, then takes off `presence` once and `frequency` for each use."""

    _follows_history = True

    repeat: float = parameter(number, 1e-10, 1e10, default=1.0)
    frequency: float = parameter(number, -_LARGEST, _LARGEST, default=0.0)
    presence: float = parameter(number, -_LARGEST, _LARGEST, default=0.0)
    last_n: int = parameter(count_or_all, default=64)

    def _describe(self, vocabulary: Vocabulary) -> Description:
        amounts = {"repetition": self.repeat, "frequency": self.frequency, "presence": self.presence}
        return {"kind": "penalties", "window": _window(self.last_n), **amounts}


def _breakers(name: str, given: Any) -> tuple[str | tuple[int, ...], ...]:
    if not isinstance(given, list | tuple) or len(given) > _MOST_BREAKERS:
        raise ArgumentError(f"{name} must be a list of at most {_MOST_BREAKERS} texts or lists of token ids")
    breakers: list[str | tuple[int, ...]] = []
    for index, breaker in enumerate(given):
        if not isinstance(breaker, str | list | tuple) or not 0 < len(breaker) <= _LONGEST_BREAKER:
            raise ArgumentError(f"{name}[{index}] must be from 1 to {_LONGEST_BREAKER} characters or token ids")
        if isinstance(breaker, str):
            check_text(breaker, f"{name}[{index}]")
            breakers.append(breaker)
        else:
            breakers.append(tuple(integer(f"a token id in {name}[{index}]", token) for token in breaker))
    return tuple(breakers)


class DRY(Sampler):
    """Penalises a token that would extend a repeat of n tokens by `multiplier * base ** (n - allowed_length)`.

    No repeat reaches across one of the `sequence_breakers`, which are texts or lists of token ids.
    """

    _follows_history = True

    multiplier: float = parameter(number, 0, _LARGEST)
    base: float = parameter(number, 1, default=1.75)
    allowed_length: int = parameter(integer, default=2)
    last_n: int = parameter(count_or_all, default=64)
    sequence_breakers: Sequence[str | Sequence[int]] = parameter(_breakers, default=("\n", ":", '"', "*"))

    def _describe(self, vocabulary: Vocabulary) -> Description:
        return {
            "kind": "dry",
            "window": _window(self.last_n),
            "allowed_length": self.allowed_length,
            "multiplier": self.multiplier,
            "base": self.base,
            "breakers": breaker_table(self.sequence_breakers if self.multiplier else (), vocabulary),
        }
