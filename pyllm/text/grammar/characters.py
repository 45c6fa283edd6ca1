"""Sets of characters, as sorted and disjoint ranges of code points that include both their ends."""

import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

Ranges: TypeAlias = tuple[tuple[int, int], ...]

EVERY: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))  # UTF-8 cannot spell a surrogate.


def of(text: str) -> Ranges:
    return union((code, code) for code in map(ord, text))


def union(*sets: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(itertools.chain(*sets)):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        elif first <= last:
            merged.append((first, last))
    return tuple(merged)


def without(kept: Ranges, removed: Ranges) -> Ranges:
    return gaps(union(gaps(kept), removed))


def intersection(one: Ranges, other: Ranges) -> Ranges:
    return without(one, gaps(other))


def gaps(ranges: Ranges) -> Ranges:
    """Every number up to the last code point that the ranges leave out."""
    ends = [(-1, -1), *ranges, (sys.maxunicode + 1, 0)]
    pairs = ((before[1] + 1, min(after[0] - 1, sys.maxunicode)) for before, after in itertools.pairwise(ends))
    return tuple((first, last) for first, last in pairs if first <= last)


def as_regex(ranges: Ranges) -> str:
    """One character of a set that is not empty, in syntax that Python and Rust share."""
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _escaped(ranges[0][0])
    return "[" + "".join(_escaped(first) + f"-{_escaped(last)}" * (last > first) for first, last in ranges) + "]"


@functools.cache
def shorthand(letter: str, flags: int) -> Ranges:
    """What `\\d`, `\\w` or `\\s` matches in Python under some flags."""
    return tuple((run.start(), run.end() - 1) for run in re.finditer(rf"\{letter}+", _all_characters(), flags))


def category(name: str) -> Ranges:
    """The characters of a general category such as `L` or `Lu`, and none for another name."""
    return union(*(ranges for full, ranges in _categories().items() if name in (full, full[0])))


def in_any_case(ranges: Ranges) -> Ranges:
    return ranges and union(ranges, of("".join(re.findall(as_regex(ranges), _cased_characters(), re.IGNORECASE))))


def _escaped(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def _all_characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@functools.cache
def _cased_characters() -> str:
    return "".join(letter for letter in map(chr, range(0x20000)) if letter.lower() != letter.upper())


@functools.cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    found: dict[str, list[tuple[int, int]]] = {}
    start = 0
    for name, run in itertools.groupby(map(unicodedata.category, _all_characters())):
        end = start + len(list(run))
        found.setdefault(name, []).append((start, end - 1))
        start = end
    return found
