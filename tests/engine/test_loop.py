"""Generations that share the step loop give what each would alone."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

import pyllm
from pyllm.engine.runner import Runner
from pyllm.errors import CancelledError, ContextFullError, StateError
from pyllm.text.replies import ReplyReader
from tests.support.forward import random_ids

OPTIONS = {"max_tokens": 40, "seed": 3, "ignore_eos": True}
PROMPTS = [random_ids(1 + 13 * index % 90, seed=index) for index in range(40)]
PAGE_BYTES = 16384  # For 64 tokens.


@pytest.fixture(scope="module")
def alone(path):
    return [pyllm.load(path, threads=1).generate(prompt, **OPTIONS).tokens for prompt in PROMPTS]


@pytest.fixture
def steps(monkeypatch):
    """For each step that succeeds, how many tokens each sequence gave it."""
    steps, run = [], Runner.sample

    def record(self, works):
        logits = run(self, works)
        steps.append([len(work.tokens) for work in works])
        return logits

    monkeypatch.setattr(Runner, "sample", record)
    return steps


def tokens_of(results):
    return [result.tokens for result in results]


def joined(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


def test_a_list_runs_together(path, alone, steps):
    model = pyllm.load(path, threads=1, batch_size=100)
    assert tokens_of(model.generate(PROMPTS, **OPTIONS)) == alone
    assert (max(map(len, steps)), max(map(sum, steps))) == (32, 100)
    chunks = list(model.generate(PROMPTS[:3], stream=True, **OPTIONS))
    assert [joined(chunk for chunk in chunks if chunk.index == index) for index in range(3)] == alone[:3]
    assert tokens_of(model.generate(PROMPTS[:1], **OPTIONS)) == alone[:1]


def test_a_list_of_conversations(model):
    conversations = [[{"role": "user", "content": text}] for text in ("Hello", "the world")]
    assert tokens_of(model.chat(conversations, **OPTIONS)) == [
        model.chat(each, **OPTIONS).tokens for each in conversations
    ]


@pytest.mark.parametrize("cache_bytes", [None, 4 * PAGE_BYTES])
def test_many_threads(path, alone, cache_bytes):
    model, start = pyllm.load(path, threads=1, cache_bytes=cache_bytes), threading.Barrier(8)

    def generate(prompt):
        start.wait()
        return model.generate(prompt, **OPTIONS)

    with ThreadPoolExecutor(8) as pool:
        assert tokens_of(pool.map(generate, PROMPTS)) == alone


def test_a_small_cache_makes_requests_wait_and_recompute(path, alone, steps):
    model = pyllm.load(path, threads=1, cache_bytes=3 * PAGE_BYTES)
    assert tokens_of(model.generate(PROMPTS, **OPTIONS)) == alone
    assert sum(map(sum, steps)) > sum(len(prompt) + 39 for prompt in PROMPTS)


def test_a_request_that_outgrows_the_cache_alone(path, alone):
    model = pyllm.load(path, threads=1, cache_bytes=PAGE_BYTES, batch_size=16)
    with pytest.raises(ContextFullError, match="cache_bytes") as kept:
        model.generate([1] * 65)
    results = model.generate([PROMPTS[3], PROMPTS[1]], **OPTIONS)
    assert tokens_of(results) == [alone[3][: 65 - len(PROMPTS[3])], alone[1]]
    assert results[0].finish_reason == "length" and kept.tb is not None


def test_an_abandoned_stream_costs_nothing_more(model, alone, steps):
    model.generate(PROMPTS[2], stream=True)
    for _ in model.generate(PROMPTS, stream=True, **OPTIONS):
        break
    assert model.generate(PROMPTS[1], **OPTIONS).tokens == alone[1]
    assert [len(step) for step in steps[1:]] == [1] * 40


def test_a_paused_stream_misses_nothing(model, alone):
    stream = model.generate(PROMPTS[1], stream=True, **OPTIONS)
    first = next(stream)
    assert model.generate(PROMPTS[2], **OPTIONS).tokens == alone[2]
    assert joined([first, *stream]) == alone[1]


def test_a_long_prompt_does_not_stall_a_stream(path, steps):
    model = pyllm.load(path, threads=1, batch_size=16)
    stream = model.generate([1], stream=True, **OPTIONS)
    next(stream)
    model.generate([2] * 150, max_tokens=1)
    assert steps[1:] == [[1, 15]] * 10


def test_the_next_turn_reuses_the_last(path, model, steps):
    messages = [{"role": "user", "content": "Hello " * 40}]
    first = model.chat(messages, **OPTIONS)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And?"}]
    steps.clear()
    second = model.chat(messages, **OPTIONS)
    assert first.usage.cached_tokens == 0
    assert second.usage.cached_tokens >= first.usage.prompt_tokens
    assert steps[0] == [second.usage.prompt_tokens - second.usage.cached_tokens]
    again, cold = model.chat(messages, **OPTIONS), pyllm.load(path).chat(messages, **OPTIONS)
    assert again.usage.cached_tokens == again.usage.prompt_tokens - 1
    assert second.tokens == again.tokens == cold.tokens


def interrupt(monkeypatch, owner, name, call):
    """Makes one call of a method, counting from 0, end in Ctrl-C."""
    original, calls = getattr(owner, name), itertools.count()

    def method(*arguments):
        result = original(*arguments)
        if next(calls) == call:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, method)


def test_ctrl_c_in_a_prompt_keeps_its_prefix_and_spares_other_streams(path, alone, monkeypatch):
    model = pyllm.load(path, threads=1, batch_size=16)
    other = model.generate(PROMPTS[0], stream=True, **OPTIONS)
    first = next(other)
    interrupt(monkeypatch, Runner, "sample", 1)
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPTS[6], **OPTIONS)
    again = model.generate(PROMPTS[6], **OPTIONS)
    assert (again.tokens, again.usage.cached_tokens) == (alone[6], 30)
    assert joined([first, *other]) == alone[0]


def test_ctrl_c_never_leaves_a_gap_in_another_stream(model, monkeypatch):
    other = model.generate(PROMPTS[0], stream=True, **OPTIONS)
    next(other)
    interrupt(monkeypatch, ReplyReader, "push", 0)
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPTS[6], **OPTIONS)
    with pytest.raises(CancelledError):
        list(other)


def test_logits_that_are_not_numbers_fail_only_their_request(write, alone):
    path, unused = write(), max({*range(270)} - {*PROMPTS[0], *PROMPTS[1], *alone[0], *alone[1]})
    next(each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "token_embd.weight").data[unused] = np.nan
    model = pyllm.load(path, threads=1)
    other = model.generate(PROMPTS[1], stream=True, **OPTIONS)
    first = next(other)
    with pytest.raises(pyllm.Error, match="NaN"):
        model.generate([1] * 30 + [unused])
    assert joined([first, *other]) == alone[1]
    # This one takes over pages that held NaN.
    assert model.generate(PROMPTS[0], **OPTIONS).tokens == alone[0]


@pytest.mark.parametrize("within_a_step", [False, True])
def test_closing_ends_streams(model, monkeypatch, within_a_step):
    stream, run = model.generate([1], stream=True, **OPTIONS), Runner.sample
    next(stream)
    if within_a_step:
        monkeypatch.setattr(Runner, "sample", lambda *arguments: model.close() or run(*arguments))
    else:
        model.close()
    with pytest.raises(StateError, match="model is closed"):
        list(stream)
