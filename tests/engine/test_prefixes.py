"""What one request has computed, another does not."""

import numpy as np
import pytest

import pyllm
from pyllm.engine.generator import Shape
from pyllm.engine.runner import Runner
from pyllm.errors import ArgumentError, SamplingError
from tests.support.forward import random_ids
from tests.support.interrupts import cancelling
from tests.support.memories import VOCABULARY, each_kind, load_fixture
from tests.support.models import PAGE_BYTES

A, B, C = (random_ids(length, VOCABULARY, seed) for seed, length in enumerate([150, 40, 35]))
OPTIONS = {"max_tokens": 6, "seed": 1, "ignore_eos": True, "logprobs": 2}


def scheduler_of(model):
    return model._generator.loop()._scheduler


def cached(model, prompt):
    return model.generate(prompt, max_tokens=1).usage.cached_tokens


@each_kind
def test_a_common_beginning_is_read_once(test_data, kind, steps):
    model, cold = load_fixture(test_data, kind), load_fixture(test_data, kind, prefix_cache_bytes=0)
    prompts = [A + B, A + C, A + C, A + B[::-1]]
    expected = [cold.generate(prompt, **OPTIONS) for prompt in prompts]
    steps.clear()
    results = [model.generate(prompt, **OPTIONS) for prompt in prompts]
    assert [each.logprobs for each in results] == [each.logprobs for each in expected]
    counts = [each.usage.cached_tokens for each in results]
    assert counts[0] == 0 and 128 <= counts[1] <= 150 and counts[2:] == [184, 150]
    assert sum(map(sum, steps)) == sum(map(len, prompts)) - sum(counts) + 4 * 5
    assert cached(model, A + B + results[0].tokens + C) == 195
    assert not any(each.usage.cached_tokens for each in expected)


@each_kind
@pytest.mark.parametrize("prefix_cache_bytes", [None, 0])
def test_requests_that_arrive_together_wait_for_the_first(test_data, kind, prefix_cache_bytes, steps):
    model = load_fixture(test_data, kind, batch_size=50, prefix_cache_bytes=prefix_cache_bytes)
    prompts = [A + B, A + C, A + C + B, A[:70] + C, B]
    results = model.generate(prompts, **OPTIONS)
    assert [each.usage.cached_tokens for each in results] == [0, 150, 184, 70, 0]
    assert sum(map(sum, steps)) == sum(map(len, prompts)) - 404 + 5 * 5
    cold = load_fixture(test_data, kind, prefix_cache_bytes=0)
    assert [each.logprobs for each in results] == [cold.generate(prompt, **OPTIONS).logprobs for prompt in prompts]


@each_kind
def test_completions_share_their_prompt_and_differ(test_data, kind, steps):
    options = OPTIONS | {"temperature": 5, "top_k": 0}
    results = load_fixture(test_data, kind, prefix_cache_bytes=0).generate([B[:9], A], n=3, **options)
    assert [each.usage.cached_tokens for each in results] == [0, 8, 8, 0, 149, 149]
    assert sum(map(sum, steps)) == 8 + 149 + 6 * 6
    assert len({tuple(each.tokens) for each in results}) == 6
    one_by_one = load_fixture(test_data, kind, parallel=1)
    assert [each.logprobs for each in one_by_one.generate(A, n=3, **options)] == [each.logprobs for each in results[3:]]
    assert one_by_one.generate(A, **options).tokens == results[3].tokens


def test_completions_share_embeddings_and_an_encoders_input(model, test_data, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(20, 64))
    assert [each.usage.cached_tokens for each in model.generate([rows, -rows], n=2, **OPTIONS)] == [0, 19, 0, 19]
    assert cached(model, rows) == 0
    t5 = load_fixture(test_data, "t5")
    expected, encode, inputs = [t5.generate(each, **OPTIONS).logprobs for each in (B, C)], Runner.after_encoding, []
    monkeypatch.setattr(
        Runner, "after_encoding", lambda self, work, number: inputs.append(work) or encode(self, work, number)
    )
    assert [each.logprobs for each in t5.generate([B, C], n=2, **OPTIONS)] == [expected[0]] * 2 + [expected[1]] * 2
    assert len(inputs) == 2


