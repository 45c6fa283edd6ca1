"""Sampler chains in generation and in contexts."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyllm
from pyllm import SamplerChain
from pyllm.engine import program
from pyllm.errors import ArgumentError, SamplingError
from pyllm.samplers import (
    DRY,
    XTC,
    AdaptiveP,
    Dist,
    DynamicTemperature,
    Grammar,
    Greedy,
    LogitBias,
    MinP,
    Mirostat,
    MirostatV2,
    Penalties,
    Temperature,
    TopK,
    TopNSigma,
    TopP,
    Typical,
)
from pyllm.samplers.recipe import SamplingOptions
from tests.support.forward import random_ids

PROMPT = [*b"abcabcab"]
UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
LONG = {"max_tokens": 80, "ignore_eos": True}
CHAINS = [
    [Penalties(1.3, 0.1, 0.1), DRY(1), TopK(40), Typical(0.9), TopP(0.9), XTC(0.5, seed=2), Temperature(0.8), Dist(1)],
    [LogitBias({5: 4}), TopNSigma(2), DynamicTemperature(1, 0.5), Mirostat(3, seed=1)],
    [Grammar(regex="([a-f]{2}, ){30}"), MirostatV2(2, seed=1)],
    [MinP(0.02), AdaptiveP(0.1, seed=1)],
]


def sampled(model, **options):
    return model.generate(PROMPT, **LONG | {"seed": 1} | options).tokens


def on_the_host(model, links, count):
    chain, context, tokens = SamplerChain(links, tokenizer=model.tokenizer), model.context(), []
    chain.reset(PROMPT)
    for _ in range(count):
        tokens.append(chain.sample(context.decode(tokens[-1:] or PROMPT)))
    return tokens


@pytest.mark.parametrize("links", CHAINS, ids=lambda links: type(links[-1]).__name__)
def test_the_tokens_are_the_same_in_the_graph_split_and_on_the_host(model, links):
    expected = on_the_host(model, links, 60)
    options = {"max_tokens": 60, "ignore_eos": not isinstance(links[0], Grammar)}
    assert model.generate(PROMPT, sampler=SamplerChain(links), **options).tokens == expected
    for place in range(len(links)):
        split = [*links[:place], lambda logits: logits, *links[place:]]
        assert model.generate(PROMPT, sampler=split, **options).tokens == expected

    chain, context, tokens = SamplerChain(links), model.context(), []
    chain.reset(PROMPT)
    for _ in expected:
        tokens.append(context.sample(tokens[-1:] or PROMPT, chain))
    assert tokens == expected


def test_each_sequence_has_its_own_chain_and_nothing_replans(model, monkeypatch):
    context, chains = model.context(), {seq: SamplerChain(links) for seq, links in enumerate(CHAINS)}
    for chain in chains.values():
        chain.reset(PROMPT)
    steps = [context.sample_batch(dict.fromkeys(chains, PROMPT), chains)]
    expected = [on_the_host(model, links, 20) for links in CHAINS]
    monkeypatch.setattr(program, "Plan", None)
    for _ in range(19):
        steps.append(context.sample_batch({seq: [token] for seq, token in steps[-1].items()}, chains))
    assert [[step[seq] for step in steps] for seq in chains] == expected
    chains[3][0], chains[3][1] = TopK(3), Temperature(2)
    context.fork(3, 4)
    logits, candidates = context.decode([7], 4)[0], context.sample([7], chains[3], 3)
    assert candidates.tokens.tolist() == np.argsort(-logits)[:3].tolist()
    assert candidates.logits.tolist() == (logits[candidates.tokens] / 2).tolist()


def test_a_failed_sample_changes_no_sequence_and_no_chain(model):
    context = model.context(batch_size=16)
    good, bad = SamplerChain([Dist(1)]), SamplerChain([lambda logits: logits * np.nan, Greedy()])
    context.decode(PROMPT)
    with pytest.raises(SamplingError):
        context.sample_batch({0: random_ids(40), 1: [1]}, {0: good, 1: bad})
    assert (context.length(0), context.length(1)) == (len(PROMPT), 0)
    assert [context.sample(PROMPT, good, 1)] == on_the_host(model, [Dist(1)], 1)
    for chains in ({0: good}, {0: good, 1: good}, {0: good, 1: [Greedy()]}):
        with pytest.raises(ArgumentError, match=r"[cC]hain"):
            context.sample_batch({0: [1], 1: [1]}, chains)


@pytest.mark.parametrize("hook", [lambda logits: logits * np.nan, lambda logits: logits - np.inf, lambda logits: 1 / 0])
def test_a_bad_hook_fails_only_its_own_request(model, hook):
    expected, calls = sampled(model), iter(range(1000))
    bad = model.generate(PROMPT, sampler=[lambda x: x if next(calls) < 3 else hook(x), Greedy()], stream=True, **LONG)
    next(bad)
    assert sampled(model) == expected  # This caller runs the step in which the other's hook fails.
    with pytest.raises(SamplingError):
        list(bad)


def test_one_chain_serves_many_requests_and_stays_as_it_was(model):
    chain, prompts = SamplerChain(CHAINS[0]), [random_ids(count) for count in (3, 9, 20)]
    with ThreadPoolExecutor(3) as pool:
        apart = list(pool.map(lambda prompt: model.generate(prompt, sampler=chain, **LONG).tokens, prompts))
    assert [result.tokens for result in model.generate(prompts, sampler=chain, **LONG)] == apart
    assert len(chain._memory) == 0


def test_keywords_build_the_chain_in_llama_cpp_order(model):
    options = {"temperature": 1.5, "xtc_probability": 0.5, "min_p": 0.02, "top_p": 0.9, "typical_p": 0.95, "top_k": 30}
    options |= {"top_n_sigma": 3, "dry_multiplier": 1, "repeat_penalty": 1.2, "logit_bias": {9: 5}, "min_keep": 2}
    links = [LogitBias({9: 5}), Penalties(1.2), DRY(1), TopNSigma(3), TopK(30), Typical(0.95, 2), TopP(0.9, 2)]
    links += [MinP(0.02, 2), XTC(0.5, min_keep=2), Temperature(1.5), Dist()]
    assert sampled(model, **options) == sampled(model, sampler=links)
    assert sampled(model, mirostat=2, top_k=9) == sampled(model, sampler=[TopK(9), Temperature(0.8), MirostatV2()])
    assert sampled(model, temperature=0, xtc_probability=1) == sampled(
        model, sampler=[TopK(40), TopP(0.95), MinP(0.05), XTC(1), Greedy()]
    )


LOOPING = {"temperature": 0, "dry_multiplier": 0.3, "logit_bias": dict.fromkeys(b"abc:", 20)}
EFFECTS = {
    "temperature": (0.5, {}),
    "top_k": (3, {}),
    "top_p": (0.5, {}),
    "min_p": (0.3, {}),
    "typical_p": (0.3, {}),
    "top_n_sigma": (0.5, {}),
    "logit_bias": ({7: 9}, {}),
    "mirostat": (1, {}),
    "adaptive_target": (0.1, {}),
    **dict.fromkeys(["repeat_penalty", "repetition_penalty", "frequency_penalty", "presence_penalty"], (2, {})),
    "repeat_last_n": (2, {"repeat_penalty": 2}),
    "dry_multiplier": (0, LOOPING),
    "dry_base": (5, LOOPING),
    "dry_allowed_length": (6, LOOPING),
    "dry_penalty_last_n": (4, LOOPING),
    "dry_sequence_breakers": (["a", "b", "c"], LOOPING),
    "xtc_probability": (1, {}),
    "xtc_threshold": (0.02, {"xtc_probability": 1}),
    "min_keep": (20, {"top_p": 0.1}),
    "dynatemp_range": (0.9, {}),
    "dynatemp_exponent": (4, {"dynatemp_range": 0.9}),
    "mirostat_tau": (2, {"mirostat": 2}),
    "mirostat_eta": (1, {"mirostat": 2}),
    "adaptive_decay": (0, {"adaptive_target": 0.2}),
}


@pytest.mark.parametrize("name", SamplingOptions.__annotations__)
def test_every_option_changes_the_result_and_is_checked(model, name):
    value, others = EFFECTS[name]
    assert sampled(model, **UNFILTERED | others | {name: value}) != sampled(model, **UNFILTERED | others)
    for bad in ("1", float("nan"), True):
        with pytest.raises(ArgumentError, match=name):
            sampled(model, **others | {name: bad})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mirostat_tau": 3}, "mirostat_tau would have no effect without mirostat"),
        ({"dry_base": 2}, "without dry_multiplier"),
        ({"repeat_last_n": 8}, "without repeat_penalty or"),
        ({"mirostat": 2, "adaptive_target": 0.5}, "only one"),
        ({"repeat_penalty": 2, "repetition_penalty": 2}, "only one"),
        ({"logit_bias": {10**6: 1}}, "outside the vocabulary"),
        ({"sampler": [Greedy()], "top_k": 3}, "top_k would have no effect"),
        ({"sampler": [TopK(3)]}, "end it with Dist()"),
        ({"sampler": [Dist(1)], "seed": 2}, "seeds of their own"),
        ({"sampler": Greedy()}, "must be a SamplerChain"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"temprature": 1}, "the nearest is temperature"),
        ({"logprobs": 5000}, "logprobs"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused_before_any_work(model, options, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        model.generate(PROMPT, stream=True, **options)


def test_a_whole_set_of_options_with_samplers_switched_off_is_accepted(model):
    off = {
        "mirostat": 0,
        "mirostat_tau": 5,
        "repeat_penalty": 1,
        "repeat_last_n": 64,
        "dry_multiplier": 0,
        "dry_base": 2,
    }
    assert sampled(model, **off, adaptive_target=-1, top_n_sigma=-1, logit_bias={}) == sampled(model)


def test_a_model_can_recommend_penalties_and_mirostat(model, write):
    keys = {"penalty_repeat": 1.5, "penalty_last_n": -1, "mirostat": 2, "mirostat_tau": 2.0}
    other = pyllm.load(write(metadata={f"general.sampling.{key}": value for key, value in keys.items()}))
    assert sampled(other) == sampled(model, repeat_penalty=1.5, repeat_last_n=-1, mirostat=2, mirostat_tau=2)
    assert sampled(other, repeat_penalty=1, mirostat=0) == sampled(model)


def test_penalties_can_leave_out_the_prompt(model):
    prompt, options = list(range(200)), {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    options |= {"presence_penalty": 1000, "repeat_last_n": -1}
    assert not set(model.generate(prompt, **options).tokens) & set(prompt)
    tokens = model.generate(prompt, **options, penalize_prompt=False).tokens
    assert set(tokens) & set(prompt) and len(set(tokens)) == 12
