"""Importance matrices: how large the inputs of each matrix's columns are, in llama.cpp's two file formats."""

import hashlib
import io
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllm import arguments
from pyllm.errors import ModelFileError
from pyllm.formats.adapter import MERGED
from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.files import StrPath, opened, quoted, wrong_content
from pyllm.formats.gguf import MAX_ENTRIES, MAX_NAME_BYTES, open_gguf
from pyllm.formats.gguf_writer import lay_out, write_parts

_SUMS, _COUNTS = ".in_sum2", ".counts"


class Inputs(NamedTuple):
    """What went into a matrix, or into each of a stack."""

    squares: NDArray[np.float32]
    """Summed, as [matrices, columns]. The legacy format has one row of them all."""
    counts: NDArray[np.float32]
    """How many vectors each matrix got."""


@dataclass(frozen=True, eq=False)
class Imatrix:
    """The inputs of a model's matrices over some text, by tensor name. `pyllm.imatrix` collects them."""

    entries: Mapping[str, Inputs] = field(repr=False)
    datasets: Sequence[str] = ()
    chunk_count: int = 0
    chunk_size: int = 0
    name: str = ""
    """That of its file, if it was read from one."""

    @staticmethod
    def load(path: StrPath) -> "Imatrix":
        """Read a file in GGUF or in llama.cpp's earlier format."""
        path = arguments.file_path("an importance matrix", path)
        with opened(path) as file:
            is_gguf = file.peek(4).startswith(b"GGUF")
            result = _read_gguf(path) if is_gguf else _read_legacy(path, file)
        for name, inputs in result.entries.items():
            if not all(np.isfinite(part).all() and (part >= 0).all() for part in inputs):
                raise ModelFileError(f"{quoted(path)} has a negative number, a NaN or an infinity for {name!r}")
        return result

    def save(self, path: StrPath) -> None:
        """Write it as GGUF."""
        values = {
            "general.type": "imatrix",
            "imatrix.datasets": list(self.datasets),
            "imatrix.chunk_count": self.chunk_count,
            "imatrix.chunk_size": self.chunk_size,
        }
        tensors = [
            StoredTensor.from_floats(name + suffix, data)
            for name, (squares, counts) in sorted(self.entries.items())
            for suffix, data in [(_SUMS, squares), (_COUNTS, counts[:, None])]
        ]
        write_parts(lay_out(arguments.file_path("save", path), values, tensors))

    @property
    def unreached(self) -> dict[str, list[int]]:
        """For each stack that has any, the experts that no token went to."""
        missed = {name: np.flatnonzero(inputs.counts == 0).tolist() for name, inputs in self.entries.items()}
        return {name: experts for name, experts in missed.items() if experts}

    def _importance(self, tensor: StoredTensor) -> NDArray[np.float32] | None:
        """The mean squares, as [matrices, columns]."""
        if (name := next((each for each in same_inputs(tensor.name) if each in self.entries), None)) is None:
            return None
        squares, counts = self.entries[name]
        shape = int(np.prod(tensor.shape[:-2])), tensor.shape[-1]
        if squares.shape not in (shape, (1, shape[0] * shape[1])):
            raise ModelFileError(
                f"the importance matrix was made for another model: it has {list(squares.shape)} numbers for tensor "
                f"{tensor.name!r}, which needs {list(shape)}"
            )
        means: NDArray[np.float32] = (squares / np.maximum(counts, 1)[:, None]).astype(np.float32).reshape(shape)
        return means

    def _record(self) -> dict[str, Any]:
        """The keys by which a quantized file says what made it."""
        digest = hashlib.sha256()
        for name, inputs in sorted(self.entries.items()):
            digest.update(b"".join([name.encode(errors="surrogateescape"), *(part.tobytes() for part in inputs)]))
        values = {
            "file": self.name,
            "dataset": ", ".join(self.datasets),
            "entries_count": len(self.entries),
            "chunks_count": self.chunk_count,
            "sha256": digest.hexdigest(),
        }
        return {f"quantize.imatrix.{key}": value for key, value in values.items() if value}


def same_inputs(name: str) -> list[str]:
    """A matrix, and those that other files hold it merged with or cut into."""
    prefix, dot, stem = name.removesuffix(".weight").rpartition(".")
    parts = MERGED[stem][0] if stem in MERGED else ()
    wholes = [whole for whole, (members, _) in MERGED.items() if stem in members]
    return [name, *(f"{prefix}{dot}{other}.weight" for other in (*parts, *wholes))]


def _read_gguf(path: Path) -> Imatrix:
    checkpoint = open_gguf(path, mmap=False)
    keys, tensors, entries = checkpoint.metadata.scoped("imatrix."), checkpoint.tensors, {}
    for name in (name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)):
        sums, counts = tensors[name + _SUMS], tensors.get(name + _COUNTS)
        squares = sums.to_float32().reshape(-1, sums.shape[-1]) if sums.nbytes else np.empty((0, 0), np.float32)
        # The heads of a stack share one count.
        if counts is None or not squares.size or np.prod(counts.shape) not in (1, len(squares)):
            raise ModelFileError(f"{quoted(path)} is damaged: the sums and the counts of {name!r} do not go together")
        entries[name] = Inputs(squares, np.resize(counts.to_float32(), len(squares)))
    if not entries:
        raise ModelFileError(f"{quoted(path)} is not an importance matrix: it has no tensor that ends in {_SUMS!r}")
    sizes = (max(keys.integer(key, 0), 0) for key in ("chunk_count", "chunk_size"))
    return Imatrix(entries, keys.strings("datasets", []), next(sizes), next(sizes), path.name)


def _read_legacy(path: Path, file: io.BufferedReader) -> Imatrix:
    """A count, then each entry's name, number of calls and floats. The chunks and the text's name may follow."""
    start, size = file.peek(64)[:64], path.stat().st_size

    def take(count: int) -> bytes:
        if not 0 <= count <= size - file.tell():
            raise wrong_content(path, start, "is not an importance matrix, or is cut short")
        return file.read(count)

    def number() -> int:
        return int(struct.unpack("<i", take(4))[0])

    def text() -> str:
        if (length := number()) > MAX_NAME_BYTES:
            raise wrong_content(path, start, f"is not an importance matrix, or has a name of {length:,} bytes")
        return take(length).decode("utf-8", "surrogateescape")

    entries = {}
    if (count := number()) > MAX_ENTRIES:
        cause = f"is not an importance matrix, or has more than the limit of {MAX_ENTRIES:,} entries"
        raise wrong_content(path, start, cause)
    for _ in range(count):
        name, calls = text(), number()
        if name in entries:
            raise wrong_content(path, start, f"is not an importance matrix, or has two entries named {name!r}")
        entries[name] = Inputs(np.frombuffer(take(4 * number()), "<f4")[None], np.full(1, max(calls, 1), np.float32))
    if not entries:
        raise wrong_content(path, start, "is not an importance matrix")
    chunks, dataset = (number(), text()) if file.tell() < size else (0, "")
    return Imatrix(entries, [dataset] if dataset else [], max(chunks, 0), name=path.name)
