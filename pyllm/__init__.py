"""Run open language models, from GGUF or Hugging Face files, inside a Python process."""

import pkgutil
from typing import TYPE_CHECKING, Any

# Python started in a checkout finds these sources first, and the compiled modules are only in the installed package.
__path__ = pkgutil.extend_path(__path__, __name__)

from pyllm import errors, formats, nn, samplers
from pyllm.engine.adapter import Adapter
from pyllm.engine.context import Context
from pyllm.engine.load import load
from pyllm.engine.model import Model
from pyllm.engine.observer import Activation
from pyllm.engine.placement import Placement
from pyllm.engine.results import Chunk, Completion, Logprob, Usage
from pyllm.errors import Error
from pyllm.locations import get_cmake_dir, get_include, get_library_dir
from pyllm.models import register_architecture
from pyllm.samplers import SamplerChain
from pyllm.text import Tokenizer
from pyllm.text.replies import ToolCall, ToolCallDelta

if TYPE_CHECKING:
    from pyllm.conversion.files import convert, quantize
    from pyllm.conversion.importance import imatrix
    from pyllm.conversion.perplexity import Perplexity, perplexity
    from pyllm.conversion.writing import Written
    from pyllm.formats.imatrix import Imatrix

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

# What running a model does not need is imported on first use.
# Without its colon, a module that cannot be imported would be looked up here again.
_DEFERRED = {
    "Imatrix": "pyllm.formats.imatrix:Imatrix",
    "Perplexity": "pyllm.conversion.perplexity:Perplexity",
    "Written": "pyllm.conversion.writing:Written",
    "cluster": "pyllm.cluster:",
    "compat": "pyllm.compat:",
    "convert": "pyllm.conversion.files:convert",
    "imatrix": "pyllm.conversion.importance:imatrix",
    "perplexity": "pyllm.conversion.perplexity:perplexity",
    "quantize": "pyllm.conversion.files:quantize",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFERRED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_DEFERRED[name])


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
