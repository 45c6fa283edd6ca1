import warnings

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pyllm
from pyllm.engine import weight_loader
from pyllm.errors import ArgumentError, CancelledError, ModelFileError, ModelWarning, OutOfMemoryError, UnsupportedError
from tests.support.forward import random_ids
from tests.support.models import write_file
from tests.support.vocabulary import CONTROL, VOCAB_SIZE, bpe_metadata, write_vocabulary_gguf


def logits(model):
    return model.context(threads=1).decode(random_ids(20), logits="all")


def test_a_model_describes_itself(model):
    assert (model.architecture, model.vocab_size, model.n_ctx) == ("llama", VOCAB_SIZE, 512)
    assert model.metadata["llama.block_count"] == 2
    assert "model.gguf" in repr(model)


def test_progress_counts_every_byte_and_can_cancel(path):
    calls = []
    pyllm.load(path, progress=lambda *call: calls.append(call))
    sizes = [tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors]
    assert (calls[0], calls[-1]) == ((0, sum(sizes)), (sum(sizes), sum(sizes)))
    assert sorted(np.diff([done for done, _ in calls])) == sorted(sizes)

    calls.clear()
    with pytest.raises(CancelledError):
        pyllm.load(path, progress=lambda *call: calls.append(call) or len(calls) < 3)
    assert len(calls) == 3


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("kind", ["F32", "F16", "Q8_0"])
def test_check_tensors_names_the_row(write, kind, value):
    data = gguf.quantize(np.ones((96, 64), np.float32), gguf.GGMLQuantizationType[kind])
    (data.view(np.float16) if kind == "Q8_0" else data)[41, 0] = value
    path = write(tensors={"blk.1.ffn_up.weight": (data, kind)})
    pyllm.load(path)
    with pytest.raises(ModelFileError, match=r"blk\.1\.ffn_up\.weight.*row 41"):
        pyllm.load(path, check_tensors=True)
    pyllm.load(write(types=kind), check_tensors=True)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope.freq_base": 77.0},
        {"attention.sliding_window": 3, "attention.sliding_window_pattern": 2},
        {"attention.sliding_window": 3, "attention.sliding_window_pattern": [0, 1]},
    ],
)
@pytest.mark.parametrize("spell", [str, lambda value: value])
def test_overrides_act_as_the_file_would(path, write, model, keys, spell):
    overridden = logits(pyllm.load(path, overrides={f"llama.{key}": spell(value) for key, value in keys.items()}))
    assert_array_equal(overridden, logits(pyllm.load(write(keys=keys))))
    assert not np.array_equal(overridden, logits(model))


def test_without_mmap_the_file_is_not_needed(write, model):
    path = write()
    unmapped = pyllm.load(path, mmap=False, repack=False)
    path.write_bytes(bytes(path.stat().st_size))
    path.unlink()
    assert_array_equal(logits(unmapped), logits(model))
    messages = [{"role": "user", "content": "Hello"}]
    assert unmapped.chat(messages, max_tokens=9, seed=1).text == model.chat(messages, max_tokens=9, seed=1).text


@pytest.mark.parametrize(
    ("repack", "memory", "in_place"), [(False, 9, True), (None, 9, False), (None, 1, True), (True, 1, False)]
)
def test_only_weights_that_are_not_repacked_follow_the_file(write, monkeypatch, repack, memory, in_place):
    path = write()
    monkeypatch.setattr(weight_loader, "memory_bytes", lambda: memory * path.stat().st_size)
    model = pyllm.load(path, repack=repack)
    next(tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "output.weight").data[:] = 0
    assert (not logits(model).any()) == in_place


