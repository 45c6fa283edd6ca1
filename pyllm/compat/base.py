"""What all the calls of a `Llama` share: its model, its vocabulary and its seeds."""

import os
import random
import secrets
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

import pyllm
from pyllm import arguments, formats
from pyllm.compat.constants import DEFAULT_SEED
from pyllm.compat.forms import listed, rounded_up
from pyllm.compat.hints import LlamaDraftModel, LlamaPromptLookupDecoding
from pyllm.compat.memory import Memory
from pyllm.compat.tokenizer import LlamaTokenizer
from pyllm.errors import StateError


class Base:
    """A part of `Llama`."""

    model_path: str
    last_n_tokens_size: int
    draft_model: LlamaDraftModel | None
    _seed: int

    def __init__(self, tokenizer: pyllm.Tokenizer, metadata: formats.Metadata, memory: Memory | None) -> None:
        self._tokenizer, self._loaded = tokenizer, memory
        self._keys = metadata.scoped(metadata.string("general.architecture", "") + ".")
        self.metadata = {key: text for key, value in metadata.items() if (text := _as_text(value)) is not None}
        """The model's keys with their values as text, and without those that are lists."""
        self.tokenizer_ = LlamaTokenizer(self)

    def n_ctx(self) -> int:
        """The most tokens that a prompt and its completion can have together."""
        return self._loaded.model.n_ctx if self._loaded else self._keys.integer("context_length", 0)

    def n_embd(self) -> int:
        """The width of the model."""
        return self._keys.integer("embedding_length", 0)

    def n_vocab(self) -> int:
        """The number of logits for each token."""
        return self._loaded.model.vocab_size if self._loaded else self._tokenizer.vocab_size

    def token_bos(self) -> int:
        """The beginning-of-sequence token, or -1."""
        return -1 if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def token_eos(self) -> int:
        """The end-of-sequence token, or -1."""
        return -1 if self._tokenizer.eos_id is None else self._tokenizer.eos_id

    def token_nl(self) -> int:
        """The token of a line break, or -1."""
        return (self._tokenizer.encode("\n") or [-1])[-1]

    def tokenizer(self) -> LlamaTokenizer:
        """The tokenizer, which also works on strings."""
        return self.tokenizer_

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        """The ids of UTF-8 text. `add_bos` adds what the model wants around it; `special` parses control strings."""
        return self.tokenizer_.tokenize(text, add_bos, special)

    def detokenize(
        self, tokens: Iterable[int], prev_tokens: Iterable[int] | None = None, special: bool = False
    ) -> bytes:
        """The bytes of some ids, with those of control tokens if `special`."""
        return self.tokenizer_.detokenize(tokens, prev_tokens, special)

    def set_seed(self, seed: int) -> None:
        """Fix the seeds of the calls to come. -1 and `LLAMA_DEFAULT_SEED` draw one at random."""
        seed = arguments.integer("seed", seed, -(2**63), 2**64 - 1)
        seed = seed % 2**32 if seed < 0 else seed  # llama.cpp's seeds are unsigned.
        self._seed = secrets.randbits(32) if seed == DEFAULT_SEED else seed

    # Many programs read these, though they are private.
    _n_ctx, _n_vocab = property(n_ctx), property(n_vocab)

    @property
    def _model(self) -> SimpleNamespace:
        return SimpleNamespace(
            token_get_text=self._tokenizer.piece, n_ctx_train=lambda: self._keys.integer("context_length", 0)
        )

    @property
    def _memory(self) -> Memory:
        if self._loaded is None:
            raise StateError("the model was loaded with vocab_only=True, so it can only tokenize")
        return self._loaded

    def _next_seed(self, given: int | None = None) -> int:
        """Each call's seed leads to the next one's, so that repeated calls differ and a whole run can be repeated."""
        self.set_seed(random.Random(self._seed).getrandbits(31) if given is None else given)
        return self._seed

    def _generation_options(self, given: Mapping[str, Any], more_stops: Sequence[str] = ()) -> dict[str, Any]:
        """The options of `generate` and `chat` for the arguments of a call, apart from sampling."""
        limit = arguments.integer("max_tokens", rounded_up(given["max_tokens"] or 0), -(2**63), 2**63)
        stops = listed(given["stop"])
        stops = [stop for stop in (stops if isinstance(stops, list) else [stops]) if stop] + list(more_stops)
        options: dict[str, Any] = {"max_tokens": limit if limit > 0 else None, "stop": stops, "penalize_prompt": False}
        if isinstance(self.draft_model, LlamaPromptLookupDecoding):
            options |= {"draft": "ngram", "draft_tokens": self.draft_model.num_pred_tokens}
        return options | {"lora": self._memory.adapter}

    def _name(self, given: str | None) -> str:
        return os.fspath(self.model_path) if given is None else given


def _as_text(value: object) -> str | None:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        return f"{value:f}"
    return str(value) if isinstance(value, str | int | np.integer) else None