@each_kind
@pytest.mark.parametrize("fails", [False, True])
def test_a_prompt_that_ends_in_its_second_chunk_leaves_a_right_prefix(test_data, kind, fails):
    model = load_fixture(test_data, kind, batch_size=100)
    if fails:
        with pytest.raises(SamplingError):
            model.generate(A, sampler=[lambda logits: logits * np.nan, pyllm.samplers.Greedy()])
    else:
        with cancelling(1), pytest.raises(KeyboardInterrupt):
            model.generate(A)
    result = model.generate(A + B, **OPTIONS)
    assert result.usage.cached_tokens == (150 if fails else 100)
    assert result.logprobs == load_fixture(test_data, kind).generate(A + B, **OPTIONS).logprobs


def test_a_follower_outlives_its_leader(path):
    model = pyllm.load(path, threads=1, batch_size=16)
    leader, follower = (model._prepare_completion(A + rest, Shape(1, False), OPTIONS).job for rest in (B, C))
    loop, scheduler = model._generator.loop(), scheduler_of(model)
    loop.submit(leader)
    loop.submit(follower)
    scheduler.step()
    leader.adapters = None
    while not follower.is_computed:
        scheduler.step()
    [result] = follower.conclude()
    assert (result.usage.cached_tokens, result.logprobs) == (16, pyllm.load(path).generate(A + C, **OPTIONS).logprobs)


def test_the_least_recently_used_goes_first(path):
    model = pyllm.load(path, threads=1, prefix_cache_bytes=3 * PAGE_BYTES)
    prompts = {name: [ord(name)] * 50 for name in "abcd"}
    assert [cached(model, prompts[name]) for name in "abcadacb"] == [0, 0, 0, 49, 0, 49, 49, 0]
    assert cached(model, [1] * 200) == cached(model, [1] * 200) == 0, "it is larger than the limit"
    scheduler_of(model).step()
    assert scheduler_of(model)._runner.cache.used_bytes <= 3 * PAGE_BYTES


def test_by_default_the_latest_stays_whatever_its_size(path):
    model = pyllm.load(path, threads=1, cache_bytes=4 * PAGE_BYTES)
    assert [cached(model, prompt) for prompt in (A, A, [1] * 250, [1] * 250, A)] == [0, 149, 0, 249, 0]


def test_the_number_of_entries_is_bounded(model):
    model.generate([[first, second] for first in range(40) for second in range(30)], max_tokens=1)
    assert len(scheduler_of(model)._prefixes._keys) == 1024


@pytest.mark.parametrize("options", [{"parallel": 0}, {"prefix_cache_bytes": -1}, {"snapshots": -1}], ids=str)
def test_bad_limits(path, options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        pyllm.load(path, **options)


@pytest.mark.parametrize("kind", ["window", "recurrent", "hybrid"])
def test_a_context_rewinds_from_its_snapshots(test_data, kind, monkeypatch):
    model, ids = load_fixture(test_data, kind, n_ctx=1024), random_ids(900, VOCABULARY)
    expected, run, read = model.context().decode(ids, logits="all"), Runner.run, []

    def recomputed(snapshots, length):
        context = model.context(snapshots=snapshots)
        context.decode(ids[:800])
        for token in ids[800:]:
            context.decode([token])
        read.clear()
        context.rewind(0, length)
        count = sum(read)
        np.testing.assert_array_equal(context.decode([ids[length]]), expected[length : length + 1])
        return count

    def counting(self, works, *rest):
        read.extend(len(work.tokens) for work in works)
        return run(self, works, *rest)

    monkeypatch.setattr(Runner, "run", counting)
    assert [recomputed(None, 799), recomputed(None, 810), recomputed(8, 600), recomputed(0, 799)] == [0, 11, 88, 799]


@each_kind
def test_a_short_opening_before_a_long_document_is_reused(test_data, kind):
    model = load_fixture(test_data, kind, n_ctx=2048)
    cached(model, A + random_ids(1700, VOCABULARY, 5))
    assert cached(model, A + C) >= 128
