"""The objects with which programs ask for more speed. pyllm has its own ways, and results do not depend on them."""

from dataclasses import dataclass


class BaseLlamaCache:
    """Accepted by `Llama.set_cache`, and left empty: the model keeps the prefixes of its requests in any case."""


@dataclass
class LlamaRAMCache(BaseLlamaCache):
    """See `BaseLlamaCache`."""

    capacity_bytes: int = 2 << 30


@dataclass
class LlamaDiskCache(BaseLlamaCache):
    """Nothing is written to the folder. To keep a prompt for another process, pickle `Llama.save_state()`."""

    cache_dir: str = ".cache/llama_cache"
    capacity_bytes: int = 2 << 30


LlamaCache = LlamaRAMCache


class LlamaDraftModel:
    """The base of a program's own guessers, which are accepted and never called."""


@dataclass
class LlamaPromptLookupDecoding(LlamaDraftModel):
    """As `draft_model`, it turns on speculation from repeats in the text, with up to `num_pred_tokens` guesses."""

    max_ngram_size: int = 2
    num_pred_tokens: int = 10
