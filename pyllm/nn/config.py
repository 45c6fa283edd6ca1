"""The hyperparameters that most architectures share, read with GGUF's defaults and checked."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from pyllm.formats import Metadata

if TYPE_CHECKING:
    from pyllm.nn.rope import Rope

_LARGEST_COUNT = 2**31 - 1
_LARGEST_HEAD = 1 << 16  # RoPE's frequencies are computed before any tensor can contradict a damaged size.


class PerLayer:
    """A size for each layer. Files give 0 for a layer that has no such part, so that is an error only if it is used."""

    def __init__(self, keys: Metadata, key: str, layers: int, default: list[int] | None = None) -> None:
        self._keys, self._key = keys, key
        values = keys.per_layer(key, layers, default)
        if values is None or min(values) < 0 or not any(values):
            raise keys.invalid(key, "positive")
        self.values = values
        self.first = next(filter(None, values))
        """That of the first layer that has one."""

    def __getitem__(self, layer: int) -> int:
        if not self.values[layer]:
            raise self._keys.invalid(self._key, f"positive for layer {layer}")
        return self.values[layer]


class Config:
    """The common hyperparameters, each checked when a family first reads it. Its own are in `keys`, without prefix."""

    def __init__(
        self, keys: Metadata, vocabulary_size: int, n_ctx: int | None = None, *, inexact: bool = False
    ) -> None:
        self.keys = keys
        self.ropes: list[Rope] = []
        """Those that have been built from it."""
        self.inexact = inexact
        """The graph is for hundreds of tokens of a sequence at once, and may round differently if that is faster."""
        self.vocabulary_size = self.count("vocab_size", vocabulary_size)
        self.context_length = self.count("context_length")
        self.n_ctx = n_ctx or self.context_length
        """The most tokens that a sequence of this context can have."""
        self.width = self.count("embedding_length")
        self.stored_layers = self.count("block_count")
        self.layers = self.stored_layers - self.count("nextn_predict_layers", 0, least=0, most=self.stored_layers - 1)
        """Those of the forward pass. Blocks for multi-token prediction may follow them."""

    @cached_property
    def feed_forward_widths(self) -> PerLayer:
        """The width inside each layer's MLP."""
        return PerLayer(self.keys, "feed_forward_length", self.stored_layers)

    @cached_property
    def heads(self) -> PerLayer:
        """Each layer's number of query heads."""
        return PerLayer(self.keys, "attention.head_count", self.stored_layers)

    @cached_property
    def kv_heads(self) -> PerLayer:
        """Each layer's number of key and value heads, which its query heads share."""
        kv_heads = PerLayer(self.keys, "attention.head_count_kv", self.stored_layers, self.heads.values)
        if any(shared and heads % shared for heads, shared in zip(self.heads.values, kv_heads.values, strict=True)):
            raise self.keys.invalid("attention.head_count_kv", f"a divisor of the {self.heads.first} heads")
        return kv_heads

    @cached_property
    def key_size(self) -> int:
        """The size of a query or key head."""
        return self.head_size("attention.key_length")

    @cached_property
    def value_size(self) -> int:
        """The size of a value head."""
        return self.head_size("attention.value_length")

    @cached_property
    def experts(self) -> int:
        """The number of routed experts in a layer, or 0."""
        return self.count("expert_count", 0, least=0)

    @property
    def rms_epsilon(self) -> float:
        """What RMS norms add to the mean square."""
        return self.not_negative("attention.layer_norm_rms_epsilon")

    @property
    def layer_norm_epsilon(self) -> float:
        """What layer norms add to the variance."""
        return self.not_negative("attention.layer_norm_epsilon")

    def head_size(self, key: str, default: int | None = None) -> int:
        """By default, the heads share the width equally."""
        if default is None and key not in self.keys:
            default = self.quotient(self.width, "attention.head_count", self.heads.first)
        return self.count(key, default, most=_LARGEST_HEAD)

    def windows(self, default: int = 0, period: int = 0, *, full_first: bool = False) -> list[int]:
        """Each layer's sliding window, or 0. The arguments are the family's rule, where the file says nothing.

        In each `period` of layers, the last sees everything, or with `full_first` the first. With 0, all layers slide.
        """
        window, key = self.count("attention.sliding_window", default, least=0), "attention.sliding_window_pattern"
        if key in self.keys and not str(self.keys[key]).isdecimal():  # An override may be text.
            return [window * bool(slides) for slides in self.keys.per_layer(key, self.stored_layers)]
        period = self.count(key, period, least=0)
        return [window * (period == 0 or (layer + (not full_first)) % period > 0) for layer in range(self.layers)]

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = _LARGEST_COUNT) -> int:
        """An integer from `least` to `most`, which is required unless it has a default."""
        value = self.keys.integer(key, default)
        if value is None or not least <= value <= most:
            raise self.keys.invalid(key, f"an integer from {least} to {most}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        """A number above zero. Converters write 0 for "not set", so that too gives the default."""
        value = self.keys.number(key, None) or default
        if value is None or value < 0:
            raise self.keys.invalid(key, "a positive number")
        return value

    def not_negative(self, key: str, default: float | None = None) -> float:
        """A number for which 0 has a meaning, such as "off"."""
        value = self.keys.number(key, default)
        if value is None or value < 0:
            raise self.keys.invalid(key, "at least 0")
        return value

    def quotient(self, total: int, key: str, divisor: int | None = None) -> int:
        """`total` divided by the count under `key`, which must leave no remainder."""
        divisor = divisor or self.count(key)
        if total % divisor:
            raise self.keys.invalid(key, f"a divisor of {total}")
        return total // divisor
