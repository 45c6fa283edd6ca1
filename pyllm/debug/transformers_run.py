"""Records a Hugging Face folder as transformers runs it, under pyllm's names and in its conventions.

A family's table says what becomes of each module's weight, and so of its result. No code of the folder's is run.
"""

import contextlib
import fnmatch
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from pyllm import models
from pyllm.debug.recording import Recording
from pyllm.engine.opening import open_checkpoint
from pyllm.errors import Error, UnsupportedError
from pyllm.formats import Checkpoint, StoredTensor
from pyllm.formats.files import quoted

_Columns = NDArray[np.intp] | slice


def record_transformers(folder: Path, tokens: list[int]) -> Recording:
    """In float32, with plain attention."""
    try:
        torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    except ImportError as error:
        raise UnsupportedError(f"comparing with transformers needs `pip install torch transformers`: {error}") from None
    checkpoint = open_checkpoint(folder)
    model = _load(folder, torch, transformers)
    recorder, ids = _Recorder(checkpoint, len(tokens)), {"input_ids": torch.tensor([tokens])}
    if model.config.is_encoder_decoder:
        ids["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id or 0]])
    with torch.inference_mode(), recorder.attached(model):
        try:
            logits = getattr(model(**ids), "logits", None)
        except (IndexError, RuntimeError, ValueError) as error:
            raise UnsupportedError(f"transformers cannot run {quoted(folder)} on these tokens: {error}") from None
    if logits is not None and logits.ndim == 3:
        recorder.values["logits"] = logits[0].numpy()
    return Recording(tokens, "transformers", recorder.values)


def _load(folder: Path, torch: Any, transformers: Any) -> Any:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
            kind = transformers.AutoModelForCausalLM
        options = {"dtype": torch.float32, "attn_implementation": "eager", "use_safetensors": True}
        # The settings of a folder could otherwise name kernels to download.
        return kind.from_pretrained(folder, trust_remote_code=False, experts_implementation="eager", **options).eval()
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise UnsupportedError(f"transformers cannot load {quoted(folder)}: {error}") from None


class _Recorder:
    def __init__(self, checkpoint: Checkpoint, tokens: int) -> None:
        self.values: dict[str, NDArray[Any]] = {}
        self._table = models.by_architecture(checkpoint.architecture).table
        self._settings = checkpoint.metadata.scoped(f"{checkpoint.architecture}.")
        self._columns: dict[str, _Columns] = {}
        self._attentions: dict[Any, str] = {}
        """For each module that has a projection of queries, its block."""
        self._tokens = tokens

    @contextlib.contextmanager
    def attached(self, model: Any) -> Iterator[None]:
        stacks = "|".join(map(re.escape, self._table.block_names))
        for path, module in model.named_modules():
            if match := re.search(rf"(?:^|\.)({stacks})\.(\d+)$", path):
                whole: dict[str, _Columns] = {f"{self._table.block_names[match[1]]}.{match[2]}.out": slice(None)}
                module.register_forward_hook(functools.partial(self._keep, whole))
            if names := self._names(path, module):
                self._columns |= names
                module.register_forward_hook(functools.partial(self._keep, names))
            for name in fnmatch.filter(names, "*.attn_q"):
                self._attentions[model.get_submodule(path.rpartition(".")[0])] = name.removesuffix(".attn_q")
        with contextlib.ExitStack() as stack:
            for source in {sys.modules[type(module).__module__] for module in self._attentions}:
                if attend := getattr(source, "eager_attention_forward", None):
                    watched = functools.partial(self._attend, attend)
                    stack.enter_context(mock.patch.object(source, "eager_attention_forward", watched))
            yield

    def _names(self, path: str, module: Any) -> dict[str, _Columns]:
        """Sends a weight that holds the numbers of its outputs through the table, to see where each goes."""
        kind, weight = type(module).__name__, module._parameters.get("weight")
        if weight is None:
            return {}
        if (weight.ndim == 1 and "Gated" not in kind) or "Embedding" in kind:
            numbers = np.arange(weight.shape[-1], dtype=np.float32)
        elif weight.ndim == 2 and kind in ("Linear", "Conv1D"):
            numbers = np.arange(weight.shape[kind == "Conv1D"], dtype=np.float32)
            numbers = numbers[:, None] if kind == "Linear" else numbers
        else:
            return {}
        probe = StoredTensor.from_floats(path, np.broadcast_to(numbers, tuple(weight.shape)))
        try:
            results, place = self._table.convert_one(f"{path}.weight", probe, self._settings)
            stems = {name.removesuffix(".weight"): result for name, result in results.items() if place is None}
            if "Embedding" in kind or list(stems) == ["output"]:  # Too large to convert for nothing.
                return dict.fromkeys(stems, slice(None))
            plain = {name: result for name, result in stems.items() if len(result.shape) <= 2}  # Not one for each head.
            return {name: _sources(result.to_float32(), weight.ndim) for name, result in plain.items()}
        except Error:
            return {}

    def _keep(self, names: dict[str, _Columns], module: Any, inputs: Any, result: Any) -> None:
        result = result[0] if isinstance(result, tuple | list) else result
        if "Embedding" in type(module).__name__ and inputs:
            result = module.weight[inputs[0]]  # Without any scale.
        if result.ndim == 4 and self._has_heads_first(inputs[0] if inputs and inputs[0].ndim == 4 else result):
            result = result.transpose(1, 2)
        rows = (result[0] if result.ndim > 2 else result).numpy()
        for name, columns in names.items():
            earlier = [self.values[name]] if name in self.values else []  # As when a decoder shares the embedding.
            self.values[name] = np.concatenate([*earlier, rows[..., columns]])

    def _has_heads_first(self, tensor: Any) -> bool:
        """With as many heads as tokens, the strides tell whether it has been transposed."""
        is_square = tensor.shape[1] == tensor.shape[2]
        return bool(tensor.stride(1) < tensor.stride(2) if is_square else tensor.shape[1] != self._tokens)

    def _attend(
        self, attend: Callable[..., Any], module: Any, queries: Any, keys: Any, *more: Any, **options: Any
    ) -> Any:
        """Queries and keys are kept if nothing but RoPE and norms lies between their projections and here."""
        block = self._attentions.get(module)
        for part, name, heads in (("q", "queries", queries), ("k", "keys", keys)):
            rows = heads[0].transpose(0, 1).flatten(1).numpy()
            columns = self._columns.get(f"{block}.attn_{part}")
            if isinstance(columns, np.ndarray) and len(columns) == rows.shape[1] and f"{block}.attn_k" in self._columns:
                self.values[f"{block}.attn_{name}"] = rows[:, columns]
        return attend(module, queries, keys, *more, **options)


def _sources(converted: NDArray[np.float32], rank: int) -> NDArray[np.intp]:
    """For each output of a converted probe, which it was. Some tables add a constant to a norm."""
    numbers = converted.ravel() - converted.min() if rank == 1 else converted[..., 0].ravel()
    return numbers.astype(np.intp)
