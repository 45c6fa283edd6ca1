"""What the long jobs share: their progress, their sizes, and the care for their inputs."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from pyllm import arguments
from pyllm.errors import ArgumentError, CancelledError
from pyllm.formats import Checkpoint
from pyllm.formats.files import quoted
from pyllm.formats.gguf import part_names
from pyllm.progress import progress_bar

Progress: TypeAlias = bool | Callable[[int, int], bool | None] | None
"""Whether to draw a bar, which by default a terminal gets. Or a function of what is done and the total, which can
return False to cancel."""

_SIZE = re.compile(r"\s*(\d{1,15}\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


@contextlib.contextmanager
def advancing(progress: Progress, title: str, total: int, *, in_bytes: bool = False) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes how much more is done."""
    if not callable(progress) and progress is not None:
        arguments.flag("progress", progress)
    has_bar = progress is True or (progress is None and sys.stderr is not None and sys.stderr.isatty())
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if callable(report) and (answer := report(done, total)) is not None and not answer:
            raise CancelledError("the progress callback cancelled the work")

    with progress_bar(title, in_bytes=in_bytes) if has_bar else contextlib.nullcontext(progress) as report:
        advance(0)
        yield advance


def byte_count(name: str, value: object) -> int:
    """From a number of bytes, or from text such as "900M" (10^6 each), "1.5G" or "850MiB" (2^20 each)."""
    if isinstance(value, str):
        if not (match := _SIZE.fullmatch(value)):
            raise ArgumentError(f"{name} must be a size such as 900M or 4.5G, not {value!r}")
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        value = round(float(match[1]) * (1024 if match[3] else 1000) ** power)
    return arguments.integer(name, value, 1, 2**62)


def files_of(checkpoint: Checkpoint) -> list[Path]:
    """Those that a model may be read from."""
    if checkpoint.format == "gguf":
        return [checkpoint.path.with_name(name) for name in part_names(checkpoint.path.name)]
    return files_in(checkpoint.path)


def files_in(folder: Path) -> list[Path]:
    return [path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.suffix.lower() != ".gguf"]


def check_output(path: Path, inputs: Iterable[Path], size: int = 0) -> None:
    """Refuses, before the work and not after it, a file that is an input or cannot be written."""
    try:
        folder = Path(os.path.realpath(path)).parent
        if path.is_dir():
            raise ArgumentError(f"the output {quoted(path)} is a folder; name a .gguf file")
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise ArgumentError(f"the output {quoted(path)} is one of the inputs, which are never overwritten")
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ArgumentError(f"cannot write {quoted(path)}: its folder does not exist, or may not be written to")
        if (free := shutil.disk_usage(folder).free) < size:
            raise ArgumentError(f"cannot write {quoted(path)}: it needs {size:,} bytes, and the disk has {free:,} free")
    except OSError as error:
        raise ArgumentError(f"cannot write {quoted(path)}: {error.strerror}") from None
