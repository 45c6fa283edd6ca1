"""`agenerate` and `achat`."""

import asyncio
import subprocess
import sys
import threading

import pytest

from pyllm.engine.runner import Runner
from pyllm.errors import ArgumentError, DeviceError, SamplingError, StateError
from pyllm.samplers import Greedy
from tests.support.forward import random_ids

OPTIONS = {"max_tokens": 30, "seed": 3, "ignore_eos": True}
PROMPTS = [random_ids(3 + index, seed=index) for index in range(8)]
MESSAGES = [{"role": "user", "content": "Hello"}]


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


@pytest.fixture(autouse=True)
def no_thread_stays():
    yield
    for thread in threading.enumerate():
        if thread.name == "pyllm steps":
            thread.join(30)
            assert not thread.is_alive()


@pytest.fixture
def gate(monkeypatch):
    """Steps wait until it is set."""
    gate, sample = threading.Event(), Runner.sample
    monkeypatch.setattr(Runner, "sample", lambda *arguments: gate.wait(30) and sample(*arguments))
    return gate


async def until_queued(model, count):
    while len(model._generator.driver()._listeners) < count:
        await asyncio.sleep(0.001)


def test_the_results_are_those_of_the_plain_calls(model):
    async def main():
        stream = await model.achat(MESSAGES, stream=True, **OPTIONS)
        return [
            (await model.agenerate("Hi", **OPTIONS)).tokens,
            [each.tokens for each in await model.agenerate(PROMPTS[:2], n=2, **OPTIONS)],
            (await model.achat(MESSAGES, **OPTIONS)).text,
            [chunk.text async for chunk in stream],
            [chunk.tokens async for chunk in model.agenerate("Hi", stream=True, **OPTIONS)],
        ]

    assert run(main()) == [
        model.generate("Hi", **OPTIONS).tokens,
        [each.tokens for each in model.generate(PROMPTS[:2], n=2, **OPTIONS)],
        model.chat(MESSAGES, **OPTIONS).text,
        [chunk.text for chunk in model.chat(MESSAGES, stream=True, **OPTIONS)],
        [chunk.tokens for chunk in model.generate("Hi", stream=True, **OPTIONS)],
    ]


def test_tasks_share_steps_with_a_stream_and_never_block_the_event_loop(model, steps, gate):
    async def main():
        tasks = [asyncio.create_task(model.agenerate(prompt, **OPTIONS)) for prompt in PROMPTS[1:]]
        await until_queued(model, 7)  # Only if the event loop runs while a step waits.
        gate.set()
        return [each.tokens for each in await asyncio.gather(*tasks)]

    gate.set()
    first = next(stream := model.generate(PROMPTS[0], stream=True, **OPTIONS))
    gate.clear()
    found = run(main())
    assert max(map(len, steps)) == 8
    found.insert(0, [token for chunk in (first, *stream) for token in chunk.tokens])
    assert found == [model.generate(prompt, **OPTIONS).tokens for prompt in PROMPTS]


def test_a_cancelled_task_and_a_failed_one_touch_no_other(model, steps, gate):
    async def main():
        endless = asyncio.create_task(model.agenerate(PROMPTS[0], ignore_eos=True))
        failing = asyncio.create_task(model.agenerate(PROMPTS[1], sampler=[lambda logits: 1 / 0, Greedy()]))
        other = asyncio.create_task(model.agenerate(PROMPTS[2], **OPTIONS))
        await until_queued(model, 3)
        endless.cancel()
        await asyncio.wait([endless])
        gate.set()
        with pytest.raises(SamplingError, match="ZeroDivisionError"):
            await failing
        return (await other).tokens

    found = run(main())
    assert all(len(step) == 1 for step in steps[2:]) and len(steps) <= 31
    assert found == model.generate(PROMPTS[2], **OPTIONS).tokens


@pytest.mark.parametrize("closes", [True, False])
def test_leaving_a_stream_stops_its_work(model, closes):
    async def main():
        stream = model.agenerate([1], stream=True, shift=True, ignore_eos=True)
        await anext(stream)
        assert model._generator.activity().running == 1
        if closes:
            await stream.aclose()
        del stream
        while model._generator.activity().running or model._generator.driver()._thread:
            await asyncio.sleep(0.001)

    run(main())  # It would time out if the request stayed, which has no end of its own.


def test_a_stream_goes_on_when_its_event_loop_runs_again(model):
    events, stream, tokens = asyncio.new_event_loop(), model.agenerate([1], stream=True, **OPTIONS), []
    while chunk := events.run_until_complete(asyncio.wait_for(anext(stream, None), 60)):
        tokens += chunk.tokens
    events.close()
    assert tokens == model.generate([1], **OPTIONS).tokens


def test_bad_arguments_raise_when_awaited(model):
    for stream in (False, True):
        with pytest.raises(ArgumentError, match="top_p"):
            run(model.agenerate("Hi", top_p=7, stream=stream))


@pytest.mark.parametrize("error", [StateError, DeviceError])
def test_what_ends_the_steps_reaches_every_task(model, gate, monkeypatch, error):
    def fail(*_):
        raise DeviceError

    async def main():
        tasks = [asyncio.create_task(model.agenerate(prompt, **OPTIONS)) for prompt in PROMPTS[:3]]
        await until_queued(model, 3)
        model.close() if error is StateError else monkeypatch.setattr(Runner, "sample", fail)
        gate.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert [type(each) for each in run(main())] == [error] * 3


def test_a_program_ends_though_its_stream_has_not(path):
    code = """
import asyncio, sys, pyllm
stream = pyllm.load(sys.argv[1]).agenerate([1], stream=True, shift=True, ignore_eos=True)
asyncio.new_event_loop().run_until_complete(anext(stream))
"""
    done = subprocess.run([sys.executable, "-c", code, path], timeout=120, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_stream_that_nobody_reads_comes_to_rest(model, steps):
    async def main():
        stream = model.agenerate([1], max_tokens=400, ignore_eos=True, stream=True)
        await anext(stream)
        for thread in threading.enumerate():
            if thread.name == "pyllm steps":
                await asyncio.to_thread(thread.join)
        assert len(steps) < 70
        return len([chunk async for chunk in stream])

    assert run(main()) == 400


def test_a_sampler_that_raises_a_cancellation_fails_only_its_own_request(model):
    def cancel(logits):
        raise asyncio.CancelledError

    async def main():
        calls = [model.agenerate([1], **OPTIONS), model.agenerate([2], sampler=[cancel, Greedy()])]
        return await asyncio.gather(*calls, return_exceptions=True)

    good, bad = run(main())
    assert len(good.tokens) == 30 and isinstance(bad, SamplingError)
