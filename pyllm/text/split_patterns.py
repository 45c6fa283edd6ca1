"""Published patterns that take quadratic time on a long run of blanks or digits, and linear ones that split alike."""

import json
import re

# `\G` is where the last match ended, so only the first group of a number counts the digits after it.
LINEAR = {
    r"\s+$": r"(?<!\s)\s+$",
    r"\d{1,3}(?=(?:\d{3})*\b)": r"\G(?<=\d)\d{3}|(?<!\d)\d{1,3}(?=(?:\d{3})*\b)",
    r"(?<=\p{N})(?=(?:\p{N}{3})*(?!\p{N}))": (
        r"(?<=\p{N})(?:\G\p{N}{3}|(?<!\p{N}{4})\p{N}{3}(?=(?:\p{N}{3})*(?!\p{N}))|(?!\p{N}))"
    ),
    r"(?=(?:[0-9]{3})+(?![0-9]))": (
        r"\G(?<=[0-9])[0-9]{3}(?=[0-9])|(?<![0-9]{3})(?=(?:[0-9]{3})+(?![0-9]))(?:[0-9]{3}(?=[0-9]))?"
    ),
}

_SPLIT = re.compile(r'("Regex"\s*:\s*)("(?:[^"\\]|\\.)*+")(?=\s*}\s*,\s*"behavior"\s*:\s*"Isolated")')


def linear(pattern: str) -> str:
    return LINEAR.get(pattern, pattern)


def with_linear_splits(source: str) -> str:
    """The same for the text of a tokenizer.json."""
    return _SPLIT.sub(lambda match: match[1] + json.dumps(linear(json.loads(match[2]))), source)
