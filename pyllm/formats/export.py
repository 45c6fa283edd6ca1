"""What a table uses to say how a folder's GGUF file differs from the folder, and what such a file cannot hold."""

import fnmatch
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyllm.formats.checkpoint import StoredTensor
from pyllm.formats.metadata import Metadata

_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


@dataclass(frozen=True)
class Opened:
    """A folder as its table gives it."""

    keys: Metadata
    """Less the architecture's prefix."""
    tensors: dict[str, StoredTensor]

    def find(self, *patterns: str) -> StoredTensor | None:
        """The first tensor whose name matches a shell pattern."""
        names = (name for pattern in patterns for name in fnmatch.filter(self.tensors, pattern))
        return next((self.tensors[name] for name in names), None)


Limit = Callable[[Opened], str | None]
"""Gives nothing if GGUF can hold the model, and otherwise a clause that says why it cannot."""

Addition = Callable[[Opened], dict[str, Any]]
"""Gives keys and tensors to add or replace, and None for those to leave out."""


def implied(key: str, *values: Any) -> Limit:
    """A key that only pyllm reads must have a value that other engines assume. Each may be a function of the model."""

    def limit(model: Opened) -> str | None:
        if key not in model.keys:
            return None
        found, usual = model.keys[key], [value(model) if callable(value) else value for value in values]
        if any(_same(found, value) for value in usual):
            return None
        return f"it makes {key!r} {_shown(found)}, where a GGUF file means {_shown(usual[0])}"

    return limit


def provided(holds: Callable[[Opened], object], need: str) -> Limit:
    """Any other condition. `need` reads like "a softcap"."""
    return lambda model: None if holds(model) else f"a GGUF file of this family needs {need}"


def lacks(*patterns: str) -> Limit:
    """The family has no place in GGUF for tensors of these names."""

    def limit(model: Opened) -> str | None:
        tensor = model.find(*patterns)
        return f"a GGUF file of this family has no place for the tensor {tensor.name!r}" if tensor else None

    return limit


def has(pattern: str) -> Limit:
    """The family cannot do without such tensors in GGUF."""
    return provided(lambda model: model.find(pattern), f"the tensors {pattern!r}")


def size_of(pattern: str, axis: int) -> Callable[[Opened], int | None]:
    """For a key that llama.cpp needs, and that pyllm takes from a tensor's shape."""
    return lambda model: tensor.shape[axis] if (tensor := model.find(pattern)) else None


def heads_fill_width(model: Opened) -> str | None:
    """A limit for the families in which llama.cpp takes the queries to be as wide as the model."""
    width, heads = model.keys.integer("embedding_length"), model.keys.integer("attention.head_count")
    return implied("attention.key_length", width // heads)(model)


@dataclass(frozen=True)
class PeriodicWindows:
    """For a family whose layers, in GGUF, slide in a regular pattern: all but the last of each period, or the first."""

    usual: int
    full_first: bool = False
    is_optional: bool = False
    """Whether a file may have no sliding layer at all."""

    def limit(self, model: Opened) -> str | None:
        """For `gguf_limits`: why the model's layers fit no such pattern, if they do not."""
        slides = self._slides(model)
        fits = self._period(slides) is not None if any(slides) else self.is_optional
        return None if fits else "a GGUF file of this family needs sliding layers, with full ones at regular intervals"

    def keys(self, model: Opened) -> dict[str, Any]:
        """For `gguf_groups`: the keys that describe the pattern. None removes one."""
        if not any(slides := self._slides(model)):
            return {_WINDOW: None, _PATTERN: None}
        period = self._period(slides)
        return {_PATTERN: None if period == self.usual else period}

    def _slides(self, model: Opened) -> list[bool]:
        keys, layers = model.keys, model.keys.integer("block_count")
        if not keys.integer(_WINDOW, 0):
            return [False] * layers
        if np.ndim(keys.get(_PATTERN, 0)):
            return list(map(bool, keys.per_layer(_PATTERN, layers)))
        return self._pattern(keys.integer(_PATTERN, self.usual), layers)

    def _period(self, slides: list[bool]) -> int | None:
        periods = (self.usual, *range(2, len(slides) + 1), 0)
        return next((period for period in periods if self._pattern(period, len(slides)) == slides), None)

    def _pattern(self, period: int, layers: int) -> list[bool]:
        return [period == 0 or (layer + (not self.full_first)) % period > 0 for layer in range(layers)]


def is_tied(model: Opened) -> bool:
    """Whether the output matrix is the embedding, or a copy of it."""
    embedding = model.tensors["token_embd.weight"]
    output = model.tensors.get("output.weight", embedding)
    if output is embedding or (output.type, output.shape) != (embedding.type, embedding.shape):
        return output is embedding
    same = all(map(np.array_equal, output.read(), embedding.read()))
    output.release()
    embedding.release()
    return same


def own_output(model: Opened) -> dict[str, Any]:
    """An addition for the families that cannot be tied in GGUF."""
    copy = replace(model.tensors["token_embd.weight"], name="output.weight")
    return {} if "output.weight" in model.tensors else {"output.weight": copy}


def _same(found: Any, value: Any) -> bool:
    if isinstance(found, str) or isinstance(value, str):
        return bool(found == value)
    return bool(np.allclose(found, value, rtol=1e-6, atol=0))


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else repr(np.asarray(value).tolist())
