"""Reading a conversation from a file."""

import json
import re
from pathlib import Path
from typing import Any

from pyllm.cli.inputs import read_file
from pyllm.errors import ArgumentError
from pyllm.formats.files import quoted
from pyllm.text.messages import checked_messages

# Files that were joined keep their byte order marks.
_GAP = re.compile(r"[\s\ufeff]*")


def read_messages(path: Path) -> list[dict[str, Any]]:
    """A JSON list of messages, an object with nothing but "messages", or one message after another."""
    values = _values(read_file(path), quoted(path))
    match values:
        case [{"messages": messages, **others}]:
            if others:
                raise ArgumentError(
                    f"{quoted(path)} has the key {next(iter(others))!r}, but only its messages would be used"
                )
        case [list() as messages]:
            pass
        case _:
            messages = values
    try:
        return checked_messages(messages)
    except ArgumentError as error:
        raise ArgumentError(f"in {quoted(path)}, {error}") from None


def _values(text: str, name: str) -> list[Any]:
    values, position = [], 0
    while (gap := _GAP.match(text, position)) and gap.end() < len(text):
        try:
            value, position = json.JSONDecoder().raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise ArgumentError(f"{name} is not valid JSON at {place}: {error.msg}") from None
        except (RecursionError, ValueError):
            raise ArgumentError(f"{name} holds JSON that is nested too deeply, or a number too long") from None
        values.append(value)
    return values
