"""What a model hands out may live longer than the model does."""

import asyncio
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError, StateError
from tests.support.adapters import factors_for, write_adapter
from tests.support.models import write_gguf

OPTIONS = {"max_tokens": 8, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def adapter_path(path):
    return write_adapter(path.with_name("adapter.gguf"), factors_for(path))


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


@pytest.mark.parametrize("repack", [True, False])
def test_results_own_their_memory(tmp_path, repack):
    path, seen = write_gguf(tmp_path / "model.gguf", metadata={"numbers": [0.5] * 5000}), []
    with pyllm.load(path, threads=1, repack=repack) as model:
        context = model.context(on_eval=seen.append)
        candidates = context.sample([1, 2], pyllm.SamplerChain([pyllm.samplers.TopK(5)]))
        arrays = [context.decode([3], logits="all"), candidates.tokens, candidates.logits, model.hidden_states([1])]
        arrays += [*model.trace([1, 2]).values(), model.embed([[1]]), *model.embed([[1, 2]], pooling="none")]
        arrays += [model.score([1], [[2]]), model.metadata["numbers"]]
        arrays += [array for each in seen for array in (each.values, each.positions, each.sequences)]
        copies, tokenizer, ids = [np.array(each) for each in arrays], model.tokenizer, model.tokenizer.encode("Hello")
    del model, context
    gc.collect()
    os.truncate(path, 0)  # Reading from its mapping would now end the process.
    pyllm.load(write_gguf(tmp_path / "other.gguf", seed=1)).trace([4, 5])
    assert all(map(np.array_equal, arrays, copies))
    assert tokenizer.encode("Hello") == ids and tokenizer.decode(ids) == "Hello"


@pytest.mark.parametrize("repack", [True, False])
def test_contexts_and_streams_keep_a_dropped_model_working(path, adapter_path, repack):
    def handed_out():
        model, draft = pyllm.load(path, threads=2, repack=repack), pyllm.load(path, threads=1)
        adapter = model.load_lora(adapter_path)
        stream = model.generate([1], stream=True, lora=adapter, draft=draft, **OPTIONS)
        return [model, draft, adapter], model.context(lora=adapter), stream

    owners, context, stream = handed_out()
    expected = context.decode([1, 2]).tolist(), tokens_of(stream)
    owners, context, stream = handed_out()
    del owners
    gc.collect()
    pyllm.load(path).generate([2], **OPTIONS)
    assert (context.decode([1, 2]).tolist(), tokens_of(stream)) == expected


def test_whatever_needs_a_closed_model_says_so(path, adapter_path):
    with pyllm.load(path, threads=2) as model:
        adapter, state = model.load_lora(adapter_path), model.save_prefix([1])
        context, coroutine = model.context(lora=adapter), model.agenerate([1])
        kinds = [{}, {"lora": adapter}, {"draft": model}, {"regex": "[a-z]{99}"}, {"on_eval": lambda activation: None}]
        streams = [model.generate([1], stream=True, seed=1, **kind) for kind in kinds * 2]
        for stream in streams[: len(kinds)]:
            next(stream)
        async_stream = model.agenerate([1], stream=True)
        gc.collect()
    calls = [
        *(lambda stream=stream: list(stream) for stream in streams),
        lambda: asyncio.run(coroutine),
        lambda: asyncio.run(async_stream.__anext__()),
        lambda: context.decode([1]),
        lambda: context.restore(state),
        context.save,
        lambda: model.generate([1]),
        lambda: model.chat([{"role": "user", "content": "Hi"}]),
        lambda: model.score([1], [[2]]),
        lambda: model.embed([[1]]),
        lambda: model.trace([1]),
        lambda: model.save_prefix([1]),
        lambda: model.restore_prefix(state),
        lambda: model.load_lora(adapter_path),
        lambda: pyllm.load(path).generate([1], draft=model),
        model.context,
        model.placement,
    ]
    for call in calls:
        with pytest.raises(StateError, match="is closed"):
            call()
    with pytest.raises(ArgumentError, match="another Model"):
        pyllm.load(path).generate([1], lora=adapter)
    for each in (adapter, context, *streams, model):
        each.close()


def test_closing_ends_the_calls_of_other_threads(path):
    model = pyllm.load(path, threads=2, n_ctx=64)
    calls = [
        lambda: model.generate([1], max_tokens=3),
        lambda: asyncio.run(model.agenerate([1], max_tokens=3)),
        lambda: model.score([1, 2], [[3]]),
        lambda: model.embed([[1, 2]]),
        lambda: model.trace([1, 2]),
    ]
    warm = threading.Barrier(len(calls) + 1, timeout=60)

    def repeat(call):
        call()
        warm.wait()
        while True:
            call()

    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(repeat, call) for call in calls]
        warm.wait()
        model.generate([1], **OPTIONS)
        model.close()
        assert [type(future.exception(60)) for future in futures] == [StateError] * len(calls)


def test_a_signals_handler_can_close_a_model_at_any_moment(python, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", vocabulary=False, layers=1, width=32, hidden=32)
    places = list(map(int, python("-m", "tests.robustness.closing", path, seconds=300).split()))
    assert len(places) == 6 and min(places) > 5


def test_the_collector_can_finish_an_abandoned_stream_within_a_step(path):
    with pyllm.load(path, threads=1) as model:
        expected = model.generate([2], max_tokens=3, temperature=0).tokens
        cycle = [model.generate([1], stream=True, ignore_eos=True)]
        cycle.append(cycle)
        next(cycle[0])
        holder = [cycle]
        del cycle

        def collect(logits):
            if holder:
                holder.clear()
                gc.collect()

        assert model.generate([2], max_tokens=3, sampler=[collect, pyllm.samplers.Greedy()]).tokens == expected
        assert model._generator.activity().running == 0


def test_a_model_works_where_python_can_start_no_thread(path, monkeypatch):
    def run():
        return pyllm.load(path, threads=1).generate([1], regex="[a-z]{9}", seed=1).tokens

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    expected = run()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert run() == expected
