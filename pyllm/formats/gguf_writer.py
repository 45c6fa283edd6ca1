"""A writer for GGUF version 3, which holds one tensor at a time and leaves no half file."""

import contextlib
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pyllm.errors import ArgumentError, UnsupportedError
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.files import quoted, replacing
from pyllm.formats.gguf import ARRAY, MAX_DIMENSIONS, SCALARS, STRING

ALIGNMENT = 32

_LONGEST_NAME = 63  # in bytes: llama.cpp's limit for a tensor
_MOST_PARTS = 2**16 - 1
_CODES = {np.dtype(letter): code for code, letter in SCALARS.items()}


@dataclass(frozen=True)
class Part:
    """One file, before it is written."""

    path: Path
    header: bytes
    tensors: Sequence[StoredTensor]

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(padded(tensor.nbytes) for tensor in self.tensors)


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def lay_out(
    path: Path, values: Mapping[str, Any], tensors: Sequence[StoredTensor], split_bytes: int | None = None
) -> list[Part]:
    """The files that would hold a model, each with at most `split_bytes` of tensors, or else a single tensor.

    NumPy values keep their types. Python's numbers become 32 bits wide if they fit, and unsigned unless negative.
    """
    values = {
        key: value for key, value in values.items() if key != "general.alignment" and not key.startswith("split.")
    }
    groups: list[list[StoredTensor]] = [[]]
    size = 0
    for tensor in tensors:
        if split_bytes and groups[-1] and size + tensor.nbytes > split_bytes:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += padded(tensor.nbytes)
    if len(groups) == 1:
        return [Part(path, _header(values, tensors), tensors)]
    if len(groups) > _MOST_PARTS:
        raise ArgumentError(f"a model can have {_MOST_PARTS} parts, and that size would make {len(groups)}")

    parts, stem = [], path.stem if path.suffix.lower() == ".gguf" else path.name
    for index, group in enumerate(groups):
        split = {
            "split.no": np.uint16(index),
            "split.count": np.uint16(len(groups)),
            "split.tensors.count": np.int32(len(tensors)),
        }
        name = f"{stem}-{index + 1:05}-of-{len(groups):05}.gguf"
        parts.append(Part(path.with_name(name), _header(split if index else values | split, group), group))
    return parts


def write_parts(parts: Sequence[Part]) -> None:
    """No file gets its name before all of them are on the disk."""
    try:
        with contextlib.ExitStack() as stack:
            for part in parts:
                _write(stack.enter_context(replacing(part.path)), part)
    except OSError as error:
        raise ArgumentError(f"cannot write {quoted(parts[0].path)}: {error.strerror}") from None


def _write(file: BinaryIO, part: Part) -> None:
    file.write(part.header)
    for tensor in part.tensors:
        file.write(tensor.read().reshape(-1).data)
        file.write(bytes(-tensor.nbytes % ALIGNMENT))
        tensor.release()
    file.flush()
    os.fsync(file.fileno())
    file.close()  # There may be more parts than the process can have open.


def _header(values: Mapping[str, Any], tensors: Sequence[StoredTensor]) -> bytes:
    pieces = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(values))]
    for key, value in values.items():
        code, data = _encoded(key, value)
        pieces += [_string(key), struct.pack("<I", code), data]
    pieces += _entries(tensors)
    header = b"".join(pieces)
    return header.ljust(padded(len(header)), b"\0")


def _entries(tensors: Sequence[StoredTensor]) -> Iterator[bytes]:
    offset = 0
    for tensor in tensors:
        name, rank = _string(tensor.name), len(tensor.shape)
        if len(name) - 8 > _LONGEST_NAME or rank > MAX_DIMENSIONS:
            raise UnsupportedError(
                f"GGUF cannot hold tensor {tensor.name!r}: its name is too long, or its rank too high"
            )
        yield name + struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), tensor.type.code, offset)
        offset += padded(tensor.nbytes)


def _string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _encoded(key: str, value: Any) -> tuple[int, bytes]:
    """A value's type and its bytes."""
    if isinstance(value, str):
        return STRING, _string(value)
    if isinstance(value, Sequence) and not (value and isinstance(value[0], int | float | np.generic)):
        items = [_encoded(key, item) for item in value]
        if len(codes := {code for code, _ in items} or {STRING}) == 1:
            return ARRAY, struct.pack("<IQ", *codes, len(items)) + b"".join(data for _, data in items)
    elif (array := _typed(value)).dtype in _CODES and array.ndim <= 1:
        code, data = _CODES[array.dtype], array.astype(array.dtype.newbyteorder("<")).tobytes()
        return (ARRAY, struct.pack("<IQ", code, len(array)) + data) if array.ndim else (code, data)
    raise UnsupportedError(f"GGUF cannot hold the value of {key!r}")


def _typed(value: Any) -> np.ndarray[Any, Any]:
    array = np.asarray(value)
    if isinstance(value, np.generic | np.ndarray) or array.dtype.kind not in "if":
        return array
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    # llama.cpp reads most lists as signed, and most single numbers as unsigned.
    widths = [np.int32, np.uint32] if array.ndim else [np.uint32, np.int32]
    return array.astype(next((kind for kind in widths if np.array_equal(array.astype(kind), array)), np.int64))
