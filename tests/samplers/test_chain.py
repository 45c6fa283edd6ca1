"""`SamplerChain` on the host."""

import copy
import pickle
import re
import sys

import numpy as np
import pytest

import pyllm
from pyllm import SamplerChain, samplers
from pyllm.errors import ArgumentError, GrammarError, SamplingError
from pyllm.samplers import (
    DRY,
    XTC,
    Dist,
    Grammar,
    Greedy,
    LogitBias,
    MinP,
    Mirostat,
    MirostatV2,
    Penalties,
    Temperature,
    TopK,
    TopP,
)
from tests.samplers.cases import logits_of, survivors
from tests.support.vocabulary import VOCAB_SIZE, bpe_metadata, write_vocabulary_gguf

ROWS = [logits_of("random", VOCAB_SIZE, seed) / 2 for seed in range(40)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("samplers") / "vocabulary.gguf"
    write_vocabulary_gguf(path, bpe_metadata())
    return pyllm.Tokenizer.load(path)


def drawn(chain, rows=ROWS):
    return [chain.sample(row) for row in rows]


def unchanged(logits):
    return logits


def test_a_clone_goes_on_as_the_chain_does_and_apart_from_it(tokenizer):
    chain = SamplerChain([Grammar(regex="([a-m][n-z])*!"), Penalties(1.5), XTC(0.5), MirostatV2()], tokenizer=tokenizer)
    rows = [np.where(np.arange(VOCAB_SIZE) == ord("!"), -np.inf, row) for row in ROWS]
    drawn(chain, rows[:7])
    twins = chain.clone(), copy.copy(chain), copy.deepcopy(chain), pickle.loads(pickle.dumps(chain))
    expected = drawn(chain, rows)
    assert [drawn(twin, rows) for twin in twins] == [expected] * 4


def test_a_pickle_keeps_functions_and_tells_the_prompt_from_the_text(tokenizer):
    chain = SamplerChain([np.negative, DRY(2), Penalties(presence=3), Dist()], tokenizer=tokenizer)
    chain.reset(prompt=drawn(chain.clone(), ROWS[:9]))
    assert drawn(pickle.loads(pickle.dumps(chain))) == drawn(chain)


def test_reset_forgets_everything_but_given_seeds():
    seeded, unseeded = SamplerChain([Penalties(2), Mirostat(seed=4)]), SamplerChain([Dist()])
    first = drawn(seeded), drawn(unseeded)
    assert drawn(seeded) != first[0]
    seeded.reset(), unseeded.reset()
    assert drawn(seeded) == first[0] and drawn(unseeded) != first[1]


def test_a_chain_changes_like_a_list_and_keeps_its_history():
    chain, logits = SamplerChain([Penalties(presence=10), TopK(3)]), [3, 2, 1, 0]
    chain.reset(prompt=[0])
    chain.accept(1)
    assert chain.sample(logits).tokens.tolist() == [2, 3, 0]
    chain[-1] = TopK(2)
    assert chain.sample(logits).tokens.tolist() == [2, 3]
    chain.append(Greedy())
    chain.insert(0, LogitBias({"3": 5}))
    assert chain.sample(logits) == 3
    del chain[1]
    assert list(chain) == [LogitBias({3: 5}), TopK(2), Greedy()] and len(chain) == 3


def test_a_function_may_be_annotated_for_a_type_checker_alone():
    missing, functions = "Missing" if sys.version_info >= (3, 14) else "'Missing'", {}
    exec(f"def negated(logits: {missing}): return -logits", functions)
    assert SamplerChain([functions["negated"], Greedy()]).sample([3, 1, 2]) == 1


def test_without_a_chooser_it_gives_the_candidates():
    candidates = SamplerChain([TopK(2), Temperature(0.5)]).sample(np.log([[0.1, 0.2, 0.3, 0.4]]))
    assert candidates.tokens.tolist() == [3, 2] and len(candidates) == 2
    assert candidates.probabilities == pytest.approx([16 / 25, 9 / 25])
    assert candidates.logits == pytest.approx(2 * np.log([0.4, 0.3]))


def test_samplers_after_the_choice_do_not_run():
    late = [lambda logits: 1 / 0, Grammar(regex="a"), LogitBias({10**6: 1}), Greedy()]
    assert drawn(SamplerChain([Dist(1), *late])) == drawn(SamplerChain([Dist(1)]))


def test_printing():
    chain = SamplerChain([TopK(40), unchanged, TopP(0.9, min_keep=2), Dist(seed=1), Greedy()])
    assert str(chain) == "SamplerChain([TopK(k=40), unchanged, TopP(p=0.9, min_keep=2), Dist(seed=1), Greedy()])"
    places = [line.split()[0] for line in chain.describe().splitlines()]
    assert places == ["graph", "--", "host", "host", "host", "--", "unused"]
    assert SamplerChain([TopK(1)]).describe() == "graph  TopK(k=1)\n-- gives the candidates, because no sampler chooses"


def test_a_python_sampler_sees_the_survivors_and_can_change_them():
    seen = []

    def in_place(tokens, logits):
        seen.append((tokens.tolist(), logits.tolist()))
        logits[0] = 9

    chain = SamplerChain([TopK(2), in_place, lambda logits: list(-logits.clip(-20)), Greedy()])
    chain.reset([2, 2])
    assert [chain.sample([0, 1, 2, 3]), chain.sample([0, 3, 2, 1])] == [1, 3]
    assert seen == [([2, 2], [-np.inf, -np.inf, 2, 3]), ([2, 2, 1], [-np.inf, 3, 2, -np.inf])]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda logits: logits * np.nan, "after the sampler <lambda>, because the logits hold NaN"),
        (lambda logits: logits - np.inf, "no token is left"),
        (lambda logits: logits.astype(float) * 1e300, "infinity"),
        (lambda logits: logits[1:], r"must return \d+ logits"),
        (lambda logits: "text", "'text'"),
        (lambda logits: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_failing_python_sampler_leaves_the_chain_as_it_was(function, message):
    chain = SamplerChain([Penalties(2), function, MirostatV2(seed=1)])
    with pytest.raises(SamplingError, match=message):
        chain.sample(ROWS[0])
    del chain[1]
    assert drawn(chain) == drawn(SamplerChain([Penalties(2), MirostatV2(seed=1)]))


def test_a_grammar_follows_accepted_tokens_and_refuses_others(tokenizer):
    chain = SamplerChain([Grammar(regex="x[ab]y"), Greedy()], tokenizer=tokenizer)
    chain.reset(prompt=[1, 2])
    chain.accept(ord("x"))
    assert sorted(chain.candidates(ROWS[0]).tokens) == [*b"ab"]
    with pytest.raises(GrammarError):
        chain.accept(ord("y"))
    chain.accept(ord("b"))
    assert chain.sample(ROWS[0]) == ord("y")
    assert chain.sample(ROWS[0]) in tokenizer.end_ids


def test_a_python_sampler_cannot_undo_a_grammar(tokenizer):
    chain = SamplerChain([Grammar(regex="a"), np.zeros_like, Greedy()], tokenizer=tokenizer)
    with pytest.raises(SamplingError, match="grammar had ruled out"):
        chain.sample(ROWS[0])


@pytest.mark.parametrize(
    ("breakers", "repeated"), [([], 6), (["x"], 6), ([":"], 3), (["b:c"], 2), (["b:x"], 6), (["!"], 0)]
)
def test_breakers_are_found_within_tokens_and_across_them(tokenizer, breakers, repeated):
    chain = SamplerChain([DRY(1, 2, 1, sequence_breakers=breakers)], tokenizer=tokenizer)
    chain.reset([*b"ab:cde!ab:cde"])
    candidates = chain.sample(np.zeros(VOCAB_SIZE))
    assert candidates.logits[candidates.tokens == ord("!")] == (-(2 ** (repeated - 1)) if repeated else 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TopK(1.5), "TopK.k"),
        (lambda: TopP(1.01), "TopP.p"),
        (lambda: MinP(float("nan")), "MinP.p"),
        (lambda: Temperature(-1), "Temperature.temperature"),
        (lambda: Dist(-1), "Dist.seed"),
        (lambda: Mirostat(m=1), "Mirostat.m"),
        (lambda: Penalties(0), "Penalties.repeat"),
        (lambda: DRY(1, base=0.5), "DRY.base"),
        (lambda: DRY(1, sequence_breakers="ab"), "DRY.sequence_breakers"),
        (lambda: DRY(1, sequence_breakers=[""]), "DRY.sequence_breakers[0]"),
        (lambda: samplers.AdaptiveP(0.5, 1), "AdaptiveP.decay"),
        (lambda: LogitBias({1: np.inf}), "LogitBias.biases[1]"),
        (lambda: LogitBias({-1: 1}), "token id"),
        (lambda: LogitBias({1: 1, "1": 2}), "twice"),
        (lambda: Grammar(), "needs one of"),
        (lambda: SamplerChain([TopK]), "such as TopK(40)"),
        (lambda: SamplerChain([lambda: 0]), "must take (logits)"),
        (lambda: SamplerChain(Greedy()), "a list of samplers"),
        (lambda: SamplerChain([Greedy()]).sample(np.zeros((2, 3))), "one row"),
        (lambda: SamplerChain([Greedy()]).sample([]), "one row"),
        (lambda: survivors([LogitBias({5: 1})], np.zeros(5)), "outside the vocabulary of 5"),
        (lambda: survivors([DRY(1)], np.zeros(5)), "tokenizer="),
        (lambda: survivors([Grammar(regex="a")], np.zeros(5)), "tokenizer="),
    ],
)
def test_bad_arguments_are_refused_by_name(make, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        make()
