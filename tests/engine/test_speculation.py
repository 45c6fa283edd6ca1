"""Drafts change the time, and never a token."""

import itertools
import random

import numpy as np
import pytest

import pyllm
from pyllm.engine.draft_model import DraftModel
from pyllm.engine.pace import Pace
from pyllm.errors import ArgumentError, StateError, UnsupportedError
from pyllm.samplers import Dist, TopK
from tests.support.forward import random_ids
from tests.support.interrupts import cancelling
from tests.support.memories import VOCABULARY, each_kind, load_fixture
from tests.support.vocabulary import bpe_metadata

PROMPT = random_ids(20, VOCABULARY) * 2
GREEDY = {"temperature": 0, "max_tokens": 60, "ignore_eos": True}
# Few tokens are left to choose from, so that n-grams are often right and often wrong.
FEW = {"logit_bias": dict.fromkeys([3, 4, 5], 90), "seed": 5, "max_tokens": 60, "ignore_eos": True}


def with_costs(monkeypatch, token, draft):
    """As shares of a step of one token."""

    def note(pace, *_):
        pace._weight, pace._tokens, pace._seconds, pace.seconds_per_token = 1, 1, 1, token

    monkeypatch.setattr(Pace, "note_decoding", note)
    monkeypatch.setattr(Pace, "is_known", property(lambda pace: note(pace) or True))
    monkeypatch.setattr(DraftModel, "seconds_per_token", lambda *_: draft)


@pytest.fixture
def cheap(monkeypatch):
    with_costs(monkeypatch, 0.001, 0.001)


def same(found, expected):
    fields = ("text", "tokens", "logprobs", "finish_reason")
    return all(getattr(found, name) == getattr(expected, name) for name in fields)


@each_kind
@pytest.mark.parametrize("temperature", [0, 0.7, 3])
def test_ngrams_on_every_kind_of_memory(test_data, cheap, kind, temperature):
    model, options = (
        load_fixture(test_data, kind),
        FEW | {"temperature": temperature, "frequency_penalty": 1, "logprobs": 2},
    )
    expected, found = (model.generate(PROMPT, draft=draft, **options) for draft in (None, "ngram"))
    assert same(found, expected)
    assert 0 < found.usage.accepted_tokens < found.usage.drafted_tokens
    assert same(
        model.generate(PROMPT + found.tokens, **options),
        load_fixture(test_data, kind).generate(PROMPT + found.tokens, **options),
    )


@each_kind
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_rounded_copy_as_the_draft(test_data, cheap, steps, kind, temperature):
    model, draft = load_fixture(test_data, kind), load_fixture(test_data, kind, kv_type="q4_0", quantize="q4_0")
    options, prompts = GREEDY | {"temperature": temperature, "seed": 2, "logprobs": 1}, [PROMPT, PROMPT[:3], [7]]
    prompts += [PROMPT[::-1], [11, 12], [23]]
    found = model.generate(prompts, draft=draft, draft_tokens=5, **options)
    assert all(map(same, found, model.generate(prompts, **options)))
    assert 0 < sum(each.usage.accepted_tokens for each in found) < sum(each.usage.drafted_tokens for each in found)


@each_kind
def test_a_perfect_draft_is_always_accepted_at_any_temperature(test_data, cheap, kind):
    model = load_fixture(test_data, kind)
    usage = model.generate(
        PROMPT, draft=model, draft_tokens=3, max_tokens=41, temperature=2, repeat_penalty=1.3, ignore_eos=True
    ).usage
    assert usage.accepted_tokens == usage.drafted_tokens == 30


@pytest.mark.parametrize(
    "options",
    [
        {"repeat_penalty": 1.2, "dry_multiplier": 0.5, "xtc_probability": 0.5},
        {"mirostat": 2},
        {"adaptive_target": 0.4},
        {"regex": "(a[bc] then d[ef]{1,3}, ){30}", "ignore_eos": None, "logit_bias": None},
        {"regex": "(a[bc] then d[ef]{1,3}, ){30}", "ignore_eos": None, "logit_bias": None, "logprobs": 3},
        {
            "sampler": [
                TopK(5),
                lambda tokens, logits: logits + len(tokens) % 3 * (np.arange(len(logits)) % 2),
                Dist(),
            ],
            "logit_bias": None,
        },
        {"prompt_logprobs": 1},
    ],
    ids=range(7),
)
def test_every_kind_of_sampler(model, cheap, options):
    expected = model.generate("ab then de, ", **FEW | options)
    for draft in ("ngram", model):
        found = model.generate("ab then de, ", draft=draft, **FEW | options)
        assert same(found, expected) and found.usage.drafted_tokens > 0
        assert found.usage.accepted_tokens > 0 or (draft is model and "regex" in options)  # It does not see the mask.


def test_an_end_within_a_draft(model, cheap):
    options = GREEDY | {"max_tokens": 30}
    text = model.generate("Hi", **options).text
    for stop in (text[5:7], text[11:14]):
        assert same(model.generate("Hi", draft=model, stop=stop, **options), model.generate("Hi", stop=stop, **options))
    for count in range(8):
        assert len(model.generate("Hi", draft=model, **GREEDY | {"max_tokens": count}).tokens) == count


