"""The sampler against a definition that sorts."""

import itertools

import numpy as np
import pytest

from pyllm._runtime import Sampler
from pyllm.errors import ArgumentError
from tests.core.harness import normal


def draw(logits, count=1, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=1):
    logits, sampler = np.float32(logits), Sampler(len(logits))
    return [sampler.choose(logits, temperature, top_k, top_p, min_p, seed, index) for index in range(count)]


def survivors(logits, top_k=0, top_p=1.0, min_p=0.0):
    """Best first, and of equals the lower token first."""
    tokens = np.argsort(-logits, kind="stable")[: top_k if top_k > 0 else None]
    weights = np.exp(logits[tokens].astype(float) - logits.max())
    mass_before = np.cumsum(weights) - weights
    kept = ((mass_before < top_p * weights.sum()) | (mass_before == 0)) & (weights >= min_p) & (weights > 0)
    return tokens[kept]


def reachable(logits, expected_count, **filters):
    """A huge temperature makes survivors equally likely, so that these draws miss one with odds of e**-16."""
    return set(draw(logits, 16 * expected_count + 100, temperature=1e30, **filters))


@pytest.mark.parametrize("size", [1, 2, 15, 16, 17, 33, 1000])
@pytest.mark.parametrize("temperature", [0, 1e-30])
def test_greedy_takes_the_first_of_the_highest(size, temperature):
    for best in {0, size // 2, size - 1}:
        logits = -2 - np.abs(normal(np.random.default_rng(size), size))
        logits[best::3] = -1
        assert set(draw(logits, 20, temperature, top_k=5, top_p=0.5)) == {best}


@pytest.mark.parametrize("top_k", [0, -1, 20, 21, 2**31 - 1])
def test_top_k_can_be_off(top_k):
    assert reachable(np.arange(20), 20, top_k=top_k) == set(range(20))


@pytest.mark.parametrize("size", [7, 100, 3000])
@pytest.mark.parametrize("order", ["random", "tied", "rising", "masked"])
def test_filters_keep_what_the_definition_keeps(size, order):
    logits = 4 * normal(np.random.default_rng(size), size)
    logits = {
        "random": logits,
        "tied": np.round(logits / 2),
        "rising": np.sort(logits),
        "masked": np.where(np.arange(size) % (size // 3), -np.inf, logits / 4).astype(np.float32),
    }[order]
    for top_k, top_p, min_p in itertools.product([0, 1, 5, 40], [0, 0.31, 0.83, 1], [0, 0.02, 0.3, 1]):
        expected = survivors(logits, top_k, top_p, min_p)
        if len(expected) <= 100:
            filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
            assert reachable(logits, len(expected), **filters) == set(expected), filters


@pytest.mark.parametrize(
    ("probabilities", "filters", "expected"),
    [
        ([0.4, 0.3, 0.2, 0.1], {"top_k": 2, "top_p": 0.55}, {0}),  # top-p sees what top-k left: 0.4 of 0.7
        ([0.4, 0.3, 0.2, 0.1], {"top_p": 0.55, "min_p": 0.6}, {0, 1}),  # but not what min-p leaves
        ([0.25] * 4, {"top_p": 0.5}, {0, 1}),
        ([0.1, 0.2, 0.3, 0.2, 0.2], {"top_k": 3}, {1, 2, 3}),
        ([0.3, 0.1, 0.3, 0.3], {"min_p": 1}, {0, 2, 3}),
    ],
)
def test_the_order_of_filters_and_ties_at_the_cut(probabilities, filters, expected):
    assert reachable(np.log(probabilities), 5, **filters) == expected


@pytest.mark.parametrize(
    ("temperature", "filters"), [(1, {}), (0.6, {"top_k": 6}), (2.5, {"top_p": 0.8}), (1.3, {"min_p": 0.2})]
)
@pytest.mark.parametrize("varied", ["draw", "seed"])
def test_draws_follow_the_distribution(temperature, filters, varied):
    logits, count = normal(np.random.default_rng(1), 12), 20_000
    if varied == "draw":
        tokens = draw(logits, count, temperature, **filters)
    else:
        tokens = [draw(logits, 1, temperature, seed=seed, **filters)[0] for seed in range(count)]
    kept = survivors(logits, **filters)
    weights = np.exp(logits[kept] / temperature)
    expected, observed = count * weights / weights.sum(), np.bincount(tokens, minlength=12)[kept]
    assert observed.sum() == count
    assert ((observed - expected) ** 2 / expected).sum() < 37.4  # chi-squared at 1e-4, with 11 degrees of freedom


def test_a_choice_depends_only_on_the_seed_and_the_draw():
    logits, sampler = np.zeros(1000, np.float32), Sampler(1000)
    tokens = draw(logits, 50, seed=2**64 - 1)
    assert [sampler.choose(logits, 1, 0, 1, 0, 2**64 - 1, index) for index in reversed(range(50))] == tokens[::-1]
    assert len(set(draw(logits, 50, seed=1)) & set(draw(logits, 50, seed=2))) < 10, "seeds must not be shifted copies"


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("poison", "message"), [(np.nan, "NaN"), (np.inf, "hold infinity")])
def test_non_finite_logits_are_refused_wherever_they_are(temperature, poison, message):
    for position in range(37):
        with pytest.raises(ArgumentError, match=message):
            draw(np.where(np.arange(37) == position, poison, 0), temperature=temperature)
    with pytest.raises(ArgumentError, match="only minus infinity"):
        draw([-np.inf] * 37, temperature=temperature)


@pytest.mark.parametrize("setting", ["temperature", "top_p", "min_p"])
@pytest.mark.parametrize("value", [-0.1, np.nan, np.inf])
def test_bad_settings_are_refused_by_name(setting, value):
    with pytest.raises(ArgumentError, match=f"^{setting} must"):
        draw([0, 1], **{setting: value})


def test_bad_sizes_are_refused():
    with pytest.raises(ArgumentError, match="vocabulary is empty"):
        Sampler(0)
    with pytest.raises(ArgumentError, match="expected 3 logits, not 2"):
        Sampler(3).choose(np.zeros(2, np.float32), 1, 0, 1, 0, 0, 0)
