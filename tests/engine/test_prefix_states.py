"""States go from and into the cache of `generate`."""

import threading

import pytest

import pyllm
from pyllm.errors import ContextFullError, StateError, StateFileError, UnsupportedError
from tests.support.adapters import factors_for, write_adapter
from tests.support.forward import random_ids
from tests.support.memories import VOCABULARY, each_kind, load_fixture

A, B = (random_ids(length, VOCABULARY, seed) for seed, length in enumerate([100, 20]))
OPTIONS = {"max_tokens": 4, "seed": 1, "ignore_eos": True, "logprobs": 2}


@each_kind
def test_a_prefix_moves_to_another_model(test_data, kind, tmp_path):
    first, second = load_fixture(test_data, kind), load_fixture(test_data, kind)
    first.generate(A[:70], max_tokens=1)
    first.save_prefix(A, tmp_path / "a.state")
    with first.context() as context:
        context.decode(A)
        assert context.save() == (tmp_path / "a.state").read_bytes()
    assert second.restore_prefix(tmp_path / "a.state") == A
    out = second.generate(A + B, **OPTIONS)
    assert out.usage.cached_tokens == len(A)
    assert out.logprobs == load_fixture(test_data, kind).generate(A + B, **OPTIONS).logprobs


def test_what_a_request_has_just_read_is_not_computed_again(model, monkeypatch):
    model.generate(A, max_tokens=1)
    monkeypatch.delattr("pyllm.engine.runner.Runner.run")
    assert model.restore_prefix(model.save_prefix(A)) == A


def test_a_prefix_belongs_to_its_adapters(model, path, tmp_path):
    adapter = model.load_lora(write_adapter(tmp_path / "adapter.gguf", factors_for(path)))
    state = model.save_prefix(A, lora=adapter)
    with pytest.raises(StateFileError, match="was computed with the adapter"):
        model.restore_prefix(state)
    assert model.restore_prefix(state, lora=adapter) == A
    cached = [model.generate(A + B, max_tokens=1, lora=lora).usage.cached_tokens for lora in (None, adapter)]
    assert cached == [0, len(A)]


def test_another_thread_goes_on_generating(model, path):
    options, results = OPTIONS | {"max_tokens": 200}, []
    other = threading.Thread(target=lambda: results.append(model.generate(B, **options)))
    other.start()
    states = {model.save_prefix(A) for _ in range(10)}
    assert [model.restore_prefix(state) for state in states] == [A]
    other.join()
    assert results[0].logprobs == pyllm.load(path, threads=1).generate(B, **options).logprobs


def test_refusals(model, path, test_data):
    state = model.save_prefix(A)
    with model.context() as context:
        context.restore(state)
        context.shift(0, 2, 3)
        with pytest.raises(StateFileError, match="was shifted"):
            model.restore_prefix(context.save())
    with pytest.raises(ContextFullError, match="prefix_cache_bytes leaves no room"):
        pyllm.load(path, threads=1, prefix_cache_bytes=0).restore_prefix(state)
    with pytest.raises(ContextFullError, match="600 tokens, which exceeds n_ctx=512"):
        model.save_prefix(A * 6)
    with pytest.raises(UnsupportedError, match="no prefixes"):
        load_fixture(test_data, "t5").save_prefix([1, 2])
    model.close()
    with pytest.raises(StateError, match="closed"):
        model.save_prefix(A)
