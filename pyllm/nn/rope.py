"""Rotary position embeddings, with linear and YaRN scaling and stored frequency divisors."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Tensor, rope, rope_table
from pyllm.nn.config import Config
from pyllm.nn.weights import Weights


class Rope:
    """Rotates [tokens, heads, size] by position. Layers that share one also share its sines and cosines.

    With `interleaved`, pair i is elements 2i and 2i + 1. Otherwise it is i and i + pairs.
    """

    def __init__(self, config: Config, weights: Weights, *, interleaved: bool) -> None:
        size = config.count("rope.dimension_count", config.key_size)
        if size % 2 or size > config.key_size:
            raise config.keys.invalid("rope.dimension_count", f"even, and at most the head size of {config.key_size}")
        base = config.positive("rope.freq_base", 10000)
        self.interleaved = interleaved
        self.frequencies: NDArray[np.floating[Any]] = base ** -(np.arange(0, size, 2) / size)
        self.magnitude = config.positive("rope.scaling.attn_factor", 1)
        self.divisors = weights.vector("rope_freqs.weight", size // 2) if "rope_freqs.weight" in weights else None
        self._table: Tensor | None = None

        kind = config.keys.string("rope.scaling.type", "linear")
        if kind not in ("none", "linear", "yarn"):
            raise config.keys.invalid("rope.scaling.type", "none, linear or yarn")
        if kind != "none":
            factor = config.positive("rope.scaling.factor", config.positive("rope.scale_linear", 1))
            # YaRN with none of its extrapolation is linear scaling.
            strength = config.keys.number("rope.scaling.yarn_ext_factor", 1) if kind == "yarn" else 0
            kept = strength * _yarn_share(config, size, base) if strength else 0
            self.frequencies *= kept + (1 - kept) / factor
            if strength and factor > 1:
                self.magnitude *= 1 + 0.1 * math.log(factor)

    def __call__(self, x: Tensor) -> Tensor:
        if self._table is None:
            frequencies = x.graph.constant(self.frequencies)
            self._table = rope_table(frequencies / self.divisors if self.divisors else frequencies, self.magnitude)
        return rope(x, self._table, interleaved=self.interleaved)


def _yarn_share(config: Config, size: int, base: float) -> NDArray[np.float64]:
    """How much of each pair's own frequency is kept: all if it turned often in training, and none if slowly."""
    if base <= 1:
        raise config.keys.invalid("rope.freq_base", "above 1 for YaRN")
    length = config.count("rope.scaling.original_context_length", config.context_length)

    def pair_that_turns(times: float) -> float:
        return size * math.log(length / (2 * math.pi * times)) / (2 * math.log(base))

    low = pair_that_turns(config.positive("rope.scaling.yarn_beta_fast", 32))
    high = pair_that_turns(config.positive("rope.scaling.yarn_beta_slow", 1))
    if config.keys.flag("rope.scaling.yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    return np.interp(np.arange(size // 2), [low, max(high, low + 0.001)], [1.0, 0.0])
