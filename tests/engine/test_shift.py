"""Dropping a span of a sequence, against computations that never shift."""

import inspect

import gguf
import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError, ContextFullError, UnsupportedError
from tests.support.forward import random_ids, relative_error
from tests.support.memories import VOCABULARY, assert_same_logits, each_kind, load_fixture
from tests.support.models import PAGE_BYTES
from tests.support.states import cached_vectors

IDS = random_ids(200, VOCABULARY)
YARN = {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 64}
GREEDY = {"temperature": 0, "ignore_eos": True}


def shifted(model, start=5, count=70, **options):
    context = model.context(**options)
    context.decode(IDS[:190])
    context.shift(0, start, count)
    assert context.tokens() == IDS[:start] + IDS[start + count : 190]
    return context


@pytest.mark.parametrize("rope", [{}, YARN], ids=["plain", "yarn"])
def test_against_transformers_with_its_cache_cut_and_turned(test_data, transformers, rope):
    import torch

    folder = test_data / "fixtures/qwen3.hf"
    config = transformers.AutoConfig.from_pretrained(folder)
    if rope:
        config.rope_parameters |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    cache = transformers.DynamicCache(config=config)
    remembering = {"cache" if "cache" in inspect.signature(theirs.forward).parameters else "past_key_values": cache}
    with torch.no_grad():
        theirs(torch.tensor([IDS[:190]]), **remembering)
        turn = torch.polar(torch.ones(1), -70 * theirs.model.rotary_emb.inv_freq)
        for layer in cache.layers:
            moved = torch.complex(*layer.keys[:, :, 75:].chunk(2, -1)) * turn
            layer.keys = torch.cat([layer.keys[:, :, :5], torch.cat([moved.real, moved.imag], -1)], 2)
            layer.values = torch.cat([layer.values[:, :, :5], layer.values[:, :, 75:]], 2)
        expected = theirs(torch.tensor([IDS[190:]]), **remembering).logits[0].numpy()
    context = shifted(pyllm.load(folder, threads=1, kv_type="f32", **rope))
    assert relative_error(context.decode(IDS[190:], logits="all"), expected) < 2e-5


@pytest.mark.parametrize("name", ["llama", "gemma3", "deepseek2-v3", "deepseek2-lite", "gpt-oss", "phi3", "qwen2"])
@pytest.mark.parametrize(("start", "count"), [(5, 70), (0, 1), (64, 64), (130, 3)])
def test_with_one_layer_it_equals_never_having_read_the_span(test_data, name, start, count):
    """That layer's keys and values depend on nothing but their own token and its position."""
    architecture = load_fixture(test_data, name).architecture
    model = load_fixture(test_data, name, kv_type="f32", overrides={f"{architecture}.block_count": 1})
    expected = model.context().decode(IDS[:start] + IDS[start + count :], logits="all")[-10:]
    assert relative_error(shifted(model, start, count).decode(IDS[190:], logits="all"), expected) < 2e-5


@pytest.mark.parametrize(
    ("kv_type", "error"), [("f32", 1e-6), ("f16", 2**-11), ("q8_0", 1 / 254 + 2**-11), ("q4_0", 1 / 8 + 2**-11)]
)
@pytest.mark.parametrize(("kind", "heads", "sizes", "first"), [("full", 2, (16, 16), 0), ("latent", 1, (48,), 32)])
def test_only_the_rotated_columns_change_and_by_one_rounding(test_data, kv_type, error, kind, heads, sizes, first):
    model = load_fixture(test_data, kind, kv_type=kv_type, rope_scaling="none")
    context = model.context()
    context.decode(IDS[:190])
    before, after = (cached_vectors(each.save(), 3, heads, sizes) for each in (context, shifted(model)))
    expected = [np.delete(part, np.s_[5:75], axis=2) for part in before]
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(model._checkpoint.path).tensors}
    turned = expected[0][:, :, 5:, first:]
    turns = np.exp(-70j * 500.0 ** -(np.arange(8) / 8) / stored.get("rope_freqs.weight", 1))
    exact = (turned.astype(float).view(complex) * turns).view(float)
    assert (np.abs(after[0][:, :, 5:, first:] - exact) <= (error + 4e-6) * np.abs(exact).max(-1, keepdims=True)).all()
    turned[...] = after[0][:, :, 5:, first:]
    np.testing.assert_equal(after, expected)


def test_what_left_a_window_stays_out_of_it(write):
    model = pyllm.load(write(layers=1, keys={"attention.sliding_window": 20}), threads=1, kv_type="f32")
    expected = model.context().decode(IDS[171:180] + IDS[185:], logits="all")[-10:]
    assert relative_error(shifted(model, 180, 5).decode(IDS[190:], logits="all"), expected) < 2e-5


