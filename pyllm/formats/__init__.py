"""Finding and reading model files. Whatever the format, the result is a `Checkpoint` in GGUF's conventions."""

from pyllm.formats.checkpoint import Checkpoint, StoredTensor
from pyllm.formats.config import (
    Setting,
    array,
    choice,
    constant,
    flag,
    head_size,
    integer,
    layers_of,
    number,
    of_full_layers,
    read_config,
    sliding_layers,
    switched_windows,
    when,
)
from pyllm.formats.files import read_json, read_text
from pyllm.formats.folder import checked_config, open_folder
from pyllm.formats.gguf import open_gguf
from pyllm.formats.metadata import Metadata
from pyllm.formats.rope import latent_rope_settings, layered_rope_settings, rope_settings
from pyllm.formats.rules import (
    Rule,
    Target,
    alternating,
    applied,
    computed,
    full_precision,
    interleaved,
    negative_exp,
    plus_one,
    reordered,
    reshaped,
    split,
    squeezed,
    transposed,
)
from pyllm.formats.source import resolve
from pyllm.formats.table import DECODER, STACKED_EXPERTS, HuggingFaceTable
from pyllm.formats.tensor_types import BF16, F16, F32, TENSOR_TYPES, TensorType
from pyllm.formats.transforms import with_stacked_experts

__all__ = [
    "BF16",
    "DECODER",
    "F16",
    "F32",
    "STACKED_EXPERTS",
    "TENSOR_TYPES",
    "Checkpoint",
    "HuggingFaceTable",
    "Metadata",
    "Rule",
    "Setting",
    "StoredTensor",
    "Target",
    "TensorType",
    "alternating",
    "applied",
    "array",
    "checked_config",
    "choice",
    "computed",
    "constant",
    "flag",
    "full_precision",
    "head_size",
    "integer",
    "interleaved",
    "latent_rope_settings",
    "layered_rope_settings",
    "layers_of",
    "negative_exp",
    "number",
    "of_full_layers",
    "open_folder",
    "open_gguf",
    "plus_one",
    "read_config",
    "read_json",
    "read_text",
    "reordered",
    "reshaped",
    "resolve",
    "rope_settings",
    "sliding_layers",
    "split",
    "squeezed",
    "switched_windows",
    "transposed",
    "when",
    "with_stacked_experts",
]
