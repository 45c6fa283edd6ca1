"""Each sampler against its definition in NumPy."""

import dataclasses

import numpy as np
import pytest

from pyllm import SamplerChain
from pyllm.samplers import (
    DRY,
    XTC,
    AdaptiveP,
    Dist,
    Greedy,
    LogitBias,
    MinP,
    Mirostat,
    MirostatV2,
    Temperature,
    TopK,
    TopP,
    Typical,
)
from tests.samplers import definitions
from tests.samplers.cases import FILTERS, KINDS, history_of, logits_of, survivors

CHOOSERS = [Dist(1), Mirostat(3, seed=1), Mirostat(3.5, m=20, seed=1), MirostatV2(2.5, seed=1), AdaptiveP(0.1, seed=1)]


def assert_defined(links, logits, history=()):
    expected = logits.astype(float)
    for link in links:
        expected = definitions.filtered(link, expected, history)
    np.testing.assert_allclose(survivors(links, logits, history), expected, rtol=1e-5, atol=1e-5, err_msg=str(links))


def assert_fits(tokens, probabilities):
    """Pearson's test, at five standard deviations. Rare tokens are pooled."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), len(tokens) * probabilities
    assert not counts[expected == 0].any()
    common = expected >= 10
    counts, expected = (np.append(values[common], values[~common].sum()) for values in (counts, expected))
    freedom = common.sum()
    assert freedom > 1
    assert ((counts - expected) ** 2 / np.maximum(expected, 1)).sum() < freedom + 5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize("sampler", FILTERS, ids=repr)
def test_a_filter_keeps_what_its_definition_keeps(sampler):
    for kind in KINDS:
        for size in (7, 64, 129, 3001):
            assert_defined([sampler], logits_of(kind, size), history_of(size))


@pytest.mark.parametrize("seed", range(8))
def test_chains_in_any_order(seed):
    random = np.random.default_rng(seed)
    # A ban could leave nothing.
    choices = [sampler for sampler in FILTERS if not isinstance(sampler, LogitBias)]
    for _ in range(25):
        links = [choices[index] for index in random.integers(0, len(choices), 4)]
        assert_defined(links, logits_of("random", 300, seed), history_of(seed, alphabet=300))


@pytest.mark.parametrize("sampler", [TopK(40), TopK(5000), TopP(0.5), TopP(0.9), MinP(0.001), Typical(0.7)], ids=repr)
def test_a_large_vocabulary(sampler):
    assert_defined([sampler], logits_of("random", 150_001))


def test_dry_on_many_histories():
    for seed in range(150):
        sampler = DRY(1, 1.1, seed % 4, [-1, 20][seed % 2], [[[4]], [[0, 1], [0, 1, 2]], []][seed % 3])
        assert_defined([sampler], np.zeros(8, np.float32), history_of(seed, seed % 60))


def test_dry_stays_finite_on_an_endless_repeat():
    row = survivors([DRY(1, last_n=-1, sequence_breakers=[]), Temperature(1e-9)], np.zeros(2), [1] * 50_000)
    assert row[0] == 0 and -np.inf < row[1] < -1e30


@pytest.mark.parametrize(
    ("sampler", "kept"),
    [
        (TopP(0.5), [0, 1]),
        (TopP(0.51), [0, 1, 2]),
        (Typical(0.5), [0, 1, 2]),
        (Typical(0.49), [0, 1]),
        (MinP(1), [0, 1, 2, 3]),
        (XTC(1, 0.25), [3]),
        (XTC(1, 0.2501), [0, 1, 2, 3]),
        (XTC(1, 0.25, min_keep=2), [0, 1, 2, 3]),
        (Temperature(0), [0]),
    ],
    ids=repr,
)
def test_a_cut_that_falls_exactly_between_equal_tokens(sampler, kept):
    assert SamplerChain([sampler]).sample(np.zeros(4)).tokens.tolist() == kept


@pytest.mark.parametrize("size", [1, 2, 15, 63, 64, 65, 1000])
@pytest.mark.parametrize(
    "links", [[Greedy()], [Temperature(0), Dist()], [Temperature(1e-30), Dist()], [TopK(1), Dist()]]
)
def test_greedy_takes_the_first_of_the_highest(size, links):
    for best in {0, size // 2, size - 1}:
        logits = -2 - np.abs(logits_of("random", size))
        logits[best::3] = -1
        assert SamplerChain(links).sample(logits) == best


@pytest.mark.parametrize("sampler", CHOOSERS, ids=repr)
@pytest.mark.parametrize("kind", ["random", "tied", "masked"])
def test_first_draws_follow_the_distribution_over_seeds(sampler, kind):
    logits = logits_of(kind, 60, seed=2) / 2
    tokens = [SamplerChain([dataclasses.replace(sampler, seed=seed)]).sample(logits) for seed in range(2000)]
    assert_fits(tokens, definitions.Chooser(sampler).distribution(logits.astype(float)))


def test_successive_draws_are_independent():
    logits, chain = np.log([0.1, 0.2, 0.3, 0.4]), SamplerChain([Dist(7)])
    pairs = [4 * chain.sample(logits) + chain.sample(logits) for _ in range(5000)]
    assert_fits(pairs, np.outer(np.exp(logits), np.exp(logits)).ravel())


def test_xtc_strikes_with_its_probability_whatever_is_drawn_after_it():
    logits, chain = np.log([0.4, 0.3, 0.25, 0.05]), SamplerChain([XTC(0.3, 0.2, seed=7), Dist(7)])
    struck = definitions.softmax(definitions.filtered(chain[0], logits))
    assert_fits([chain.sample(logits) for _ in range(8000)], 0.3 * struck + 0.7 * np.exp(logits))


@pytest.mark.parametrize("sampler", CHOOSERS[1:], ids=repr)
def test_a_chooser_steers_as_its_definition_does(sampler):
    chain, definition, places = SamplerChain([sampler]), definitions.Chooser(sampler), []
    for step in range(600):
        logits = logits_of(KINDS[step % 4], 200, step) / 2
        token, shares = chain.sample(logits), definition.distribution(logits.astype(float))
        assert shares[token] > 0
        assert chain._memory.state == pytest.approx(definition.learn(logits.astype(float), token), abs=1e-4)
        places.append(shares[:token].sum() + np.random.default_rng(step).random() * shares[token])
    # Where each draw fell within its own distribution is uniform.
    assert_fits((10 * np.array(places)).astype(int), np.full(10, 0.1))