@pytest.mark.parametrize("limits", [{"batch_size": 3}, {"n_ctx": 70}, {"cache_bytes": 60_000}], ids=str)
@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_drafts_stay_within_the_limits_of_both_models(test_data, cheap, kind, limits):
    tight, roomy = load_fixture(test_data, kind, **limits), load_fixture(test_data, kind)
    for model, draft in [(tight, roomy), (roomy, tight)]:
        expected = model.generate([PROMPT[:9], [1]], **GREEDY)
        assert all(map(same, model.generate([PROMPT[:9], [1]], draft=draft, **GREEDY), expected))


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_an_interrupt_leaves_no_guess_in_the_cache(test_data, cheap, monkeypatch, kind):
    model, cold = load_fixture(test_data, kind), load_fixture(test_data, kind, prefix_cache_bytes=0)
    expected = cold.generate(PROMPT, logprobs=1, **GREEDY)
    for batch in range(1, 12):
        stream = model.generate(
            PROMPT, stream=True, draft=load_fixture(test_data, "qwen3"), draft_tokens=3, logprobs=1, **GREEDY
        )
        first = next(stream)
        with cancelling(batch), pytest.raises(KeyboardInterrupt):
            model.generate([1], **GREEDY)
        assert [each for chunk in (first, *stream) for each in chunk.logprobs] == expected.logprobs


def test_a_decoder_guesses_from_its_encoders_input_too(test_data, cheap):
    model = load_fixture(test_data, "t5")
    found = model.generate([3, 4, 5, 3, 3], draft="ngram", temperature=1, **FEW)
    assert same(found, model.generate([3, 4, 5, 3, 3], temperature=1, **FEW)) and found.usage.accepted_tokens > 0


def test_it_backs_off_from_guesses_that_fail_or_cost_too_much(model, write, monkeypatch):
    options, stranger = GREEDY | {"max_tokens": 400, "temperature": 3, "top_k": 0, "seed": 0}, pyllm.load(write(seed=9))

    def drafted(draft, token, cost, **more):
        with_costs(monkeypatch, token, cost)
        return model.generate([1], draft=draft, **options | more).usage.drafted_tokens

    assert drafted("ngram", 0.15, 0) < 20
    assert 0 < drafted(stranger, 0.15, 0.1, temperature=0, repeat_penalty=1.5) < 60
    assert drafted(model, 0.15, 0.1) > 300
    assert drafted(model, 0.15, 1) == 0


def test_the_pace_learns_what_a_token_costs():
    pace, chance = Pace(), random.Random(0)
    for cost in (0.4, 0.05):
        for tokens in itertools.islice(itertools.cycle([1, 1, 5, 9]), 300):
            pace.note_decoding(tokens, (1 + cost * tokens) * chance.uniform(0.95, 1.05))
        for _ in range(500):  # Steps of one size say nothing about it.
            pace.note_decoding(1, (1 + cost) * chance.uniform(0.95, 1.05))
        assert pace.seconds_per_token == pytest.approx(cost, rel=0.2)


def test_a_draft_model_must_have_the_same_vocabulary(model, write, cheap):
    tokens = list(bpe_metadata()["tokenizer.ggml.tokens"])
    tokens[65], tokens[66] = tokens[66], tokens[65]
    with pytest.raises(ArgumentError, match="another vocabulary: its token 65"):
        model.generate("Hi", draft=pyllm.load(write(metadata={"tokenizer.ggml.tokens": tokens})))
    with pytest.raises(ArgumentError, match="another vocabulary: it has 300 tokens"):
        model.generate("Hi", draft=pyllm.load(write(vocabulary=False, vocab_size=300)))
    padded = pyllm.load(write(vocab_size=320))
    for target, draft in [(model, padded), (padded, model)]:
        assert same(target.generate("Hi", draft=draft, **GREEDY), target.generate("Hi", **GREEDY))


def test_what_cannot_draft_is_refused(model, path, test_data):
    for options in (
        {"draft": "model.gguf"},
        {"draft": True},
        {"draft_tokens": 4},
        {"draft": "ngram", "draft_tokens": -1},
    ):
        with pytest.raises(ArgumentError, match="draft"):
            model.generate("Hi", **options)
    for name in ("t5", "bert", "llada-moe"):
        with pytest.raises(UnsupportedError, match="continue a text"):
            model.generate("Hi", draft=load_fixture(test_data, name))
    with pytest.raises(UnsupportedError, match="embeddings"):
        model.generate(np.ones((1, 64)), draft=model)
    (closed := pyllm.load(path)).close()
    with pytest.raises(StateError, match="draft model is closed"):
        model.generate("Hi", draft=closed)


def test_a_draft_model_reads_a_long_prompt_in_pieces(model, path, monkeypatch, steps):
    with_costs(monkeypatch, token=0.05, draft=0.05)
    prompt, expected = random_ids(400), model.generate(random_ids(400), **GREEDY).tokens
    steps.clear()
    result = model.generate(prompt, draft=pyllm.load(path, threads=1), **GREEDY)
    assert result.tokens == expected and result.usage.accepted_tokens > 30
    assert max(map(sum, steps)) == 128


def test_requests_go_on_when_their_draft_model_is_closed(path, monkeypatch):
    with_costs(monkeypatch, token=0.05, draft=0.05)
    model, draft = pyllm.load(path, threads=1, parallel=1), pyllm.load(path, threads=1)
    stream = model.generate([[1], [2]], draft=draft, stream=True, **GREEDY)
    next(stream)
    draft.close()
    results = [chunk.completion.tokens for chunk in stream if chunk.completion]
    assert results == [each.tokens for each in model.generate([[1], [2]], **GREEDY)]
