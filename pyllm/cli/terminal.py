"""Everything that commands show. Text from a model or a file is never let through as escapes or markup."""

import contextlib
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from pyllm import progress
from pyllm.arguments import file_path
from pyllm.errors import UNSAFE, ArgumentError, printable
from pyllm.formats.files import quoted, replacing

# In a name or a message, these could forge another line, or turn the rest of this one round.
_UNSAFE_IN_LINE = re.compile(rf"{UNSAFE.pattern}|[\n\u2028-\u202e\u2066-\u2069]")


def _as_line(text: str) -> str:
    return printable(text, _UNSAFE_IN_LINE)


def note(message: str) -> None:
    """Writes one line to stderr."""
    print(_as_line(message.replace("\n", " ")), file=sys.stderr, flush=True)


def aside(text: str) -> None:
    """Writes a model's text to stderr, where it is seen but not piped on. A terminal shows it faint."""
    shown = printable(text.replace("\r", ""))
    print(f"\x1b[2m{shown}\x1b[0m" if sys.stderr.isatty() else shown, end="", file=sys.stderr, flush=True)


def write(text: str) -> None:
    """Writes to stdout at once. A pipe or a file gets the exact text, in UTF-8."""
    if sys.stdout.isatty():
        data = printable(text.replace("\r", "")).encode(sys.stdout.encoding, "replace")
    else:
        data = text.encode()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def save(path: Path, text: str) -> None:
    try:
        with replacing(file_path("the output", path)) as file:
            file.write(text.encode())
    except OSError as error:
        raise ArgumentError(f"cannot write {quoted(path)}: {error.strerror}") from None


def write_json(value: object) -> None:
    write(json.dumps(value, indent=2) + "\n")


def write_table(rows: Sequence[Sequence[str]], header: Sequence[str] = (), words: int = 1) -> None:
    """Writes aligned columns. Under a header, the first few are `words`, and the others figures."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Column(name, justify="left" if index < words else "right", overflow="fold") for index, name in enumerate(header)
    ]
    columns = columns or [Column(style="bold", overflow="fold"), Column(overflow="fold")]
    table = Table(*columns, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_as_line(cell)) for cell in row))
    # Lines stay whole for grep, unless a person is reading.
    console = Console(width=None if sys.stdout.isatty() else 1 << 16)
    with console.capture() as capture:
        console.print(table)
    lines = "".join(line.rstrip() + "\n" for line in capture.get().splitlines())
    sys.stdout.buffer.write(lines.encode(sys.stdout.encoding, "replace"))


def write_facts(facts: Mapping[str, object]) -> None:
    """Writes a line for each fact that is not None."""
    write_table([(name, str(value)) for name, value in facts.items() if value is not None])


def progress_bar(title: str) -> contextlib.AbstractContextManager[progress.Report | None]:
    """A callback for the bytes done and the total, if stderr is a terminal."""
    return progress.progress_bar(title, in_bytes=True) if sys.stderr.isatty() else contextlib.nullcontext()
