"""The sampling op: every backend gives the reference's bits, and a row's fault stays in its row."""

import numpy as np
import pytest

from pyllm import SamplerChain
from pyllm import _graph as ops
from pyllm._runtime import Cache, Plan, Samplers, Sampling, Sequence
from pyllm.errors import ArgumentError, SamplingError
from pyllm.samplers import AdaptiveP, Dist, Greedy, Mirostat, MirostatV2
from tests.core.harness import assert_same_bits, each_backend, each_tuned_backend, get_backend, new_graph
from tests.samplers.cases import FILTERS, KINDS, history_of, logits_of

CHOOSERS = [Greedy(), Dist(3), Mirostat(seed=3), MirostatV2(seed=3), AdaptiveP(0.2, seed=3)]


def run(name, rows, samplings, threads=1, **options):
    graph = new_graph(name)
    tokens = ops.sample(ops.select_outputs(graph.input((ops.TOKENS, len(rows[0])))))
    plan, sequence = (
        Plan(graph, get_backend(name, threads), [tokens], len(rows), **options),
        Sequence(Cache(graph, 0, 1)),
    )
    return plan.run([sequence], [len(rows)], [np.array(rows, np.float32)], range(len(rows)), samplings=samplings)[0]


def begun(links, size, top=None):
    chain = SamplerChain(links)
    chain.reset(history_of(size))
    return chain._bind(size).begin(top)


@each_tuned_backend
@pytest.mark.parametrize("size", [7, 64, 100, 1031, 9000])
def test_the_bits_are_the_references(name, size):
    rows = [logits_of(kind, size) for kind in KINDS for _ in FILTERS]
    chains = [[sampler] for _ in KINDS for sampler in FILTERS]
    chains += [[*links, CHOOSERS[index % len(CHOOSERS)]] for index, links in enumerate(chains)]
    ours, theirs = ([begun(links, size, top=5) for links in chains] for _ in range(2))
    tokens = run(name, 2 * rows, ours, threads=3)
    assert_same_bits(tokens, run("reference", 2 * rows, theirs))
    for links, token, actual, expected in zip(chains, tokens, ours, theirs, strict=True):
        assert (actual.token, actual.next_state) == (None if token < 0 else token, expected.next_state)
        assert (actual.score(0), actual.top_scores()) == (expected.score(0), expected.top_scores())
        if token < 0:
            assert_same_bits(actual.candidates(), expected.candidates(), links)


@each_backend
@pytest.mark.parametrize("kind", KINDS)
def test_scores_are_log_probabilities(name, kind):
    logits = logits_of(kind, 3001)
    expected = logits - np.logaddexp.reduce(logits.astype(float))
    samplings = [Sampling(Samplers(3001, []), top=top, target=target) for top, target in [(0, 1), (1024, 3000)]]
    run(name, [logits, logits], samplings)
    assert [samplings[0].score(1), samplings[1].score(3000)] == pytest.approx(expected[[1, 3000]], abs=3e-6)
    best = np.argsort(-logits, kind="stable")[: min(1024, np.isfinite(logits).sum())]
    assert list(samplings[1].top_scores()) == best.tolist()
    assert list(samplings[1].top_scores().values()) == pytest.approx(expected[best], abs=3e-6)


@each_backend
@pytest.mark.parametrize(("poison", "message"), [(np.nan, "NaN"), (np.inf, "hold infinity")])
def test_a_non_finite_logit_fails_its_row_alone_wherever_it_is(name, poison, message):
    rows = np.where(np.eye(140, 139), poison, -np.arange(139))
    samplings = [begun([Greedy()], 139) for _ in rows]
    assert run(name, rows, samplings).tolist() == [-1] * 139 + [0]
    for sampling in samplings[:-1]:
        with pytest.raises(SamplingError, match=message):
            _ = sampling.token


@each_backend
def test_extreme_logits(name):
    rows = [[-3e38, 3e38, 0], [-3e38, -3e38, -np.inf], [1e-45, 0, -1e-45], [-np.inf] * 3]
    for chooser in CHOOSERS:
        tokens = run(name, rows, [begun([chooser], 3) for _ in rows])
        assert 0 <= tokens[1] < 2 and tokens[3] == -1 and tokens[:3].min() >= 0
        assert tokens[0] == 1 or isinstance(chooser, AdaptiveP)


def test_bad_steps_are_refused():
    rows = np.zeros((2, 8))
    for samplings, message in [
        ([], "no sampling"),
        ([begun([], 8)], "each output row"),
        ([begun([], 8), begun([], 9)], "row 1 has no sampling for this vocabulary"),
        ([begun([], 8), Sampling(Samplers(8, []), top=0, target=8)], "outside the vocabulary"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            run("reference", rows, samplings)
    with pytest.raises(ArgumentError, match="at most 1 output rows"):
        run("reference", rows, [begun([], 8)] * 2, max_outputs=1)
    with pytest.raises(ArgumentError, match=r"sample: needs F32 \[outputs"):
        ops.sample(ops.Graph().input((ops.TOKENS, 8)))
    with pytest.raises(ArgumentError, match="ascend"):
        begun([], 8).run(get_backend("reference"), np.zeros(2, np.float32), np.array([3, 3], np.int32))
