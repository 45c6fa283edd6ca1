"""A reader for GGUF versions 2 and 3."""

import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from pyllm.errors import ModelFileError, UnsupportedError
from pyllm.formats.checkpoint import Checkpoint
from pyllm.formats.files import StrPath, opened, quoted, wrong_content
from pyllm.formats.metadata import Metadata
from pyllm.formats.tensor_file import TensorEntry, TensorFile
from pyllm.formats.tensor_types import TENSOR_TYPES, foreign_type

SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

# The largest vocabularies make headers of about 16 MB.
MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 1 << 18
MAX_STRINGS = 1 << 23
MAX_NUMBERS = 1 << 24
MAX_NAME_BYTES = 65_535  # The format's own limit for a key.
MAX_DIMENSIONS = 4
MAX_NESTING = 8

SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
_unpack_length = struct.Struct("<Q").unpack_from


def open_gguf(path: StrPath, *, mmap: bool = True, tensors: bool = True) -> Checkpoint:
    """Opens a GGUF file, or a split one given any of its parts.

    With `mmap=False`, tensors are read into memory of their own. With `tensors=False`, only the metadata is read, and
    the rest of the file need not exist.
    """
    given = _open_part(Path(path), mmap, tensors)
    count = given.metadata.integer("split.count", 1)
    if count <= 1:
        return given
    if not (suffix := SPLIT_SUFFIX.search(given.path.name)) or int(suffix[2]) != count:
        raise ModelFileError(
            f"{quoted(path)} is one of {count} parts, whose names must end like '-00001-of-{count:05}.gguf'"
        )

    parts, total = [], 0
    for index, name in enumerate(part_names(given.path.name, count if tensors else 1)):
        sibling = given.path.with_name(name)
        if not sibling.exists():
            raise ModelFileError(f"part {index + 1} of {count} is missing: {quoted(sibling)}")
        part = given if sibling == given.path else _open_part(sibling, mmap, tensors)
        if (part.metadata.integer("split.no"), part.metadata.integer("split.count")) != (index, count):
            raise ModelFileError(f"{quoted(sibling)} is named as part {index + 1} of {count}, but holds another part")
        parts.append(part)
        if (total := total + len(part.tensors)) > MAX_ENTRIES:
            raise ModelFileError(f"the parts of {quoted(path)} hold more than the limit of {MAX_ENTRIES:,} tensors")

    first, merged = parts[0], dict(parts[0].tensors)
    for part in parts[1:]:
        if repeated := [name for name in part.tensors if name in merged]:
            raise ModelFileError(f"{quoted(part.path)} repeats the tensor {min(repeated)!r} of an earlier part")
        merged |= part.tensors
    if tensors and len(merged) != (expected := first.metadata.integer("split.tensors.count", len(merged))):
        raise ModelFileError(f"the parts of {quoted(first.path)} hold {len(merged)} tensors, not {expected}")
    return replace(first, tensors=merged, file_bytes=sum(part.file_bytes for part in parts))


def part_names(name: str, most: int = 99_999) -> list[str]:
    """The names of all parts of a split file, given any of them. A file that is not split is its own only part."""
    if not (suffix := SPLIT_SUFFIX.search(name)) or not int(suffix[2]):
        return [name]
    numbers = range(1, min(int(suffix[2]), most) + 1)
    return [f"{name[: suffix.start(1)]}{number:05}{name[suffix.end(1) :]}" for number in numbers]


def leading_architecture(start: bytes) -> str | None:
    """The architecture of the file that starts with these bytes, if that is its first key, as writers have it."""
    key = b"general.architecture"
    before_value = struct.pack(f"<Q{len(key)}sI", len(key), key, STRING)
    value = 24 + len(before_value) + 8
    if not start.startswith(b"GGUF") or not start.startswith(before_value, 24) or len(start) < value:
        return None
    end = value + _unpack_length(start, value - 8)[0]
    return start[value:end].decode("utf-8", "surrogateescape") if end <= len(start) else None


def _open_part(path: Path, mapped: bool, with_tensors: bool) -> Checkpoint:
    with opened(path) as stream:
        _check_signature(path, stream.read(64))
        file = TensorFile(path, stream, mapped=mapped)
        header = _Header(file, stream)
        tensor_count, key_count = header.count("tensors"), header.count("keys")
        metadata = Metadata(header.keys_and_values(key_count), quoted(path))
        entries = [header.tensor_entry() for _ in range(tensor_count if with_tensors else 0)]

    alignment = metadata.integer("general.alignment", 32)
    if alignment <= 0 or alignment.bit_count() != 1:
        raise metadata.invalid("general.alignment", "a power of two")
    for entry in entries:
        if entry.offset % alignment:
            raise file.error(f"tensor {entry.name!r} is not aligned to {alignment} bytes")
    data_start = header.position + -header.position % alignment
    return Checkpoint(path, "gguf", metadata, file.tensors(entries, data_start), file.size, key_types=header.key_types)


