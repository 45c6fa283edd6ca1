"""Reading text from files and pipes, as any editor or shell may have written it."""

import json
import os
import select
import sys
from pathlib import Path

from pyllm.arguments import file_path
from pyllm.cli.terminal import note
from pyllm.errors import ArgumentError
from pyllm.formats.files import NOT_TEXT, quoted

_PATIENCE_SECONDS = 3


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
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        place = len(data) - len(error.object) + error.start  # A mark may have been taken off.
        raise ArgumentError(f"{origin} is not valid {error.encoding.upper()} text, at byte {place}") from None
    if "\0" in text:
        raise ArgumentError(f"{origin} {NOT_TEXT}")
    if "\n" not in text:  # Otherwise a lone CR is part of the text.
        text = text.replace("\r", "\n")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
