"""Sequences that requests have left behind, for later ones that start with the same tokens."""

from __future__ import annotations

import array
import bisect
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from pyllm._runtime import Sequence
from pyllm.engine.adapter import AdapterMix
from pyllm.engine.runner import Runner

Scope: TypeAlias = tuple[tuple[int, float], ...]
"""All that a sequence depends on besides its tokens: the numbers and the scales of its adapters."""

_TOKEN_BYTES = 4
# Measuring what they hold takes time in proportion.
_MOST_ENTRIES = 1024
_DEFAULT_SHARE = 4


def scope_of(adapters: AdapterMix) -> Scope:
    return tuple((factors.number, scale) for factors, scale in adapters)


class Key(NamedTuple):
    """In sorted order, the keys that share most tokens with one are its neighbours."""

    scope: Scope
    tokens: bytes

    @staticmethod
    def of(scope: Scope, tokens: Iterable[int]) -> Key:
        return Key(scope, array.array("i", tokens).tobytes())

    def common_length(self, other: Key) -> int:
        if self.scope != other.scope or self.tokens[:_TOKEN_BYTES] != other.tokens[:_TOKEN_BYTES]:
            return 0
        length = min(len(self.tokens), len(other.tokens)) // _TOKEN_BYTES
        differs = np.frombuffer(self.tokens, np.int32, length) != np.frombuffer(other.tokens, np.int32, length)
        return int(differs.argmax()) if differs.any() else length

    def starts_with(self, other: Key) -> bool:
        return self.scope == other.scope and self.tokens.startswith(other.tokens)


class Prefixes:
    """Holds at most `most_bytes`. By default that is a part of the cache, or the latest sequence if that is larger."""

    def __init__(self, runner: Runner, most_bytes: int | None) -> None:
        self._runner = runner
        self._most_bytes = runner.settings.cache_bytes // _DEFAULT_SHARE if most_bytes is None else most_bytes
        self._fewest = int(most_bytes is None)
        self._sequences: OrderedDict[Key, Sequence] = OrderedDict()  # The least recently used is first.
        # Ctrl-C can strike between two changes, so they are made in the order that leaves no key without a sequence.
        self._keys: list[Key] = []

    @property
    def is_on(self) -> bool:
        return self._most_bytes > 0

    def find(self, key: Key) -> tuple[Sequence, int]:
        """A fork with as many of these tokens as can be had, and how many any sequence has in common with them.

        The second is more if a window or a recurrent state has moved on.
        """
        place, best, reached, longest = bisect.bisect(self._keys, key), None, 0, 0
        for side in (range(place - 1, -1, -1), range(place, len(self._keys))):
            for other in map(self._keys.__getitem__, side):
                if (common := key.common_length(other)) <= reached:
                    break
                longest = max(longest, common)
                if (length := self._runner.reach(self._sequences[other], common)) > reached:
                    best, reached = other, length
        if best is None:
            return Sequence(self._runner.cache), longest
        self._sequences.move_to_end(best)
        return Sequence(self._runner.cache, self._sequences[best], reached), longest

    def add(self, key: Key, sequence: Sequence) -> None:
        """Keeps a fork of a sequence, whose tokens are those of `key`."""
        if not self.is_on or not len(sequence):
            return
        cache, place = self._runner.cache, bisect.bisect_left(self._keys, key)
        # Unless the cache forgets, a sequence serves for all its beginnings.
        for later in self._keys[place : place + 1]:
            if later == key or (not cache.forgets and later.starts_with(key)):
                self._sequences.move_to_end(later)
                return
        self._sequences[key] = Sequence(cache, sequence)
        self._keys.insert(place, key)
        if place and not cache.forgets and key.starts_with(earlier := self._keys[place - 1]):
            self._remove(earlier)
        while len(self._sequences) > self._fewest and self._is_too_large():
            self._remove(next(iter(self._sequences)))

    def free_some(self) -> bool:
        """Drops the least recently used until that gives the cache a page. Returns whether there were any."""
        used, had_any = self._runner.cache.used_bytes, bool(self._sequences)
        while self._sequences and self._runner.cache.used_bytes == used:
            self._remove(next(iter(self._sequences)))
        return had_any

    def clear(self) -> None:
        while self._sequences:
            self._remove(next(iter(self._sequences)))

    def _is_too_large(self) -> bool:
        cache, sequences = self._runner.cache, self._sequences.values()
        if len(sequences) > _MOST_ENTRIES:
            return True
        return cache.used_bytes > self._most_bytes and cache.bytes_of(sequences) > self._most_bytes

    def _remove(self, key: Key) -> None:
        place = bisect.bisect_left(self._keys, key)
        if self._keys[place : place + 1] == [key]:
            del self._keys[place]
        self._sequences.pop(key).clear()
