"""Finds the description of a function and of each argument in a docstring of Google's, NumPy's or Sphinx's style."""

import inspect
import re
import textwrap
from collections.abc import Iterator

_ARGUMENT_SECTIONS = "args|arguments|parameters|params|keyword args|keyword arguments|other parameters|attributes"
_OTHER_SECTIONS = "returns?|yields?|raises|examples?|see also|references"
_TITLE = f"(?P<title>{_ARGUMENT_SECTIONS}|{_OTHER_SECTIONS})"
_FIELD = ":(?:param|parameter|arg|argument|key|keyword|type|returns?|rtype|raises?|yields?)\\b"
_SECTION = re.compile(rf"^(?:{_TITLE}(?::[ \t]*$|[ \t]*(?P<underline>\n-{{3,}})[ \t]*$)|(?={_FIELD}))", re.I | re.M)

_GOOGLE_ENTRY = re.compile(r"(?:- )?\**(?P<names>\w+)\s*(?:\(.*?\))?\s*:(?P<text>.*)", re.S)
_NUMPY_ENTRY = re.compile(r"\**(?P<names>\w+(?:, *\w+)*)[^\n]*(?P<text>.*)", re.S)
_SPHINX_ENTRY = re.compile(r":(?:param|parameter|arg|argument|key|keyword) [^:]*?(?P<names>\w+):(?P<text>.*)", re.S)


def parse_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """The text before the first section, and the description of each argument by its name."""
    docstring = inspect.cleandoc(docstring or "")
    headers = list(_SECTION.finditer(docstring))
    starts = [*(header.start() for header in headers), len(docstring)]
    descriptions: dict[str, str] = {}
    for header, end in zip(headers, starts[1:], strict=True):
        if header["title"] and not re.fullmatch(_ARGUMENT_SECTIONS, header["title"], re.I):
            continue
        pattern = _NUMPY_ENTRY if header["underline"] else _GOOGLE_ENTRY if header["title"] else _SPHINX_ENTRY
        for entry in _entries(docstring[header.end() : end]):
            if (match := pattern.match(entry)) and (text := " ".join(match["text"].split())):
                descriptions |= {name.strip(): text for name in match["names"].split(",")}
    return docstring[: starts[0]].strip(), descriptions


def _entries(section: str) -> Iterator[str]:
    """Each line at the section's own indentation, with the deeper lines after it."""
    section = section.strip("\n")
    if section.startswith((" ", "\t")):
        section = textwrap.dedent(re.split(r"\n(?=\S)", section)[0])
    yield from re.split(r"\n(?=\S)", section)
