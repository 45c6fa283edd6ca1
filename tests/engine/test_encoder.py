"""Contexts and generation with an encoder before the decoder."""

import numpy as np
import pytest

import pyllm
from pyllm.errors import ContextFullError, StateError
from tests.support.adapters import write_adapter
from tests.support.forward import relative_error
from tests.support.t5 import GREEDY, SOURCE, TARGET, logits_of, rewritten


@pytest.fixture(scope="module")
def path(test_data):
    return test_data / "fixtures/t5.gguf"


@pytest.fixture(scope="module")
def model(path):
    return pyllm.load(path)


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_same_bits_however_batched(path, quantize):
    model = pyllm.load(path, quantize)
    whole = logits_of(model, SOURCE, TARGET)
    np.testing.assert_array_equal(logits_of(model, SOURCE, TARGET, batch_size=7, threads=1), whole)
    context = model.context()
    context.encode(SOURCE[:33], seq=4)
    context.encode(SOURCE, seq=1)
    steps = [context.decode_batch({4: [5, 6], 1: [token]})[1] for token in TARGET[:70]]
    np.testing.assert_array_equal(np.concatenate(steps), whole[:70])


def test_forks_and_rewinds_keep_their_source(model):
    whole, context = logits_of(model, SOURCE, TARGET), model.context()
    context.encode(SOURCE)
    context.decode(TARGET[:70])
    used = context.used_bytes
    context.fork(0, 1)
    assert context.used_bytes == used
    context.encode(SOURCE[:9], seq=0)
    assert context.length(0) == 0
    for length in (70, 13, 0):
        context.rewind(1, length)
        np.testing.assert_array_equal(context.decode(TARGET[length:], seq=1, logits="all"), whole[length:])


def test_removing_sequences_frees_their_sources(model):
    context = model.context()
    context.encode(SOURCE)
    context.decode(TARGET)
    context.fork(0, 1)
    context.remove(0)
    assert context.used_bytes > 0
    context.remove(1)
    assert context.used_bytes == 0
    with pytest.raises(StateError, match="call encode"):
        context.decode([0], seq=1)


def test_an_input_that_does_not_fit_changes_nothing(model):
    probe = model.context()
    probe.encode(SOURCE[:9])
    expected = probe.decode([0, 1])
    context = model.context(cache_bytes=2 * probe.used_bytes)
    context.encode(SOURCE[:9])
    used = context.used_bytes
    for source in (SOURCE, SOURCE * 2):
        with pytest.raises(ContextFullError):
            context.encode(source)
    assert context.used_bytes == used
    np.testing.assert_array_equal(context.decode([0, 1]), expected)


def test_generation_follows_the_logits(path, model):
    prompts = [SOURCE, SOURCE[:1], SOURCE[5:70], SOURCE]
    small_batches = pyllm.load(path, batch_size=3)
    chunks = list(small_batches.generate(prompts, stream=True, **GREEDY))
    for index, (prompt, completion) in enumerate(zip(prompts, model.generate(prompts, **GREEDY), strict=True)):
        assert completion.tokens == logits_of(model, prompt, [0, *completion.tokens[:-1]]).argmax(-1).tolist()
        assert completion.tokens == [token for chunk in chunks if chunk.index == index for token in chunk.tokens]
        assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (len(prompt), 12)


def test_generation_waits_for_room_in_the_cache(path, model):
    probe = model.context()
    probe.encode(SOURCE[:60])
    prompts, options = [SOURCE[start : start + 60] for start in range(5)], GREEDY | {"max_tokens": 100}
    cramped = pyllm.load(path, cache_bytes=3 * probe.used_bytes)
    with pytest.raises(ContextFullError):
        cramped.generate(SOURCE)
    completions = cramped.generate(prompts, **options)
    assert [each.tokens for each in completions] == [each.tokens for each in model.generate(prompts, **options)]


def test_the_encoder_takes_embeddings(model):
    embeddings = model.trace(SOURCE, "token_embd")["token_embd"][: len(SOURCE)]
    np.testing.assert_array_equal(logits_of(model, embeddings, TARGET), logits_of(model, SOURCE, TARGET))
    assert model.generate(embeddings, **GREEDY).tokens == model.generate(SOURCE, **GREEDY).tokens


def test_an_adapter_reaches_both_graphs(test_data, model, tmp_path):
    random = np.random.default_rng(0)
    names = ["enc.blk.1.attn_v", "dec.blk.0.cross_attn_k", "dec.blk.1.cross_attn_q"]
    factors = {name: tuple(random.normal(0, 0.1, shape).astype("f") for shape in [(64, 2), (2, 64)]) for name in names}

    def merge(kept):
        return kept | {f"{name}.weight": kept[f"{name}.weight"] + up @ down for name, (up, down) in factors.items()}

    merged = pyllm.load(rewritten(test_data, tmp_path / "merged.gguf", tensors=merge))
    adapter = model.load_lora(write_adapter(tmp_path / "adapter.gguf", factors, "t5"))
    logits = logits_of(model, SOURCE, TARGET, lora=adapter, kv_type="f32")
    assert relative_error(logits, logits_of(merged, SOURCE, TARGET, kv_type="f32")) < 2e-5
    assert model.generate(SOURCE, lora=adapter, **GREEDY).tokens == merged.generate(SOURCE, **GREEDY).tokens


def test_trace_shows_both_stacks(model):
    traced = model.trace(SOURCE[:9], ["*.blk.1.*attn_out", "logits"])
    rows = {"enc.blk.1.attn_out": 9, "dec.blk.1.attn_out": 1, "dec.blk.1.cross_attn_out": 1, "logits": 1}
    assert {name: len(values) for name, values in traced.items()} == rows
    np.testing.assert_array_equal(traced["logits"], logits_of(model, SOURCE[:9], [0]))