@pytest.mark.parametrize("options", [{"repack": True}, {"mmap": False}, {"quantize": "q8_0", "repack": False}], ids=str)
def test_copies_that_cannot_fit_are_refused_before_any_is_made(path, monkeypatch, options):
    monkeypatch.setattr(weight_loader, "memory_bytes", lambda: path.stat().st_size // 5)
    pyllm.load(path)
    with pytest.raises(OutOfMemoryError, match="repack=False" if options.get("repack") else "mmap=True"):
        pyllm.load(path, progress=lambda *_: pytest.fail("it began to load"), **options)


@pytest.mark.parametrize("name", ["llama-mixtral", "gpt-oss"])
def test_experts_that_are_rearranged_cannot_stay_in_the_file(test_data, monkeypatch, name):
    path = test_data / f"fixtures/{name}.gguf"
    experts = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors if "_exps.weight" in tensor.name)
    monkeypatch.setattr(weight_loader, "memory_bytes", lambda: experts)
    pyllm.load(path, repack=False)
    with pytest.raises(OutOfMemoryError, match="GGUF file"):
        pyllm.load(path.with_suffix(".hf"), repack=False)


def test_a_split_model(write, model):
    first = write(tensors_per_file=8)
    assert_array_equal(logits(pyllm.load(first)), logits(model))
    (last := first.with_name("0-00003-of-00003.gguf")).unlink()
    with pytest.raises(ModelFileError, match=last.name):
        pyllm.load(first)


def test_q8_0_gives_the_bits_of_a_file_that_the_gguf_package_rounded(write):
    path, tensors = write(experts=4), {}
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.data.ndim > 1 and "ffn_gate_inp" not in tensor.name:
            tensors[tensor.name] = gguf.quantize(tensor.data, gguf.GGMLQuantizationType.Q8_0), "Q8_0"
    assert_array_equal(logits(pyllm.load(path, "Q8_0")), logits(pyllm.load(write(experts=4, tensors=tensors))))


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"repack": False}])
def test_experts_stored_one_by_one_give_the_same_bits(write, options):
    path, tensors = write(experts=4, types="Q8_0"), {}
    for tensor in gguf.GGUFReader(path).tensors:
        if "_exps" in tensor.name:
            tensors[tensor.name] = None
            for number, expert in enumerate(tensor.data):
                tensors[tensor.name.replace("_exps", f".{number}")] = expert, "Q8_0"
    early = write(experts=4, types="Q8_0", tensors=tensors)
    assert_array_equal(logits(pyllm.load(early, **options)), logits(pyllm.load(path)))
    del tensors["blk.1.ffn_up.2.weight"]
    with pytest.raises(ModelFileError, match=r"lacks the tensor 'blk\.1\.ffn_up\.2\.weight'"):
        pyllm.load(write(experts=4, types="Q8_0", tensors=tensors), **options)


def test_only_a_placeholder_for_images_may_lie_beyond_the_model(write):
    def with_last(token):
        keys = {"tokens": token, "token_type": CONTROL}
        more = {f"tokenizer.ggml.{key}": [*bpe_metadata()[f"tokenizer.ggml.{key}"], keys[key]] for key in keys}
        return write(metadata=more)

    with warnings.catch_warnings(action="error"):
        assert pyllm.load(with_last("<image_soft_token>")).tokenizer.vocab_size == VOCAB_SIZE + 1
    with pytest.warns(ModelWarning, match=f"tokenizer has {VOCAB_SIZE + 1} tokens"):
        pyllm.load(with_last("<other>"))


def test_quantize_refuses_to_round_twice_and_says_what_it_leaves(write):
    with pytest.raises(ArgumentError, match="is Q8_0"):
        pyllm.load(write(types="Q8_0"), quantize="q4_0")
    with pytest.warns(ModelWarning, match=r"whole blocks.*blk\.0\.ffn_down"):
        pyllm.load(write(hidden=40), quantize="q8_0")


