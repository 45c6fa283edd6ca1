import gc
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyllm
from pyllm.errors import ArgumentError, ContextFullError, ModelWarning, StateError
from tests.support.forward import random_ids
from tests.support.models import PAGE_BYTES
from tests.support.vocabulary import VOCAB_SIZE

IDS = random_ids(200)


@pytest.fixture
def expected(model):
    return model.context().decode(IDS, logits="all")


def assert_holds(context, length, expected, seq=0):
    """The sequence is the start of IDS, and goes on as if nothing else had happened."""
    assert context.length(seq) == length
    assert_array_equal(context.decode(IDS[length : length + 3], seq, "all"), expected[length : length + 3])


def test_the_rows_that_decode_returns(model, expected):
    assert (expected.shape, expected.dtype) == ((200, VOCAB_SIZE), np.float32)
    context = model.context()
    assert context.decode(tuple(IDS[:5]), logits="none").shape == (0, VOCAB_SIZE)
    assert_array_equal(context.decode(np.array(IDS, np.uint8)[5:9]), expected[8:9])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda context: context.decode([1, VOCAB_SIZE]), "272 at index 1 is outside"),
        (lambda context: context.decode([-1]), "-1 at index 0"),
        (lambda context: context.decode([2**32 + 1]), "outside"),
        (lambda context: context.decode([2**70]), "outside"),
        (lambda context: context.decode([]), "empty"),
        (lambda context: context.decode("text"), "list of integers"),
        (lambda context: context.decode([1.0]), "list of integers"),
        (lambda context: context.decode([[1], [2, 3]]), "list of integers"),
        (lambda context: context.decode([1], seq=-1), "sequence number"),
        (lambda context: context.decode([1], seq=[]), "sequence number"),
        (lambda context: context.decode([1], logits="first"), "logits"),
        (lambda context: context.decode_batch([[1]]), "must map"),
        (lambda context: context.decode_batch({0: [1], 1: [999]}), "999"),
        (lambda context: context.rewind(0, 11), "11"),
        (lambda context: context.rewind(0, -1), "length"),
        (lambda context: context.fork("a", 0), "sequence number"),
    ],
)
def test_bad_arguments_change_nothing(model, expected, call, message):
    context = model.context()
    context.decode(IDS[:10])
    with pytest.raises(ArgumentError, match=message):
        call(context)
    assert_holds(context, 10, expected)


@pytest.mark.parametrize(
    "options",
    [
        *({name: 0} for name in ["n_ctx", "threads", "batch_size", "cache_bytes", "rope_freq_base", "rope_scale"]),
        {"n_ctx": 1.5},
        {"kv_type": "q5_1"},
        {"kv_type": ["q8_0"]},
        {"kv_type": ("q8_0", None)},
        {"typo": 1},
        {"lora": "adapter"},
        {"on_eval": 1},
        {"eval_names": "logits"},
        {"rope_scaling": "yarn"},
        {"yarn_orig_ctx": 64},
        {"rope_scale": 2, "rope_scaling": "none"},
    ],
    ids=str,
)
def test_options_that_are_bad_or_without_effect_are_refused(model, options):
    with pytest.raises(pyllm.Error, match=next(iter(options))):
        model.context(**options)


def test_rope_options_are_refused_by_a_model_without_rope(write):
    with pytest.raises(ArgumentError, match="rope_freq_base"):
        pyllm.load(write("granite", keys={"rope.scaling.finetuned": False})).context(rope_freq_base=100)


def test_options_of_load_are_the_defaults(path):
    model = pyllm.load(path, n_ctx=100, kv_type="f32")
    context = model.context(n_ctx=None, threads=1)
    context.decode([1])
    assert (model.n_ctx, context.n_ctx, context.used_bytes) == (100, 100, 2 * PAGE_BYTES)
    assert model.context(n_ctx=1024, rope_scale=2).n_ctx == 1024
    with pytest.warns(ModelWarning, match="trained"):
        assert model.context(n_ctx=2**31 - 1).decode([1]).any()


@pytest.mark.parametrize("limit", [{"n_ctx": 128}, {"cache_bytes": 2 * PAGE_BYTES}])
def test_a_full_context_changes_nothing(model, expected, limit):
    context = model.context(batch_size=16, **limit)
    context.decode(IDS[:10])
    with pytest.raises(ContextFullError, match=next(iter(limit))):
        context.decode(IDS[10:129])
    assert context.used_bytes == PAGE_BYTES
    assert_array_equal(context.decode(IDS[10:128]), expected[127:128])


def test_forks_share_pages_and_go_their_own_ways(model, expected):
    context = model.context()
    context.decode(IDS[:100])
    context.decode([7] * 5, seq=1)
    context.fork(0, 1)
    context.fork(0, 0)
    assert context.used_bytes == 2 * PAGE_BYTES
    context.rewind(1, 70)
    assert_array_equal(context.decode([7, 8], seq=1), model.context().decode([*IDS[:70], 7, 8]))
    assert context.used_bytes == 3 * PAGE_BYTES
    assert_holds(context, 100, expected)
    context.remove(0)
    context.rewind(1, 30)
    assert (context.length(0), context.used_bytes) == (0, PAGE_BYTES)
    assert_holds(context, 30, expected, seq=1)


def test_a_kept_exception_does_not_keep_pages(model):
    context = model.context(cache_bytes=PAGE_BYTES)
    context.decode(IDS[:10])
    with pytest.raises(ContextFullError) as caught:
        context.decode(IDS)
    context.remove(0)
    assert caught.tb is not None and context.used_bytes == 0


