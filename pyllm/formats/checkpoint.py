"""A model's stored form, which looks the same whichever file format it came from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pyllm.errors import OutOfMemoryError, UnsupportedError
from pyllm.formats.metadata import Metadata
from pyllm.formats.tensor_types import BF16, F16, F32, TensorType


@dataclass(frozen=True)
class Mapped:
    """A tensor's `load` that gives a view of its file. A rule that changes the bytes puts another in its place."""

    view: Callable[[], NDArray[np.uint8]]

    def __call__(self) -> NDArray[np.uint8]:
        return self.view()


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor whose bytes stay on disk until `read` is called. Its shape is in NumPy order."""

    name: str
    type: TensorType
    shape: tuple[int, ...]
    load: Callable[[], NDArray[np.uint8]] = field(repr=False)
    """Produces the bytes, in any shape."""
    release: Callable[[], None] = field(default=lambda: None, repr=False)
    """Drops this tensor's resident pages of the file. Arrays from `read` stay valid, and page in again if used."""

    @staticmethod
    def from_floats(name: str, values: NDArray[np.floating]) -> "StoredTensor":
        """An F32 tensor that holds `values`."""
        return StoredTensor(name, F32, values.shape, lambda: values.astype("<f4", order="C").view(np.uint8))

    @property
    def nbytes(self) -> int:
        """The size of the stored data."""
        return math.prod(self.shape[:-1]) * self.type.row_bytes(self.shape[-1])

    @property
    def is_mapped(self) -> bool:
        """Whether `read` is known to take no memory but pages of the file, which the system can drop."""
        return isinstance(self.load, Mapped)

    def read(self) -> NDArray[np.uint8]:
        """The bytes, C-contiguous and shaped `shape[:-1] + (row_bytes,)`.

        Where possible this is a read-only view of the mapped file, and keeps the mapping alive by itself.
        """
        try:
            return np.ascontiguousarray(self.load()).reshape(*self.shape[:-1], self.type.row_bytes(self.shape[-1]))
        except MemoryError:
            raise OutOfMemoryError(f"no memory for the {self.nbytes:,} bytes of tensor {self.name!r}") from None

    def to_float32(self) -> NDArray[np.float32]:
        """The values of an F32, F16 or BF16 tensor."""
        if self.type == BF16:
            bits: NDArray[np.uint32] = np.left_shift(self.read().view("<u2"), 16, dtype=np.uint32)
            return bits.view(np.float32)
        if self.type in (F16, F32):
            return self.read().view(f"<f{self.type.block_bytes}").astype(np.float32, copy=False)
        raise UnsupportedError(f"tensor {self.name!r} is {self.type}, where F32, F16 or BF16 is needed")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's metadata and tensors, under GGUF's names and conventions. It holds no file open."""

    path: Path
    format: Literal["gguf", "safetensors"]
    metadata: Metadata = field(repr=False)
    tensors: Mapping[str, StoredTensor] = field(repr=False)
    file_bytes: int
    """The size of all the files that hold the tensors."""
    required: Mapping[str, bool] = field(default_factory=dict, repr=False)
    """Shell patterns for optional tensors, with whether a folder's settings call for them."""
    key_types: Mapping[str, np.dtype[Any]] = field(default_factory=dict, repr=False)
    """Those that a GGUF file gives its numbers."""

    @property
    def architecture(self) -> str:
        """The name of the model's family, which is also the prefix of its hyperparameters' keys."""
        return self.metadata.string("general.architecture")

    def typed_values(self) -> dict[str, Any]:
        """The metadata, with each number in the type that its file gave it."""
        values = dict(self.metadata.items())
        for key, kind in self.key_types.items():
            with np.errstate(over="ignore"):
                if (typed := np.array(values[key]).astype(kind)[()]) == values[key] or kind.kind == "f":
                    values[key] = typed
        return values