@pytest.mark.parametrize(
    ("model_options", "options", "message"),
    [
        ({"tensors": {"extra.weight": np.ones(3, np.float32)}}, {}, "does not use.*extra.weight"),
        ({"vocab_size": 260}, {}, "tokenizer has 272 tokens"),
        ({}, {"n_ctx": 513}, "513 is more than the 512"),
    ],
)
def test_warnings_point_at_the_caller_and_come_once(write, model_options, options, message):
    with pytest.warns(ModelWarning, match=message) as caught:
        pyllm.load(write(**model_options), **options).context(threads=1)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tensors": {"blk.1.attn_v.weight": None}}, ModelFileError, "lacks the tensor 'blk.1.attn_v.weight'"),
        ({"tensors": {"token_embd.weight": None}}, ModelFileError, "lacks the tensor 'token_embd.weight'"),
        ({"tensors": {"output_norm.weight": np.ones(3, np.float32)}}, ModelFileError, r"output_norm.*\[3\].*\[64\]"),
        ({"tensors": {"blk.0.attn_q.bias": np.ones(3, np.float32)}}, ModelFileError, "attn_q.bias"),
        ({"architecture": "dodo"}, UnsupportedError, "'dodo'.*granite, granitemoe, .*llama"),
        ({"tensors": {"output_norm.weight": np.ones(64, np.int16)}}, UnsupportedError, "output_norm.*I16"),
        ({"architecture": "granite", "keys": {"logit_scale": None}}, ModelFileError, "lacks the key.*logit_scale"),
        ({"experts": 4, "keys": {"expert_used_count": 5}}, ModelFileError, "expert_used_count"),
        ({"keys": {"block_count": 3}}, ModelFileError, "blk.2"),
        ({"keys": {"vocab_size": 300}}, ModelFileError, "token_embd"),
        ({"metadata": {"general.sampling.top_p": 2.0}}, ModelFileError, "general.sampling.top_p"),
    ],
)
def test_a_file_that_cannot_run_is_refused(write, options, error, message):
    with pytest.raises(error, match=message):
        pyllm.load(write(**options))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("block_count", 0),
        ("context_length", None),
        ("embedding_length", "wide"),
        ("feed_forward_length", [96, 96, 96]),
        ("attention.head_count", 0),
        ("attention.head_count_kv", 3),
        ("attention.key_length", 2**31 - 2),
        ("attention.layer_norm_rms_epsilon", -1.0),
        ("attention.sliding_window", -1),
        ("rope.dimension_count", 7),
        ("rope.dimension_count", 18),
        ("rope.freq_base", float("nan")),
        ("rope.scaling.factor", -2.0),
        ("rope.scaling.type", "longrope"),
    ],
)
def test_a_bad_key_is_named(write, key, value):
    with pytest.raises(ModelFileError, match=f"llama.{key}'"):
        pyllm.load(write(keys={key: value}))


def test_a_file_without_weights_or_an_architecture(tmp_path):
    path = write_vocabulary_gguf(tmp_path / "vocabulary.gguf", bpe_metadata())
    with pytest.raises(ModelFileError, match=r"no weights; Tokenizer\.load"):
        pyllm.load(path)
    assert pyllm.Tokenizer.load(path).vocab_size == VOCAB_SIZE
    with pytest.raises(ModelFileError, match=r"general\.architecture"):
        pyllm.load(write_file(tmp_path / "nameless.gguf", "", {}, {"x": np.ones(1, np.float32)}))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "tpu"}, ArgumentError, "device"),
        ({"quantize": "q3"}, ArgumentError, "quantize"),
        ({"repack": "no"}, ArgumentError, "repack"),
        ({"mmap": "no"}, ArgumentError, "mmap"),
        ({"progress": True}, ArgumentError, "progress"),
        ({"n_ctxx": 5}, ArgumentError, "n_ctxx"),
        ({"overrides": {"llama.typo": 1}}, ArgumentError, "llama.typo.*no effect"),
        ({"overrides": {"llama.block_count": "many"}}, ArgumentError, "block_count"),
        ({"yarn_beta_fast": 8}, ArgumentError, "yarn_beta_fast.*no effect"),
    ],
)
def test_bad_options_are_refused(path, options, error, message):
    with pytest.raises(error, match=message):
        pyllm.load(path, **options)


def test_an_unknown_instruction_set_is_refused(path, monkeypatch):
    monkeypatch.setenv("PYLLM_ISA", "mmx")
    with pytest.raises(pyllm.Error, match="mmx"):
        pyllm.load(path)


def test_load_takes_its_first_options_by_position(path):
    assert pyllm.load(path, None, "auto", 1, 48, True).n_ctx == 48