@pytest.mark.parametrize("kind", ["full", "window", "latent"])
def test_a_fork_is_untouched_and_a_full_cache_changes_nothing(test_data, kind):
    model = load_fixture(test_data, kind, snapshots=0)
    expected = model.context().decode(IDS)
    context = model.context()
    context.decode(IDS[:190])
    context.fork(0, 1)
    cramped = model.context(cache_bytes=context.used_bytes)
    context.shift(1, 5, 70)
    assert_same_logits(context.decode(IDS[190:], 1), shifted(model).decode(IDS[190:]))
    assert_same_logits(context.decode(IDS[190:]), expected)
    cramped.decode(IDS[:190])
    cramped.fork(0, 1)
    with pytest.raises(ContextFullError):
        cramped.shift(1, 5, 70)
    cramped.remove(0)
    assert cramped.tokens(1) == IDS[:190]
    assert_same_logits(cramped.decode(IDS[190:192], 1), model.context().decode(IDS[:192]))


def test_rewinding_a_shifted_window_is_exact_or_refused(test_data):
    model = load_fixture(test_data, "window")
    expected = shifted(model).decode(IDS[:11])
    context = shifted(model, snapshots=4)
    context.decode(IDS[:130], logits="none")
    for _ in range(3):
        context.decode([1])
    restored = model.context()
    restored.restore(context.save())
    context.rewind(0, 130)
    assert_same_logits(context.decode(IDS[10:11]), expected)
    for each, length in [(context, 50), (restored, 130)]:
        with pytest.raises(UnsupportedError, match="token 5 was"):
            each.rewind(0, length)
    context.rewind(0, 4)
    assert_same_logits(context.decode([7]), model.context().decode([*IDS[:4], 7]))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("mamba", "recurrent"), ("rwkv6", "recurrent"), ("qwen35", "recurrent"), ("llada-moe", "see ahead")],
)
def test_some_models_refuse(test_data, name, cause):
    model = load_fixture(test_data, name)
    context = model.context()
    context.decode(IDS[:9])
    with pytest.raises(UnsupportedError, match=cause):
        context.shift(0, 1, 2)
    with pytest.raises((UnsupportedError, pyllm.errors.ModelFileError)):
        model.generate([1], shift=True)
    assert context.length() == 9


def test_learned_positions_refuse(hub_model):
    model = pyllm.load(hub_model("openai-community/gpt2"), repack=False)
    with pytest.raises(UnsupportedError, match="learned positions"):
        model.generate("Hi", shift=True)


@pytest.mark.parametrize(("start", "count"), [(-1, 1), (0, 10), (10, 0), (3, -1), (1.0, 1)])
def test_a_span_outside_the_sequence(model, start, count):
    context = model.context()
    context.decode(IDS[:9])
    with pytest.raises(ArgumentError):
        context.shift(0, start, count)
    context.shift(0, 7, 2)
    context.shift(0, 3, 0)
    assert_same_logits(context.decode(IDS[7:9]), model.context().decode(IDS[:9]))


@each_kind
@pytest.mark.parametrize("kv_type", ["f16", "f32", "q8_0", "q4_0"])
def test_generation_ends_at_the_context_unless_it_may_shift(test_data, kind, kv_type):
    model = load_fixture(test_data, kind, n_ctx=64, kv_type=kv_type)
    plain = model.generate(IDS[:10], max_tokens=200, **GREEDY)
    assert (len(plain.tokens), plain.finish_reason, plain.usage.dropped_tokens) == (54, "length", 0)
    if kind not in ("full", "window", "latent"):
        return
    context, expected = model.context(), []
    while len(expected) < 200:
        if context.length() == 64:
            context.shift(0, 10, 27)
        expected.append(int(context.decode(expected[-1:] or IDS[:10]).argmax()))
    for draft in (None, "ngram"):
        result = model.generate(IDS[:10], max_tokens=200, shift=True, draft=draft, **GREEDY)
        assert (result.tokens, result.finish_reason, result.usage.dropped_tokens) == (expected, "length", 6 * 27)


def test_a_shifted_request_survives_preemption_and_leaves_nothing_behind(path):
    options = {"max_tokens": 300, "shift": True, "shift_keep": 3, "seed": 1, "ignore_eos": True}
    prompts = [IDS[:20], IDS[20:90], IDS[90:95]]
    alone = [pyllm.load(path, threads=1, n_ctx=100).generate(prompt, **options).tokens for prompt in prompts]
    model = pyllm.load(path, threads=1, n_ctx=100, cache_bytes=4 * PAGE_BYTES)
    assert [each.tokens for each in model.generate(prompts, **options)] == alone
    model = pyllm.load(path, threads=1, n_ctx=100)
    model.generate(prompts[0], **options)
    assert model.generate(prompts[0], max_tokens=1).usage.cached_tokens == 0


@pytest.mark.parametrize(
    "options", [{"shift_keep": 1}, {"shift": False, "shift_keep": 1}, {"shift": 1}, {"shift": True, "shift_keep": 512}]
)
def test_bad_options(model, options):
    with pytest.raises(ArgumentError, match="shift"):
        model.generate([1], stream=True, **options)
