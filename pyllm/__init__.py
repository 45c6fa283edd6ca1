"""Run open language models, from GGUF or Hugging Face files, inside a Python process."""

import importlib
import pkgutil
from types import ModuleType

# Python started in a checkout finds these sources first, and the compiled modules are only in the installed package.
__path__ = pkgutil.extend_path(__path__, __name__)

from pyllm import errors, formats, nn, samplers
from pyllm.conversion.files import convert, quantize
from pyllm.conversion.importance import imatrix
from pyllm.conversion.perplexity import Perplexity, perplexity
from pyllm.conversion.writing import Written
from pyllm.engine.adapter import Adapter
from pyllm.engine.context import Context
from pyllm.engine.load import load
from pyllm.engine.model import Model
from pyllm.engine.observer import Activation
from pyllm.engine.placement import Placement
from pyllm.engine.results import Chunk, Completion, Logprob, Usage
from pyllm.errors import Error
from pyllm.formats.imatrix import Imatrix
from pyllm.locations import get_cmake_dir, get_include, get_library_dir
from pyllm.models import register_architecture
from pyllm.samplers import SamplerChain
from pyllm.text import Tokenizer
from pyllm.text.replies import ToolCall, ToolCallDelta

__all__ = [
    "Activation",
    "Adapter",
    "Chunk",
    "Completion",
    "Context",
    "Error",
    "Imatrix",
    "Logprob",
    "Model",
    "Perplexity",
    "Placement",
    "SamplerChain",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "Written",
    "convert",
    "errors",
    "formats",
    "get_cmake_dir",
    "get_include",
    "get_library_dir",
    "imatrix",
    "load",
    "nn",
    "perplexity",
    "quantize",
    "register_architecture",
    "samplers",
]


def __getattr__(name: str) -> ModuleType:
    """The parts that few programs need are imported on first use."""
    if name in ("cluster", "compat"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
