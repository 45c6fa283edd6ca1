"""The class that stands in for `llama_cpp.Llama`."""

import os
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pyllm import arguments
from pyllm.compat import constants, hub
from pyllm.compat.chat_formats import OWN_FORMAT, check_name, own_handlers
from pyllm.compat.chats import Chats
from pyllm.compat.embeddings import Embeddings
from pyllm.compat.hints import BaseLlamaCache, LlamaDraftModel
from pyllm.compat.hooks import Logits
from pyllm.compat.loading import open_model, setting, warn_about_unknown
from pyllm.compat.memory import Memory, common_length
from pyllm.compat.stepping import Stepping

_CONTEXT_FIELDS = ("n_batch", "n_ubatch", "n_threads", "n_threads_batch", "pooling_type", "rope_freq_base")
_MODEL_FIELDS = ("n_gpu_layers", "split_mode", "main_gpu", "vocab_only", "use_mmap", "use_mlock")
_ATTRIBUTES = (
    *("n_batch", "n_threads", "n_threads_batch", "tensor_split", "kv_overrides"),
    *("lora_base", "lora_path", "lora_scale", "spm_infill", "verbose"),
)
# Programs change these between calls.
_CHANGEABLE = ("chat_format", "chat_handler", "draft_model", "last_n_tokens_size")


class Llama(Chats, Embeddings, Stepping):
    """A GGUF model behind llama-cpp-python's interface, with its arguments, defaults and shapes of results.

    An argument that only tunes llama.cpp is accepted. One that would change the result and cannot be honoured raises
    `UnsupportedError`. docs/llama-cpp-python.md lists both kinds.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        n_gpu_layers: int = 0,
        split_mode: int = 1,
        main_gpu: int = 0,
        tensor_split: Sequence[float] | None = None,
        vocab_only: bool = False,
        use_mmap: bool = True,
        use_mlock: bool = False,
        kv_overrides: Mapping[str, bool | int | float | str] | None = None,
        seed: int = constants.DEFAULT_SEED,
        n_ctx: int = 512,
        n_batch: int = 512,
        n_ubatch: int = 512,
        n_threads: int | None = None,
        n_threads_batch: int | None = None,
        rope_scaling_type: int | None = constants.UNSPECIFIED,
        pooling_type: int = constants.UNSPECIFIED,
        attention_type: int = constants.UNSPECIFIED,
        rope_freq_base: float = 0.0,
        rope_freq_scale: float = 0.0,
        yarn_ext_factor: float = -1.0,
        yarn_attn_factor: float = 1.0,
        yarn_beta_fast: float = 32.0,
        yarn_beta_slow: float = 1.0,
        yarn_orig_ctx: int = 0,
        logits_all: bool = False,
        embedding: bool = False,
        offload_kqv: bool = True,
        flash_attn: bool = False,
        op_offload: bool | None = None,
        swa_full: bool | None = None,
        no_perf: bool = False,
        last_n_tokens_size: int = 64,
        lora_base: str | None = None,
        lora_scale: float = 1.0,
        lora_path: str | os.PathLike[str] | None = None,
        numa: bool | int = False,
        chat_format: str | None = None,
        chat_handler: Callable[..., Any] | None = None,
        draft_model: LlamaDraftModel | None = None,
        tokenizer: None = None,
        type_k: int | None = None,
        type_v: int | None = None,
        spm_infill: bool = False,
        verbose: bool = True,
        **kwargs: Any,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "kwargs", "__class__")}
        warn_about_unknown(kwargs)
        setting("pooling_type", pooling_type, constants.POOLINGS)
        arguments.integer("last_n_tokens_size", last_n_tokens_size, -1)
        if chat_handler is None:
            check_name(chat_format)
        arguments.function("chat_handler", chat_handler)
        self.set_seed(-1 if seed is None else seed)

        model, vocabulary, metadata = open_model(model_path, given)
        adapter = (
            model.load_lora(arguments.file_path("lora_path", lora_path), lora_scale) if model and lora_path else None
        )
        super().__init__(vocabulary, metadata, Memory(model, adapter) if model else None)
        self._given, self._pooling_type, self._logits_all = given, pooling_type, logits_all
        self.model_path = os.fspath(model_path)
        self.cache: BaseLlamaCache | None = None
        vars(self).update({name: given[name] for name in (*_ATTRIBUTES, *_CHANGEABLE)})
        self._chat_handlers = own_handlers(self.metadata)
        if chat_format is None and chat_handler is None and vocabulary.chat_template:
            self.chat_format = OWN_FORMAT
        self.model_params = SimpleNamespace(**{name: given[name] for name in _MODEL_FIELDS})
        self.context_params = SimpleNamespace(
            n_ctx=self.n_ctx(), embeddings=embedding, **{name: given[name] for name in _CONTEXT_FIELDS}
        )

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None = None,
        additional_files: Sequence[str] | None = None,
        local_dir: str | os.PathLike[str] | None = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load the one GGUF model of a hub repository that matches `filename`, a pattern such as "*Q8_0.gguf"."""
        path = hub.download(repo_id, filename, additional_files or (), local_dir=local_dir, cache_dir=cache_dir)
        return cls(model_path=path, **kwargs)

    def set_cache(self, cache: BaseLlamaCache | None) -> None:
        """Accept a cache. The model keeps the prefixes of its requests with or without one."""
        self.cache = cache

    def close(self) -> None:
        """Free the model. Closing twice is harmless."""
        if self._loaded:
            self._loaded.model.close()

    @staticmethod
    def logits_to_logprobs(logits: ArrayLike, axis: int = -1) -> Logits:
        """The logarithm of the softmax."""
        values = np.asarray(logits, np.float64)
        return np.asarray(values - np.logaddexp.reduce(values, axis, keepdims=True), np.float32)

    @staticmethod
    def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
        """How many tokens two sequences start with alike."""
        return common_length(a, b)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the arguments, and loads the model again."""
        return self._given | {name: getattr(self, name) for name in _CHANGEABLE} | {"seed": self._seed}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        Llama.__init__(self, **state)