def _check_signature(path: Path, start: bytes) -> None:
    if not start.startswith(b"GGUF"):
        if start[8:10] == b'{"':
            raise ModelFileError(f"{quoted(path)} is a safetensors file, not GGUF; load the folder that holds it")
        is_text = re.fullmatch(rb"[^\0-\x08\x0e-\x1f]*|(\xff\xfe|\xfe\xff).*", start, re.DOTALL)
        kind = "a text file, not" if is_text else "not"
        raise wrong_content(path, start, f"is {kind} a GGUF file: it starts with {start[:16]!r}")
    version = int.from_bytes(start[4:8], "little")
    if len(start) < 8 or version in (2, 3):
        return
    if int.from_bytes(start[4:8], "big") in (1, 2, 3):
        raise UnsupportedError(f"{quoted(path)} is a big-endian GGUF file; only little-endian files can be read")
    raise UnsupportedError(f"{quoted(path)} is GGUF version {version}; only versions 2 and 3 can be read")


class _Header:
    """A cursor over the header. The header's size is not recorded, so it is read as the cursor advances."""

    def __init__(self, file: TensorFile, stream: BufferedReader) -> None:
        stream.seek(0)
        self._file = file
        self._stream = stream
        self._data = bytearray()
        self.key_types: dict[str, np.dtype[Any]] = {}
        self._counts: Counter[str] = Counter()
        self.position = 8  # past the signature and the version

    def count(self, what: str) -> int:
        count: int = self._scalar("Q")
        if count > MAX_ENTRIES:
            raise self._file.error(f"it claims to have {count:,} {what}, and the limit is {MAX_ENTRIES:,}")
        return count

    def keys_and_values(self, count: int) -> dict[str, Any]:
        values = {}
        for _ in range(count):
            key = self._name()
            if key in values:
                raise self._file.error(f"the key {key!r} appears twice")
            values[key] = self._value(key, code := self._scalar("I"))
            if code in SCALARS:
                self.key_types[key] = np.dtype(SCALARS[code])
        return values

    def tensor_entry(self) -> TensorEntry:
        name, rank = self._name(), self._scalar("I")
        if rank > MAX_DIMENSIONS:
            raise self._file.error(f"tensor {name!r} claims to have {rank} dimensions")
        *dimensions, code, offset = struct.unpack(f"<{rank}QIQ", self._take(8 * rank + 12))
        if code not in TENSOR_TYPES:
            raise UnsupportedError(
                f"tensor {name!r} of {quoted(self._file.path)} has the {foreign_type(code)} (id {code}); "
                "use another quantization"
            )
        return TensorEntry(name, TENSOR_TYPES[code], tuple(reversed(dimensions)), offset)

    def _value(self, key: str, code: int, depth: int = 0) -> Any:
        if code in SCALARS:
            return self._scalar(SCALARS[code])
        if code == STRING:
            return self._string()
        if code != ARRAY:
            raise self._file.error(f"the key {key!r} has the unknown value type {code}")
        code, count = self._scalar("I"), self._scalar("Q")
        if code in SCALARS:
            self._add(count, "numbers", MAX_NUMBERS)
            element = np.dtype("<" + SCALARS[code])
            return np.frombuffer(self._take(count * element.itemsize), element)
        if code == STRING:
            self._add(count, "strings", MAX_STRINGS)
            return self._strings(count)
        if depth == MAX_NESTING:
            raise self._file.error(f"the key {key!r} holds too many nested arrays: the limit is {MAX_NESTING} levels")
        self._add(count, "nested arrays", MAX_ENTRIES)
        return tuple(self._value(key, code, depth + 1) for _ in range(count))

    def _add(self, count: int, what: str, limit: int) -> None:
        """Each of these takes far more memory than its few bytes in the file."""
        self._counts[what] += count
        if self._counts[what] > limit:
            raise self._file.error(
                f"its arrays claim to hold {self._counts[what]:,} {what}, and the limit is {limit:,}"
            )

    def _name(self) -> str:
        if (size := self._scalar("Q")) > MAX_NAME_BYTES:
            raise self._file.error(f"it claims to have a name of {size:,} bytes, and the limit is {MAX_NAME_BYTES:,}")
        return self._take(size).decode("utf-8", "surrogateescape")

    def _scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]

    def _string(self) -> str:
        return self._take(self._scalar("Q")).decode("utf-8", "surrogateescape")

    def _strings(self, count: int) -> "_Strings":
        # Nearly all of the time to open a file goes here, so this loop only hops from one length to the next.
        data, end = self._data, self.position
        self._need(end + 8 * count)
        for _ in range(count):
            try:
                end += 8 + _unpack_length(data, end)[0]
            except (struct.error, OverflowError):
                self._need(end + 8)
                end += 8 + _unpack_length(data, end)[0]
        return _Strings(self._take(end - self.position), count)

    def _take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        self._need(self.position)
        return bytes(memoryview(self._data)[start : self.position])

    def _need(self, end: int) -> None:
        if end <= len(self._data):
            return
        if end > MAX_HEADER_BYTES:
            raise self._file.error(f"its header claims {end:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        if end <= self._file.size:
            self._data += self._stream.read(end - len(self._data) + (1 << 18))
        if end > len(self._data):
            raise self._file.cut_short("its header", end)


class _Strings(Sequence[str]):
    """An array of strings that is decoded when first used."""

    def __init__(self, data: bytes, count: int) -> None:
        self._data = data
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._decoded[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._decoded)

    def __repr__(self) -> str:
        return f"<{self._count} strings>"

    @cached_property
    def _decoded(self) -> list[str]:
        data, end, strings = self._data, 0, []
        for _ in range(self._count):
            start = end + 8
            end = start + _unpack_length(data, end)[0]
            strings.append(data[start:end].decode("utf-8", "surrogateescape"))
        return strings
