"""Rotary position embeddings, with linear and YaRN scaling, LongRoPE and stored frequency divisors."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllm._graph import Tensor, Weight, rope, rope_table
from pyllm.nn.config import Config
from pyllm.nn.weights import Weights


class Rope:
    """Rotates [tokens, heads, size] by position. Layers that share one also share its sines and cosines.

    Args:
        interleaved: Pair i is elements 2i and 2i + 1. Otherwise it is i and i + pairs.
        head_size: By default, the size of the keys.
        sliding_base: Makes this the rotation of sliding layers, where a family has a separate one: the "_swa" keys
            apply, and this is its base if they give none.
        scaled: Whether the file's scaling and divisors apply.
        fast_turns: YaRN's upper bound, if the file gives none.
        truncate: Whether YaRN's bounds are rounded to whole pairs, if the file does not say.
        magnified: Whether YaRN also magnifies the sines and cosines.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        *,
        interleaved: bool,
        head_size: int | None = None,
        sliding_base: float | None = None,
        scaled: bool = True,
        fast_turns: float = 32,
        truncate: bool = True,
        magnified: bool = True,
    ) -> None:
        head_size = head_size or config.key_size
        key = "rope.dimension_count"
        key += "_swa" if sliding_base and f"{key}_swa" in config.keys else ""
        self.size = config.count(key, head_size)
        if self.size % 2 or self.size > head_size:
            raise config.keys.invalid(key, f"even, and at most the head size of {head_size}")
        base = config.positive("rope.freq_base_swa" if sliding_base else "rope.freq_base", sliding_base or 10000)
        self.interleaved = interleaved
        self.frequencies: NDArray[np.floating[Any]] = base ** -(np.arange(0, self.size, 2) / self.size)
        self.magnitude = 1.0
        self.yarn_factor = 1.0
        self.divisors: Weight | None = None
        self._table: Tensor | None = None
        config.ropes.append(self)
        if not scaled:
            return

        self.divisors = _divisors(config, weights, self.size // 2)
        self.magnitude = config.positive("rope.scaling.attn_factor", 1)
        kind = config.keys.string("rope.scaling.type", "linear")
        if kind not in ("none", "linear", "yarn") and (kind != "longrope" or "rope_factors_long.weight" not in weights):
            raise config.keys.invalid("rope.scaling.type", "none, linear, yarn, or longrope with its factors")
        if kind in ("linear", "yarn"):
            factor = config.positive("rope.scaling.factor", config.positive("rope.scale_linear", 1))
            # YaRN with none of its extrapolation is linear scaling.
            strength = config.keys.number("rope.scaling.yarn_ext_factor", 1) if kind == "yarn" else 0
            kept = strength * _yarn_share(config, self.size, base, fast_turns, truncate) if strength else 0
            self.frequencies *= kept + (1 - kept) / factor
            self.yarn_factor = max(factor, 1) if strength else 1
        if magnified:
            self.magnitude *= 1 + 0.1 * math.log(self.yarn_factor)

    def __call__(self, x: Tensor) -> Tensor:
        if self._table is None:
            frequencies = x.graph.constant(self.frequencies)
            self._table = rope_table(frequencies / self.divisors if self.divisors else frequencies, self.magnitude)
        return rope(x, self._table, interleaved=self.interleaved)


def _divisors(config: Config, weights: Weights, pairs: int) -> Weight | None:
    """LongRoPE's choice is made for a whole context, so that a key never depends on how long its sequence gets."""
    if "rope_factors_long.weight" not in weights and "rope_factors_short.weight" not in weights:
        return weights.optional("rope_freqs.weight", pairs)
    short, long = (weights.floats(f"rope_factors_{length}.weight", pairs) for length in ("short", "long"))
    return long if config.n_ctx > config.count("rope.scaling.original_context_length", config.context_length) else short


def _yarn_share(config: Config, size: int, base: float, fast_turns: float, truncate: bool) -> NDArray[np.float64]:
    """How much of each pair's own frequency is kept: all if it turned often in training, and none if slowly."""
    if base <= 1:
        raise config.keys.invalid("rope.freq_base", "above 1 for YaRN")
    length = config.count("rope.scaling.original_context_length", config.context_length)

    def pair_that_turns(times: float) -> float:
        return size * math.log(length / (2 * math.pi * times)) / (2 * math.log(base))

    low = pair_that_turns(config.positive("rope.scaling.yarn_beta_fast", fast_turns))
    high = pair_that_turns(config.positive("rope.scaling.yarn_beta_slow", 1))
    if config.keys.flag("rope.scaling.yarn_truncate", truncate):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    return np.interp(np.arange(size // 2), [low, max(high, low + 0.001)], [1.0, 0.0])
