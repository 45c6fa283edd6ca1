"""The data section of a GGUF or safetensors file."""

import errno
import math
import mmap
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import ModelFileError, OutOfMemoryError
from pyllm.formats.checkpoint import Mapped, StoredTensor
from pyllm.formats.files import opened, quoted
from pyllm.formats.tensor_types import TensorType


class TensorEntry(NamedTuple):
    """What a header claims about a tensor. The offset counts from the start of the data section."""

    name: str
    type: TensorType
    shape: tuple[int, ...]
    offset: int


class TensorFile:
    """A file of tensors. It is mapped, and so open, only while an array refers to it."""

    def __init__(self, path: Path, file: BufferedReader, *, mapped: bool) -> None:
        self.path = path.absolute()
        self._status = os.fstat(file.fileno())
        self.size = self._status.st_size
        self._mapped = mapped
        self._mapping: weakref.ref[mmap.mmap] | None = None

    def error(self, cause: str) -> ModelFileError:
        """The exception for damage to this file."""
        return ModelFileError(f"{quoted(self.path)} is damaged: {cause}")

    def cut_short(self, part: str, end: int) -> ModelFileError:
        """The exception for a `part` that ends beyond the file."""
        return ModelFileError(
            f"{quoted(self.path)} is cut short, perhaps by an unfinished download: "
            f"it has {self.size:,} bytes, and {part} needs {end:,}"
        )

    def tensors(self, entries: Iterable[TensorEntry], data_start: int) -> dict[str, StoredTensor]:
        """The tensors that `entries` describe, once each is known to have its own bytes within the file."""
        tensors: dict[str, StoredTensor] = {}
        spans = []
        for name, element, shape, offset in entries:
            shape = shape or (1,)
            if name in tensors:
                raise self.error(f"two tensors are named {name!r}")
            # NumPy's limit applies to the other dimensions of an empty tensor too.
            if shape[-1] % element.block_size or math.prod(filter(None, shape)) >= 2**59:
                raise self.error(f"tensor {name!r} has the shape {shape}, which {element} cannot have")
            size = math.prod(shape[:-1]) * element.row_bytes(shape[-1])
            start = data_start + offset if size else 0  # Nothing checks the offset of an empty tensor.
            # Nothing obliges a safetensors file to align its elements, and the core needs them aligned.
            mapped = self._mapped and size > 0 and start % math.gcd(element.block_bytes, 8) == 0
            load, release = partial(self._read, start, size, mapped), partial(self._release, start, size)
            tensors[name] = StoredTensor(name, element, shape, Mapped(load) if mapped else load, release)
            if size:
                spans.append((start, start + size, name))
        end, previous = 0, ""
        for start, next_end, name in sorted(spans):
            if start < end:
                raise self.error(f"tensors {previous!r} and {name!r} overlap")
            end, previous = next_end, name
        if end > self.size:
            raise self.cut_short("its tensor data", end)
        return tensors

    def _read(self, start: int, size: int, mapped: bool) -> NDArray[np.uint8]:
        with opened(self.path) as file:
            # Touching a mapping beyond the end of a file that has shrunk would kill the process.
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
                raise ModelFileError(f"{quoted(self.path)} has changed since it was opened")
            if mapped:
                return np.frombuffer(self._map(file), np.uint8, size, start)
            data = np.empty(size, np.uint8)
            file.seek(start)
            if file.readinto(data.data) != size:
                raise self.cut_short("its tensor data", start + size)
            return data

    def _map(self, file: BufferedReader) -> mmap.mmap:
        mapping = self._mapping() if self._mapping else None
        if mapping is None:
            try:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                kind = OutOfMemoryError if error.errno == errno.ENOMEM else ModelFileError
                raise kind(f"cannot map {quoted(self.path)}: {error.strerror}; try mmap=False") from None
            self._mapping = weakref.ref(mapping)
        return mapping

    def _release(self, start: int, size: int) -> None:
        mapping = self._mapping() if self._mapping else None
        if mapping is not None and size and hasattr(mmap, "MADV_DONTNEED"):
            lead = start % mmap.PAGESIZE
            # It is only advice, and locked pages refuse it.
            with suppress(OSError):
                mapping.madvise(mmap.MADV_DONTNEED, start - lead, lead + size)
