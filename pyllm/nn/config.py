"""The hyperparameters that most architectures share, read with GGUF's defaults and checked."""

from pyllm.formats import Metadata

_LARGEST_COUNT = 2**31 - 1
_LARGEST_HEAD = 1 << 16  # RoPE's frequencies are computed before any tensor can contradict a damaged size.


class Config:
    """The common hyperparameters as attributes. A family reads its own from `keys`, without their prefix."""

    def __init__(self, keys: Metadata, vocabulary_size: int) -> None:
        self.keys = keys
        self.vocabulary_size = self.count("vocab_size", vocabulary_size)
        self.context_length = self.count("context_length")
        self.layers = self.count("block_count")
        self.width = self.count("embedding_length")
        self.feed_forward_widths = self._per_layer("feed_forward_length")

        self.heads = self._per_layer("attention.head_count")
        self.kv_heads = self._per_layer("attention.head_count_kv", self.heads)
        if any(heads % kv_heads for heads, kv_heads in zip(self.heads, self.kv_heads, strict=True)):
            raise keys.invalid("attention.head_count_kv", f"a divisor of the {self.heads[0]} heads")
        self.key_size = self.count("attention.key_length", self.width // self.heads[0], most=_LARGEST_HEAD)
        self.value_size = self.count("attention.value_length", self.width // self.heads[0])
        window = self.count("attention.sliding_window", 0, least=0)
        self.windows = [window * bool(slides) for slides in self._sliding_layers()]

        self.experts = self.count("expert_count", 0, least=0)
        self.experts_used = self.count("expert_used_count") if self.experts else 0
        if self.experts_used > self.experts:
            raise keys.invalid("expert_used_count", f"at most the {self.experts} experts")

    @property
    def rms_epsilon(self) -> float:
        """What RMS norms add to the mean square."""
        key = "attention.layer_norm_rms_epsilon"
        if (epsilon := self.keys.number(key)) < 0:
            raise self.keys.invalid(key, "at least 0")
        return epsilon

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

    def _sliding_layers(self) -> list[int]:
        """The pattern is a flag for each layer, or a period whose last layer sees everything."""
        key = "attention.sliding_window_pattern"
        if not str(self.keys.get(key)).isdecimal():  # An override may be text.
            return self.keys.per_layer(key, self.layers, 1)
        period = self.count(key, least=0)
        return [period == 0 or (layer + 1) % period > 0 for layer in range(self.layers)]

    def _per_layer(self, key: str, default: list[int] | None = None) -> list[int]:
        values = self.keys.per_layer(key, self.layers, default)
        if values is None or min(values) < 1:
            raise self.keys.invalid(key, "positive")
        return values
