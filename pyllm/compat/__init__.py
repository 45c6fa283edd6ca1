"""llama-cpp-python's high-level interface, on pyllm. docs/llama-cpp-python.md says what differs."""

from pyllm.compat import constants
from pyllm.compat.chat_formats import Jinja2ChatFormatter, get_chat_completion_handler
from pyllm.compat.grammar import JSON_GBNF, LlamaGrammar
from pyllm.compat.hints import (
    BaseLlamaCache,
    LlamaCache,
    LlamaDiskCache,
    LlamaDraftModel,
    LlamaPromptLookupDecoding,
    LlamaRAMCache,
)
from pyllm.compat.hooks import (
    LogitsProcessor,
    LogitsProcessorList,
    MinTokensLogitsProcessor,
    StoppingCriteria,
    StoppingCriteriaList,
)
from pyllm.compat.llama import Llama
from pyllm.compat.loading import llama_supports_gpu_offload
from pyllm.compat.modules import install
from pyllm.compat.stepping import LlamaState
from pyllm.compat.tokenizer import LlamaTokenizer

__all__ = [
    "JSON_GBNF",
    "BaseLlamaCache",
    "Jinja2ChatFormatter",
    "Llama",
    "LlamaCache",
    "LlamaDiskCache",
    "LlamaDraftModel",
    "LlamaGrammar",
    "LlamaPromptLookupDecoding",
    "LlamaRAMCache",
    "LlamaState",
    "LlamaTokenizer",
    "LogitsProcessor",
    "LogitsProcessorList",
    "MinTokensLogitsProcessor",
    "StoppingCriteria",
    "StoppingCriteriaList",
    "get_chat_completion_handler",
    "install",
    "llama_supports_gpu_offload",
]


def __getattr__(name: str) -> object:
    """The constants that the constructor takes, and the types of requests and results, which are all dicts."""
    if name in constants.VALUES:
        return constants.VALUES[name]
    if name.startswith(("ChatCompletion", "Completion", "Embedding", "CreateC", "CreateEmbedding")):
        return dict
    raise AttributeError(f"pyllm.compat has no {name!r}: it offers the Llama class, and not llama.cpp's C interface")
