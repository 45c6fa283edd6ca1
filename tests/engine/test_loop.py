"""Generations that share the step loop give what each would alone."""

import itertools
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

import pyllm
from pyllm.engine.generator import Shape
from pyllm.engine.pace import Pace
from pyllm.engine.request import Request
from pyllm.engine.runner import Runner
from pyllm.errors import CancelledError, ContextFullError, SamplingError, StateError
from pyllm.text.replies import ReplyReader
from tests.support.forward import random_ids
from tests.support.interrupts import interrupt
from tests.support.memories import load_fixture
from tests.support.models import PAGE_BYTES
from tests.support.streams import joined
from tests.support.workloads import bytes_for

OPTIONS = {"max_tokens": 40, "seed": 3, "ignore_eos": True}
PROMPTS = [random_ids(1 + 13 * index % 90, seed=index) for index in range(40)]


@pytest.fixture(scope="module")
def alone(path):
    return [pyllm.load(path, threads=1).generate(prompt, **OPTIONS).tokens for prompt in PROMPTS]


def tokens_of(results):
    return [result.tokens for result in results]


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


def test_a_slow_model_reads_prompts_in_small_pieces_beside_a_stream(model, steps, monkeypatch):
    monkeypatch.setattr(Pace, "note_prompt", lambda *_: None)
    stream = model.generate([1], stream=True, **OPTIONS)
    next(stream)
    model.generate([2] * 96, max_tokens=1)
    stream.close()
    model.generate([3] * 96, max_tokens=1)
    assert steps[1:] == [[1, 32]] * 3 + [[96]]


def test_a_long_list_does_not_shut_out_another_caller(path):
    model = pyllm.load(path, threads=1, parallel=2)
    stream = model.generate(PROMPTS, stream=True, **OPTIONS)
    next(stream)
    model.generate([1], max_tokens=1)
    assert stream.gi_frame.f_locals["job"].made <= 4


def test_a_list_finishes_beside_its_failures(model, alone):
    def fussy(tokens, logits):
        if len(tokens) == len(PROMPTS[1]) + 3 and tokens[0] == PROMPTS[1][0]:
            raise KeyError

    options = {"max_tokens": 9, "ignore_eos": True, "sampler": [fussy, pyllm.samplers.Greedy()]}
    with pytest.raises(SamplingError, match="KeyError") as caught:
        model.generate(PROMPTS[:3], **options)
    first, failure, last = caught.value.completions
    assert failure is caught.value
    assert [first.tokens, last.tokens] == [model.generate(PROMPTS[index], **options).tokens for index in (0, 2)]
    chunks = []
    with pytest.raises(SamplingError):
        chunks.extend(model.generate(PROMPTS[:3], stream=True, **options))
    assert [sum(chunk.index == index for chunk in chunks) for index in range(3)] == [10, 3, 10]


@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_a_preempted_request_needs_no_more_memory_than_it_did_alone(test_data, kind):
    options, prompts = OPTIONS | {"max_tokens": 230}, [[1, 2], [3], [4, 5, 6]]
    model = load_fixture(test_data, kind)
    model = load_fixture(test_data, kind, cache_bytes=bytes_for(model, *[1] * 194))
    results = model.generate(prompts, **options)
    assert [len(tokens) for tokens in tokens_of(results)] == [230] * 3
    assert tokens_of(results) == [model.generate(prompt, **options).tokens for prompt in prompts]


@pytest.mark.parametrize(("is_terminal", "progress"), list(itertools.product([False, True], [None, False, True])))
def test_a_list_shows_its_progress_on_a_terminal(model, monkeypatch, capsys, is_terminal, progress):
    monkeypatch.setattr("pyllm.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    model.generate(PROMPTS[:5], max_tokens=2, progress=progress)
    printed = capsys.readouterr()
    assert ("5/5" in printed.err, printed.out) == (is_terminal if progress is None else progress, "")


def test_a_queue_holds_no_requests_that_have_not_begun(model, monkeypatch):
    alive, most, make = weakref.WeakSet(), [], Request.__init__

    def counting(self, *arguments, **options):
        alive.add(self)
        most.append(len(alive))
        make(self, *arguments, **options)

    monkeypatch.setattr(Request, "__init__", counting)
    model.generate([[index % 200, 1] for index in range(500)], max_tokens=2)
    assert len(most) == 500 and max(most) <= 33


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


def test_a_flood_of_short_prompts_does_not_starve_a_longer_one(path, steps):
    model = pyllm.load(path, threads=1)
    flood = model.generate([random_ids(30, seed=seed) for seed in range(600)], max_tokens=1, stream=True)
    next(flood)
    steps.clear()
    model.generate(random_ids(100), max_tokens=1)
    assert len(steps) <= 4


def test_a_preempted_request_that_is_cancelled_holds_nobody_up(path, steps, monkeypatch):
    monkeypatch.setattr(Pace, "prompt_room", 512)  # A slow machine would read the prompt in pieces, which fit at first.
    model = pyllm.load(path, threads=1, n_ctx=256, cache_bytes=6 * PAGE_BYTES)
    running = model.generate(random_ids(140), max_tokens=100, ignore_eos=True, stream=True)
    next(running)
    large = model._generator.complete([random_ids(250, seed=1)], Shape(1, True), {})
    with large.reading():
        model._generator.loop().submit(large)
        next(running), next(running)
        assert not large.outbox
    steps.clear()
    model.generate([1, 2, 3, 4], max_tokens=2, ignore_eos=True)
    assert len(steps) == 2


def test_a_prompt_that_could_never_fit_leaves_the_batches_as_large(path, steps):
    model, prompts = pyllm.load(path, threads=1, cache_bytes=6 * PAGE_BYTES), [[token] for token in range(5)]
    with pytest.raises(ContextFullError):
        model.generate([random_ids(500), *prompts], max_tokens=2)
    steps.clear()
    model.generate(prompts, max_tokens=3, ignore_eos=True)
    assert steps == [[1] * 5] * 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_was_forked_during_a_step_can_generate(model, alone):
    inside, leave = threading.Event(), threading.Event()

    def wait(logits):
        inside.set()
        leave.wait(60)

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(model.generate, [1], max_tokens=1, sampler=[wait, pyllm.samplers.Greedy()])
        assert inside.wait(60)
        if (child := os.fork()) == 0:
            try:
                signal.alarm(30)
                os._exit(model.generate(PROMPTS[1], **OPTIONS).tokens != alone[1])
            finally:
                os._exit(2)
        leave.set()
        assert (os.waitpid(child, 0)[1], result.result().usage.prompt_tokens) == (0, 1)
