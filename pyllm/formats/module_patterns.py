"""The regexes by which a PEFT adapter picks modules. They come from its file, and `re` cannot be told to stop."""

import math
import re
import time
from collections.abc import Mapping
from typing import Any

from pyllm.errors import ModelFileError, UnsupportedError

_SECONDS = 10.0
_LONGEST = 10_000
_MOST_WAYS = 1 << 28

_ONE_CHARACTER = re.compile(r"\\.|\[\^?+]?+(?:\\.|[^]\\])*+]", re.DOTALL)
_PLAIN_GROUP = re.compile(r"\(\?(?:[:=!]|<[=!])")


class ModulePatterns:
    """A map from regexes to values, such as "rank_pattern". `origin` is for errors."""

    def __init__(self, given: Any, origin: str) -> None:
        self.origin, self._spent = origin, 0.0
        if not isinstance(given, Mapping):
            raise self._invalid()
        self._entries = [(*self._compiled(pattern), value) for pattern, value in given.items()]

    def values_for(self, name: str) -> list[Any]:
        """That of the first pattern that matches the end of a module's name, if any does."""
        started = time.thread_time()
        try:
            for pattern, repeats, branches, value in self._entries:
                if math.comb(len(name) + repeats, repeats) * branches > _MOST_WAYS:
                    raise self._too_slow(f"a regex that can match {name[:200]!r} in over {_MOST_WAYS:,} ways")
                if pattern.fullmatch(name):
                    return [value]
                if self._spent + time.thread_time() - started > _SECONDS:
                    raise self._too_slow(f"regexes that take more than {_SECONDS:g} seconds")
            return []
        finally:
            self._spent += time.thread_time() - started

    def _compiled(self, pattern: str) -> tuple[re.Pattern[str], int, int]:
        """With the number of its repeats, and a bound on the paths through its alternatives."""
        if len(pattern) > _LONGEST:
            raise self._too_slow(f"a regex of more than {_LONGEST:,} characters")
        whole = rf"(.*\.)?({pattern})"
        try:
            compiled = re.compile(whole)
        except (OverflowError, RecursionError, ValueError, re.error):
            raise self._invalid() from None
        bare = _PLAIN_GROUP.sub("(", _ONE_CHARACTER.sub("a", whole))
        if re.search(r"\(\?|\)[*+{]", bare):
            raise self._too_slow(f"the regex {pattern[:200]!r}, which repeats a group or has flags")
        alternatives = [1]  # For each group that is open.
        branches = 2 ** bare.count("?")
        for sign in re.findall(r"[(|)]", bare):
            if sign == "(":
                alternatives.append(1)
            elif sign == "|":
                alternatives[-1] += 1
            else:
                branches *= alternatives.pop()
        return compiled, sum(map(bare.count, "*+{")), branches * alternatives[0]

    def _invalid(self) -> ModelFileError:
        return ModelFileError(f"{self.origin} must map regexes to numbers")

    def _too_slow(self, cause: str) -> UnsupportedError:
        return UnsupportedError(f"{self.origin} has {cause}, which is beyond the limit; list the modules by name")
