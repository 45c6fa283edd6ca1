"""The container of a saved sequence: a preamble, a header in JSON and a body. docs/states.md describes it."""

import hashlib
import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import StateFileError
from pyllm.formats.files import is_too_much_json

VERSION = 1

_MAGIC = b"PYLLMSEQ"
_FIELDS = struct.Struct("<8sIIQI")  # The magic, the version, the sizes of the header and the body, and their checksum.
_PREAMBLE_BYTES = _FIELDS.size + 4  # With a checksum of its own.
_LARGEST_HEADER = 64 << 20
_PIECE_BYTES = 1 << 20
_SAMPLE_BYTES = 2048


def fingerprint(*arrays: NDArray[Any]) -> str:
    """Tells weights apart by two samples of each array. Hashing all of a model would take longer than loading it."""
    digest = hashlib.blake2b(digest_size=8)
    for array in arrays:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        last = max(len(data) - _SAMPLE_BYTES, 0)
        for start in (last // 3, 2 * last // 3):
            digest.update(data[start : start + _SAMPLE_BYTES].tobytes())
    return digest.hexdigest()


class StateWriter:
    """Writes the header at once, then any pieces of the body, and the preamble last."""

    def __init__(self, file: BinaryIO, header: Mapping[str, Any]) -> None:
        self._file, self._checksum = file, 0
        file.write(bytes(_PREAMBLE_BYTES))
        self.write(text := json.dumps(header, separators=(",", ":")).encode())
        self._header_bytes = len(text)

    def write(self, piece: bytes) -> None:
        self._checksum = zlib.crc32(piece, self._checksum)
        self._file.write(piece)

    def finish(self) -> None:
        body_bytes = self._file.tell() - _PREAMBLE_BYTES - self._header_bytes
        fields = _FIELDS.pack(_MAGIC, VERSION, self._header_bytes, body_bytes, self._checksum)
        self._file.seek(0)
        self._file.write(fields + zlib.crc32(fields).to_bytes(4, "little"))


class StateReader:
    """Checks all of a state before any of it is used. `name` is for errors."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        header_bytes, self._left, expected = self._preamble()
        if header_bytes > _LARGEST_HEADER:
            raise self.refusal(
                f"is damaged: its header has {header_bytes:,} bytes, and the limit is {_LARGEST_HEADER:,}"
            )
        checksum = 0
        while piece := file.read(_PIECE_BYTES):
            checksum = zlib.crc32(piece, checksum)
        if checksum != expected:
            raise self.refusal("is corrupted: its checksum does not match")
        file.seek(_PREAMBLE_BYTES)
        try:
            text = file.read(header_bytes).decode()
            header = None if is_too_much_json(text) else json.loads(text)
        except (ValueError, RecursionError):
            header = None
        if not isinstance(header, dict):
            raise self.refusal("is damaged: its header is no JSON object")
        self.header: dict[str, Any] = header

    def read(self, size: int) -> bytes:
        if size > self._left:
            raise self.refusal("is damaged: it holds less than its header calls for")
        self._left -= size
        return self._file.read(size)

    def finish(self) -> None:
        if self._left:
            raise self.refusal("is damaged: it holds more than its header calls for")

    def refusal(self, cause: str) -> StateFileError:
        return StateFileError(f"{self._name} {cause}")

    def _preamble(self) -> tuple[int, int, int]:
        size = self._file.seek(0, 2)
        self._file.seek(0)
        preamble = self._file.read(_PREAMBLE_BYTES)
        if not _MAGIC.startswith(preamble[: len(_MAGIC)]):
            raise self.refusal("is not a sequence that pyllm saved")
        if len(preamble) < _PREAMBLE_BYTES:
            raise self.refusal(f"is cut short: it has only {size} bytes")
        if zlib.crc32(preamble[: _FIELDS.size]) != int.from_bytes(preamble[_FIELDS.size :], "little"):
            raise self.refusal("is corrupted: the checksum of its preamble does not match")
        _, version, header_bytes, body_bytes, checksum = _FIELDS.unpack_from(preamble)
        if version != VERSION:
            raise self.refusal(f"has format version {version}, and this pyllm reads {VERSION}; a newer one wrote it")
        if size != (whole := _PREAMBLE_BYTES + header_bytes + body_bytes):
            problem = "is cut short" if size < whole else "has something appended"
            raise self.refusal(f"{problem}: it has {size:,} bytes, and should have {whole:,}")
        return header_bytes, body_bytes, checksum
