"""The files that a long job reads, and the check that it can write its own."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from pyllm.errors import ArgumentError
from pyllm.formats import Checkpoint
from pyllm.formats.files import quoted
from pyllm.formats.gguf import part_names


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
