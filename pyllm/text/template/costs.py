"""Checks, before one operation runs, that it cannot take much time or memory: nothing can stop it once it has begun.

Values are of bounded length, so an operation whose cost is a small multiple of that length needs no check.
"""

import codecs
import re
from collections.abc import Callable, Mapping, Sized
from typing import Any

from pyllm.text.meter import OBJECT_BYTES, Meter, exceeded, expect_bits

_LONGEST_SLOW_INPUT = 10_000
_MOST_COMPARISONS = 1 << 30
_CODECS = ("utf-8", "utf-16", "utf-32", "ascii", "iso8859-1", "unicode-escape")
_PERCENT_FIELD = re.compile(r"[%)][-#0 +*]*+(\d*+)\.?(\d*)")
_TAKE_PATHS = ("groupby", "join", "map", "max", "min", "rejectattr", "selectattr", "sort", "sum", "unique")
_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"


def check_operator(meter: Meter, operator: str, left: Any, right: Any) -> None:
    if operator == "*":
        for items, times in (left, right), (right, left):
            if isinstance(items, Sized) and isinstance(times, int):
                meter.expect_length(len(items) * times)
    elif operator == "**" and isinstance(left, int) and isinstance(right, int):
        expect_bits((left.bit_length() - 1) * max(right, 0))
    elif operator == "%" and isinstance(left, str | bytes):
        _percent(meter, left, right)


def check_call(meter: Meter, name: str, value: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
    """For a filter, or a method of a string or a number."""
    meter.length(value)
    for argument in (*arguments, *keywords.values()):
        meter.length(argument)
        if name in _TAKE_PATHS and isinstance(argument, str):
            meter.expect_bytes(OBJECT_BYTES * (argument.count(".") + argument.count(",")))
    if name not in _LINEAR:
        check: Callable[..., None] = _CHECKS.get(name, _any)
        check(meter, value, *arguments, **keywords)


def _any(meter: Meter, value: Any, /, *arguments: Any, **keywords: Any) -> None:
    """At worst, each item or character becomes an object, with a copy of each argument and padding of each size."""
    count = len(value) if isinstance(value, list | tuple) else meter.length(value)
    meter.expect_bytes((count + 1) * (OBJECT_BYTES + _sizes(meter, *arguments, *keywords.values())))


def _sizes(meter: Meter, *arguments: Any) -> int:
    return sum(8 * abs(each) if isinstance(each, int) else meter.length(each) for each in arguments)


def _padding(meter: Meter, value: Any, /, *arguments: Any, **keywords: Any) -> None:
    meter.expect_bytes(_sizes(meter, *arguments, *keywords.values()))


def _slow(meter: Meter, value: Any, /, *arguments: Any, **keywords: Any) -> None:
    """These take quadratic time."""
    if meter.length(value) > _LONGEST_SLOW_INPUT:
        raise exceeded(f"gives a slow filter more than its limit of {_LONGEST_SLOW_INPUT:,} characters")
    _any(meter, value, *arguments, **keywords)


def _search(meter: Meter, value: Any, /, *arguments: Any, **keywords: Any) -> None:
    """Stripping, and searching backwards, can compare each character of the text with each of the argument."""
    sought = max(map(meter.length, (*arguments, *keywords.values())), default=0)
    if sought > 128 and meter.length(value) * sought > _MOST_COMPARISONS:
        raise exceeded("searches a long text for another, which could pass its limit of time")


def _split(meter: Meter, value: Any, /, sep: Any = None, maxsplit: Any = -1) -> None:
    count = value.count(sep) if sep else len(value) // 2
    meter.expect_bytes(OBJECT_BYTES * (count if maxsplit < 0 else min(count, maxsplit)))


def _split_backwards(meter: Meter, value: Any, /, sep: Any = None, maxsplit: Any = -1) -> None:
    _search(meter, value, sep)
    _split(meter, value, sep, maxsplit)


def _replace(meter: Meter, value: Any, /, old: Any, new: Any, count: Any = None) -> None:
    found = value.count(old) if isinstance(value, bytes) else str(value).count(str(old))
    added = len(new if isinstance(new, bytes) else str(new))
    meter.expect_length(added * (found if count is None or count < 0 else min(found, count)))


def _indent(meter: Meter, value: Any, /, width: Any = 4, first: Any = False, blank: Any = False) -> None:
    lines = 2 + sum(map(str(value).count, _LINE_BREAKS))
    meter.expect_bytes(lines * (OBJECT_BYTES + _sizes(meter, width)))


def _sort(meter: Meter, value: Any, /, reverse: Any = False, case_sensitive: Any = False, attribute: Any = "") -> None:
    """Each of several attributes gets a copy in lower case."""
    _any(meter, value)
    meter.expect_bytes(4 * meter.length(value) * (1 + str(attribute).count(",")))


def _round(meter: Meter, value: Any, /, precision: Any = 0, method: Any = None) -> None:
    expect_bits(4 * abs(precision or 0))


def _format(meter: Meter, value: Any, /, *arguments: Any, **keywords: Any) -> None:
    _percent(meter, str(value), keywords or arguments)


def _percent(meter: Meter, pattern: str | bytes, values: Any) -> None:
    text = pattern if isinstance(pattern, str) else pattern.decode("latin-1")
    # A field with a name can print the same value again.
    meter.expect_length(meter.length(values) * text.count("%("))
    length = 0
    if "*" in text and isinstance(values, tuple):
        length = sum(abs(value) for value in values if isinstance(value, int))
    for field in _PERCENT_FIELD.finditer(text):
        meter.tick()
        length += sum(int(digits[:20] or 0) for digits in field.groups())
    meter.expect_length(length)


def _codec(meter: Meter, value: Any, /, encoding: Any = "utf-8", errors: Any = "strict") -> None:
    """Some codecs, such as Punycode, take quadratic time."""
    if codecs.lookup(encoding).name not in _CODECS or errors == "namereplace":
        raise exceeded(f"uses the encoding {encoding!r} in a way that templates may not")


_LINEAR = frozenset(
    {
        *("abs", "attr", "capitalize", "casefold", "count", "e", "endswith", "escape", "filesizeformat", "find"),
        *("float", "forceescape", "index", "int", "items", "lower", "partition", "random", "removeprefix"),
        *("removesuffix", "safe", "startswith", "string", "swapcase", "tojson", "truncate", "upper"),
        *("isalnum", "isalpha", "isascii", "isdecimal", "isdigit", "islower", "isnumeric", "isspace", "isupper"),
        # These yield an item at a time, and each is counted.
        *("map", "reject", "rejectattr", "select", "selectattr", "unique"),
    }
)
_CHECKS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padding),
    **dict.fromkeys(("pprint", "striptags", "urlize", "wordwrap"), _slow),
    **dict.fromkeys(("lstrip", "rfind", "rindex", "rpartition", "rstrip", "strip", "trim"), _search),
    **dict.fromkeys(("decode", "encode"), _codec),
    "format": _format,
    "indent": _indent,
    "replace": _replace,
    "round": _round,
    "rsplit": _split_backwards,
    "sort": _sort,
    "split": _split,
}
