"""A position in a source text, for the readers of regexes and GBNF."""

import re

from pyllm.errors import GrammarError
from pyllm.text.grammar import budget

MOST_NESTING = 50


class Scanner:
    def __init__(self, source: str) -> None:
        self.source = source
        self.position = 0

    def take(self, pattern: str) -> re.Match[str] | None:
        """Move past the pattern, if it comes next."""
        budget.tick()
        match = re.compile(pattern, re.DOTALL).match(self.source, self.position)
        if match:
            self.position = match.end()
        return match

    def sees(self, pattern: str) -> bool:
        return re.compile(pattern, re.DOTALL).match(self.source, self.position) is not None


def error_at(source: str, position: int, message: str) -> GrammarError:
    """An error that names a line and a column of a grammar."""
    lines = re.split(r"\r\n?|\n", source[:position])
    return GrammarError(f"grammar, line {len(lines)}, column {len(lines[-1]) + 1}: {message}")
