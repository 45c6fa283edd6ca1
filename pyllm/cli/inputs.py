"""Reading text from files and pipes, as any editor or shell may have written it."""

import codecs
import os
import select
import sys
from pathlib import Path

from pyllm.arguments import file_path
from pyllm.cli.terminal import note
from pyllm.errors import ArgumentError
from pyllm.formats.files import quoted

_PATIENCE_SECONDS = 3

# UTF-32's marks go first, because one of them starts with one of UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_piped() -> str:
    """All of standard input, or nothing if that is a terminal or closed."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    # A parent process may leave us a pipe that it never closes, which would look like a hang. Windows cannot tell.
    if sys.platform != "win32" and not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
        note("note: waiting for standard input to end; if there is none, add </dev/null")
    return _decode(sys.stdin.buffer.read(), "standard input")


def exists(text: str) -> bool:
    """Unlike those of Path, these do not raise for text that cannot be a file's name."""
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


def read_file(path: Path) -> str:
    try:
        return _decode(file_path("a file option", path).read_bytes(), quoted(path))
    except OSError as error:
        raise ArgumentError(f"cannot read {quoted(path)}: {error.strerror}") from None


def _decode(data: bytes, origin: str) -> str:
    """The text, with "\\n" between its lines and none after the last."""
    encoding = next((name for name, marks in _MARKS.items() if data.startswith(marks)), "utf-8")
    if encoding == "utf-8" and len(data) % 2 == 0 and data[:2].count(0) == 1:  # UTF-16 without a mark.
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{origin} is not valid {encoding.upper()} text, at byte {error.start}") from None
    if "\n" not in text:  # Otherwise a lone CR is part of the text.
        text = text.replace("\r", "\n")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