@pytest.mark.parametrize(("logits", "kept"), [("all", slice(None)), ("last", slice(-1, None)), ("none", slice(0))])
def test_decode_batch(model, expected, logits, kept):
    context, lengths = model.context(batch_size=16), {5: 40, 2**40: 1, 0: 23}
    results = context.decode_batch({seq: IDS[:length] for seq, length in lengths.items()}, logits)
    assert list(results) == list(lengths)
    for seq, length in lengths.items():
        assert_array_equal(results[seq], expected[:length][kept])
        assert_holds(context, length, expected, seq)
    assert context.decode_batch({}) == {}


def test_closed_contexts_and_models(model):
    with model.context() as closed:
        other = model.context()
    closed.close()
    with pytest.raises(StateError, match="context is closed"):
        closed.decode([1])
    other.decode([1])
    model.close()
    for call in (other.length, model.context, lambda: model.generate("a"), lambda: model.trace([1])):
        with pytest.raises(StateError, match="closed"):
            call()


def test_a_second_thread_is_refused(model, expected):
    def intrude(_):
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(context.decode, [1]).exception())

    errors, context = [], model.context(on_eval=intrude, eval_names="blk.0.out")
    context.decode(IDS[:10])
    assert isinstance(errors[0], StateError) and "another thread" in str(errors[0])
    assert_holds(context, 10, expected)


def test_closing_lets_the_running_call_finish(model, expected):
    context = model.context(batch_size=64, on_eval=lambda _: model.close(), eval_names="blk.0.out")
    assert_array_equal(context.decode(IDS, logits="all"), expected)
    with pytest.raises(StateError, match="closed"):
        context.decode([1])


def test_ctrl_c_stops_a_step_midway(write, monkeypatch):
    monkeypatch.setenv("PYLLM_ISA", "reference")
    model = pyllm.load(write(layers=32, context_length=2048), threads=1, batch_size=2048)
    expected, context = model.context().decode(IDS[:13], logits="all"), model.context()
    context.decode(IDS[:10])
    cache, sequence, used, lengths = context._runner.cache, context._histories[0].sequence, context.used_bytes, []

    def press_once_the_step_has_begun():
        while cache.used_bytes == used:
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def interrupt(*_):
        lengths.append(len(sequence))
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=press_once_the_step_has_begun, daemon=True).start()
            context.decode(IDS * 10)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (lengths, context.used_bytes) == ([10], used)
    assert_holds(context, 10, expected)


def test_on_eval_knows_the_sequence_and_position_of_each_row(model):
    traced, seen = model.trace(IDS[:9]), []
    context = model.context(batch_size=4, on_eval=seen.append, eval_names=["blk.0.attn_out", "logits"])
    context.decode_batch({7: IDS[:6], 3: IDS[:9]})
    rows = {"blk.0.attn_out": [], "logits": []}
    for activation in seen:
        assert_array_equal(activation.values, traced[activation.name][activation.positions])
        rows[activation.name] += zip(activation.sequences, activation.positions, strict=True)
    assert rows["blk.0.attn_out"] == [(7, at) for at in range(6)] + [(3, at) for at in range(9)]
    assert rows["logits"] == [(7, 5), (3, 8)]


def test_on_eval_can_replace_values(model, write):
    context = model.context(on_eval=lambda seen: np.zeros(seen.values.shape), eval_names="blk.0.attn_out")
    silenced = pyllm.load(write(tensors={"blk.0.attn_output.weight": np.zeros((64, 64), np.float32)}))
    assert_array_equal(context.decode(IDS), silenced.context().decode(IDS))


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda *_: 1 / 0, ZeroDivisionError),
        (lambda _, values: values[1:], ArgumentError),
        (lambda _, values: values.astype(str), ArgumentError),
        (lambda *_: True, ArgumentError),
        (lambda context, _: context.rewind(), StateError),
    ],
)
def test_a_callback_that_fails_in_a_later_batch_changes_nothing(model, expected, fault, error):
    def on_eval(activation):
        return fault(context, activation.values) if 80 in activation.positions else None

    context = model.context(batch_size=32, on_eval=on_eval, eval_names="blk.1.attn_out")
    context.decode(IDS[:10])
    with pytest.raises(error):
        context.decode([1] * 100)
    assert_holds(context, 10, expected)


def test_trace(path, expected):
    model = pyllm.load(path, batch_size=64)
    assert list(model.trace(IDS, names="blk.*.attn_out")) == ["blk.0.attn_out", "blk.1.attn_out"]
    tensors = model.trace(IDS)
    assert_array_equal(tensors["logits"], expected)
    branches = tensors["token_embd"] + tensors["blk.0.attn_out"] + tensors["blk.0.ffn_out"]
    assert_allclose(tensors["blk.0.out"], branches, atol=1e-6)
    with pytest.raises(ArgumentError, match=r"nearest are blk\.0\.attn_out"):
        model.trace(IDS, "blk.0.atn_out")


@pytest.mark.parametrize("experts", [0, 4])
def test_python_calls_in_a_step_do_not_depend_on_depth(write, experts):
    def calls(layers):
        model, events = pyllm.load(write(layers=layers, experts=experts, vocabulary=False), threads=1), []
        context, stream = model.context(), model.generate([1], stream=True)
        next(stream)
        gc.collect()  # Or finalizers might run in the step.
        sys.setprofile(lambda _, event, __: events.append(event))
        try:
            context.decode([1])
            next(stream)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(2) == calls(32) > 0
