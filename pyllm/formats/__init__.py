"""Finding and reading model files. Whatever the format, the result is a `Checkpoint` in GGUF's conventions."""

from pyllm.formats.checkpoint import Checkpoint, StoredTensor
from pyllm.formats.config import integer, number, read_config
from pyllm.formats.files import read_json, read_text
from pyllm.formats.folder import checked_config, open_folder
from pyllm.formats.gguf import open_gguf
from pyllm.formats.metadata import Metadata
from pyllm.formats.source import resolve
from pyllm.formats.table import DECODER, HuggingFaceTable
from pyllm.formats.tensor_types import BF16, F16, F32, TENSOR_TYPES, TensorType
from pyllm.formats.transforms import full_precision, interleaved, split, with_stacked_experts

__all__ = [
    "BF16",
    "DECODER",
    "F16",
    "F32",
    "TENSOR_TYPES",
    "Checkpoint",
    "HuggingFaceTable",
    "Metadata",
    "StoredTensor",
    "TensorType",
    "checked_config",
    "full_precision",
    "integer",
    "interleaved",
    "number",
    "open_folder",
    "open_gguf",
    "read_config",
    "read_json",
    "read_text",
    "resolve",
    "split",
    "with_stacked_experts",
]
