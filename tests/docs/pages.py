"""The manual's pages, their blocks of code, and the commands in those."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"(?ms)^ *```(?P<language>[^\n]*)\n(?P<code>.*?)^ *```$")


class Block(NamedTuple):
    language: str
    code: str
    line: int
    output: str | None
    """A `text` block that comes straight after it."""


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for match in FENCED.finditer(text):
        following = FENCED.match(text, match.end() + len("\n\n"))
        output = following["code"] if following and following["language"] == "text" else None
        yield Block(match["language"], match["code"], text.count("\n", 0, match.start("code")) + 1, output)


def commands(script):
    """The words of each command, with any `|` and `<` among them."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        while "&&" in words:
            yield words[: words.index("&&")]
            words = words[words.index("&&") + 1 :]
        if words:
            yield words


def pyllm_call(words):
    """The arguments that a command gives to pyllm and the file that it redirects to stdin, or None if it does not."""
    for index, word in enumerate(words):
        if word == "pyllm" or word.endswith("/bin/pyllm"):
            arguments = words[index + 1 :]
            return (arguments[:-2], arguments[-1]) if arguments[-2:-1] == ["<"] else (arguments, None)
    return None
