"""What must hold for every causal family, on its fixture."""

import json
import shutil
import warnings

import gguf
import numpy as np
import pytest

import pyllm
from pyllm._graph import instruction_sets
from pyllm.errors import ModelWarning
from tests.support.forward import random_ids
from tests.support.memories import CAUSAL

OTHERS = ["bert", "gemma-embedding", "llada-moe", "llama-lora", "t5", "wavtokenizer-dec"]
LENGTH = 200

each_family = pytest.mark.parametrize("name", CAUSAL)


@pytest.fixture
def load(test_data, name):
    def load(**options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "rows that are not whole blocks", ModelWarning)
            return pyllm.load(test_data / "fixtures" / f"{name}.gguf", threads=1, **options)

    return load


def bits(logits):
    assert np.isfinite(logits).all()
    return logits.view(np.uint32)


def test_no_fixture_is_left_out(test_data):
    manifest = json.loads((test_data / "fixtures" / "manifest.json").read_text())
    files = {entry["file"] for entry in manifest.values() if "/" not in entry["file"]}
    assert files <= {f"{name}.gguf" for name in CAUSAL + OTHERS}


@each_family
@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.parametrize("instruction_set", [name for name in instruction_sets() if "emulated" not in name])
def test_logits_have_the_same_bits_however_they_are_computed(load, quantize, instruction_set, monkeypatch):
    monkeypatch.setenv("PYLLM_ISA", instruction_set)
    model = load(quantize=quantize)
    ids = random_ids(LENGTH, model.vocab_size)
    expected = bits(model.context().decode(ids, logits="all"))

    def check(way, logits, rows=slice(None)):
        np.testing.assert_array_equal(bits(logits), expected[rows], err_msg=way)

    check("batches, threads, last row", model.context(batch_size=37, threads=3).decode(ids), slice(-1, None))
    check("observed", model.context(on_eval=lambda _: None).decode(ids[:20], logits="all"), slice(20))
    context = model.context(threads=2)
    chunks = np.split(ids[:150], [1, 2, 5, 63, 64, 65, 130, 131])
    check("chunks", np.concatenate([context.decode(chunk, logits="all") for chunk in chunks]), slice(150))
    context.fork(0, 1)
    context.rewind(1, 30)
    together = context.decode_batch({2: ids[5:16], 1: ids[30:40], 0: ids[150:160], 3: ids[:9]}, logits="all")
    check("rewound fork", together[1], slice(30, 40))
    check("between neighbours", together[0], slice(150, 160))
    check("after neighbours", together[3], slice(9))
    check("in place", load(quantize=quantize, repack=False).context().decode(ids[:9], logits="all"), slice(9))


@each_family
def test_a_call_that_fails_in_a_later_batch_changes_nothing(load):
    model, calls = load(), []
    ids = random_ids(LENGTH, model.vocab_size)

    def fail_in_the_fifth_batch(_):
        calls.append(None)
        if len(calls) == 5:
            raise KeyError

    context = model.context(batch_size=50, on_eval=fail_in_the_fifth_batch, eval_names="token_embd")
    context.decode(ids[:70])
    with pytest.raises(KeyError):
        context.decode(ids[70:][::-1])
    assert context.length() == 70
    np.testing.assert_array_equal(bits(context.decode(ids[70:])), bits(model.context().decode(ids)))
    context.remove(0)
    assert context.used_bytes == 0


@each_family
def test_generation_equals_a_cold_run_whatever_came_before(load):
    model, options = load(n_ctx=160), {"temperature": 0, "max_tokens": 200, "ignore_eos": True}
    start, first, second = map(list, np.split(np.array(random_ids(170, model.vocab_size)), [130, 150]))
    cold = load(n_ctx=160).generate(start + second, **options)
    assert (len(cold.tokens), cold.finish_reason) == (10, "length")
    model.generate(start + first, **options)
    assert model.generate(start + second, **options).tokens == cold.tokens
    assert model.generate([start + second, first[:3] * 50], **options)[0].tokens == cold.tokens


@each_family
def test_quantizing_costs_little_more_than_rounding_the_weights(load, test_data, name, tmp_path):
    """Random models amplify errors by very different amounts, so the measure is a copy with rounded F32 weights."""
    quantized, copy = (
        load(quantize="q8_0"),
        shutil.copyfile(test_data / "fixtures" / f"{name}.gguf", tmp_path / "a.gguf"),
    )
    for tensor in gguf.GGUFReader(copy, "r+").tensors:
        claim = quantized._network.weights.claims.get(tensor.name)
        if claim and claim.type.name == "Q8_0":
            kind = gguf.GGMLQuantizationType.Q8_0
            tensor.data[...] = gguf.dequantize(gguf.quantize(tensor.data, kind), kind)
    ids = random_ids(100, quantized.vocab_size)
    exact, *others = (model.context().decode(ids, logits="all") for model in (load(), pyllm.load(copy), quantized))
    weights_alone, with_activations = (np.median(np.abs(logits - exact).max(axis=1)) for logits in others)
    # Activations are rounded about as finely as weights, and independent errors add in squares.
    assert weights_alone / 2 < with_activations < 3 * weights_alone


def test_a_sliding_layer_stops_growing(test_data):
    window, batch, page = 256, 128, 64
    overrides = {"llama.attention.sliding_window": window, "llama.context_length": 8192}
    model = pyllm.load(test_data / "fixtures" / "llama.gguf", overrides=overrides, batch_size=batch)
    with model.context() as context:
        context.decode([1])
        limit = context.used_bytes * (2 * window + batch + 2 * page) // page
    # The cache would refuse any step that needed more.
    with model.context(cache_bytes=limit) as context:
        for count in [1000, 1, 37, 2000, 64, 129, 3000]:
            context.decode(random_ids(count, model.vocab_size))
        assert context.length() > 8 * (2 * window + batch + 2 * page)
