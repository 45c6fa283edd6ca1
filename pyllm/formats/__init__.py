"""Finding and reading model files. Whatever the format, the result is a `Checkpoint` in GGUF's conventions."""

from pyllm.formats.checkpoint import Checkpoint, StoredTensor
from pyllm.formats.files import read_json, read_text
from pyllm.formats.gguf import open_gguf
from pyllm.formats.metadata import Metadata
from pyllm.formats.source import resolve
from pyllm.formats.tensor_types import BF16, F16, F32, TENSOR_TYPES, TensorType

__all__ = [
    "BF16",
    "F16",
    "F32",
    "TENSOR_TYPES",
    "Checkpoint",
    "Metadata",
    "StoredTensor",
    "TensorType",
    "open_gguf",
    "read_json",
    "read_text",
    "resolve",
]
