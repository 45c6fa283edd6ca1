"""Logits of awkward kinds, and samplers to try on them."""

import numpy as np

from pyllm import SamplerChain
from pyllm.samplers import (
    DRY,
    XTC,
    DynamicTemperature,
    LogitBias,
    MinP,
    Penalties,
    Temperature,
    TopK,
    TopNSigma,
    TopP,
    Typical,
)

KINDS = ["random", "tied", "rising", "masked", "flat"]
FILTERS = [
    *[TopK(k) for k in (-1, 0, 1, 5, 40, 2000, 2**40)],
    *[
        kind(p, least)
        for kind in (TopP, MinP, Typical)
        for p, least in [(0, 0), (0.31, 0), (0.93, 0), (1, 0), (0.31, 9)]
    ],
    *[TopNSigma(n) for n in (-1, 0.7, 2.2)],
    *[XTC(1, threshold, least) for threshold, least in [(0.011, 0), (0.11, 0), (0.6, 0), (0, 0), (0.011, 5)]],
    *[Temperature(temperature) for temperature in (0, 1e-30, 0.6, 1, 3)],
    *[DynamicTemperature(*values) for values in [(1, 0.5), (0.3, 1, 2), (0.8, 0.2, 0.5)]],
    LogitBias({0: 3.5, 2: -np.inf, 6: -1}),
    *[Penalties(*values) for values in [(1.3,), (0.8, 0.5, -1, 7), (1, 0, 2, -1), (2, 1, 1, 0)]],
    *[DRY(0.8, 1.2, *values, sequence_breakers=[]) for values in [(2,), (0, 9), (3, -1)]],
    DRY(2, sequence_breakers=[[1], [2, 3]]),
]


def logits_of(kind, size, seed=0):
    random = np.random.default_rng([size, seed])
    logits = 3 * random.standard_normal(size, np.float32)
    return {
        "random": logits,
        "tied": np.round(logits),  # It has both zeros.
        "rising": np.sort(logits),
        "masked": np.where((random.random(size) < 0.7) & (np.arange(size) > 1), np.float32(-np.inf), logits),
        "flat": np.full(size, 1.5, np.float32),
    }[kind]


def history_of(seed, length=90, alphabet=5):
    """Phrases that recur, as in a model that repeats itself."""
    random = np.random.default_rng(seed)
    phrases = [random.integers(0, alphabet, random.integers(1, 9)) for _ in range(3)]
    return np.concatenate([phrases[index] for index in random.integers(0, 3, length + 1)])[:length].tolist()


def survivors(links, logits, history=()):
    """What a chain leaves, as a whole row."""
    chain = SamplerChain(links)
    chain.reset(history)
    candidates, row = chain.candidates(logits), np.full(len(logits), -np.inf)
    row[candidates.tokens] = candidates.logits
    return row
