"""The constructor and the accessors."""

import pickle

import numpy as np
import pytest

import pyllm
from pyllm import compat
from pyllm.compat import Llama, LlamaRAMCache, LlamaTokenizer
from pyllm.errors import ArgumentError, DeviceError, ModelFileError, ModelWarning, StateError, UnsupportedError
from tests.support.adapters import factors_for, merged, write_adapter
from tests.support.memories import assert_same_logits
from tests.support.vocabulary import END_OF_TEXT, IM_END, IM_START, VOCAB_SIZE, bpe_metadata

IDS = list(range(40, 60))


def scores_of(path, **options):
    (llama := Llama(path, n_threads=1, **options)).eval(IDS)
    return llama.scores


def test_accessors(llama, path):
    assert (llama.n_ctx(), llama.context_params.n_ctx, llama.n_vocab(), llama.n_embd()) == (512, 512, VOCAB_SIZE, 64)
    assert (llama.token_bos(), llama.token_eos(), llama.token_nl(), llama.model_path) == (END_OF_TEXT, IM_END, 10, path)
    assert Llama(path, n_ctx=0).context_params.n_ctx == 4096
    some = {"llama.block_count": "2", "llama.rope.freq_base": "500.000000", "tokenizer.ggml.add_bos_token": "false"}
    assert llama.metadata.items() >= some.items() and "tokenizer.ggml.tokens" not in llama.metadata
    assert Llama.longest_token_prefix([1, 2, 3], np.array([1, 2, 4, 5])) == 2
    assert (llama._n_ctx, llama._n_vocab, llama._model.n_ctx_train()) == (512, VOCAB_SIZE, 4096)
    assert llama._model.token_get_text(llama.token_eos()) == "<|im_end|>"
    llama.close()
    with pytest.raises(StateError, match="closed"):
        llama("Hello")


def test_tokenizing_needs_no_weights(write):
    path = write(metadata=bpe_metadata(add_bos=True), tensors={"token_embd.weight": None})
    llama, text = Llama(path, vocab_only=True), "<|im_start|>é".encode()
    assert llama.tokenize(text, special=True) == [END_OF_TEXT, IM_START, 195, 169]
    assert llama.tokenize(text, add_bos=False) == list(text)
    assert (llama.detokenize([IM_START, 195]), llama.detokenize([IM_START], special=True)) == (b"\xc3", text[:12])
    assert llama.detokenize(llama.tokenize(b" a")) == b" a"
    assert LlamaTokenizer.from_ggml_file(path).decode(llama.tokenizer().encode("é!")) == "é!"
    for call, kind, message in [
        (lambda: llama.tokenize("text"), ArgumentError, "takes bytes"),
        (lambda: llama.tokenize(b"a\xff"), ArgumentError, "not UTF-8: invalid start byte at byte 1"),
        (lambda: llama.detokenize([VOCAB_SIZE]), ArgumentError, "outside the vocabulary"),
        (lambda: llama("Hello"), StateError, "vocab_only"),
    ]:
        with pytest.raises(kind, match=message):
            call()


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"rope_freq_base": 90.0}, {"rope_freq_base": 90}),
        ({"rope_freq_scale": 0.25}, {"rope_scale": 4}),
        (
            {"rope_scaling_type": compat.LLAMA_ROPE_SCALING_TYPE_YARN, "rope_freq_scale": 0.5, "yarn_orig_ctx": 64},
            {"rope_scaling": "yarn", "rope_scale": 2, "yarn_orig_ctx": 64},
        ),
        ({"type_k": compat.GGML_TYPE_Q8_0, "type_v": compat.GGML_TYPE_Q4_0}, {"kv_type": ("q8_0", "q4_0")}),
        ({"kv_overrides": {"llama.rope.freq_base": 90.0}}, {"rope_freq_base": 90}),
    ],
)
def test_arguments_that_change_the_logits(path, given, meant):
    with pyllm.load(path, threads=1, **meant) as model, model.context() as context:
        assert_same_logits(scores := scores_of(path, **given), context.decode(IDS, logits="all"))
    assert not np.array_equal(scores, scores_of(path))


@pytest.mark.parametrize("given", [{"rope_freq_scale": 1.0}, {"rope_scaling_type": 0}])
def test_a_model_s_scaling_can_be_turned_off(path, write, given):
    scaled = write(keys={"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0})
    assert not np.allclose(scores_of(scaled), scores_of(path), atol=0.01)
    np.testing.assert_allclose(scores_of(scaled, **given), scores_of(path), atol=0.01)


def test_arguments_that_only_tune_llama_cpp(path, capsys):
    tuning = {"n_batch": 8, "n_ubatch": 4, "n_threads_batch": 3, "use_mmap": False, "use_mlock": True, "numa": True}
    tuning |= {"flash_attn": True, "offload_kqv": False, "n_parts": -1, "f16_kv": False, "device": None, "main_gpu": 1}
    assert_same_logits(scores_of(path, tensor_split=[1, 1], attention_type=0, **tuning), scores_of(path))
    assert capsys.readouterr() == ("", "")


def test_a_model_without_rope_takes_langchain_s_defaults(with_vocabulary):
    path = with_vocabulary("mamba2")
    assert_same_logits(scores_of(path, n_ctx=64, rope_freq_base=1e4, rope_freq_scale=1.0), scores_of(path, n_ctx=64))


def test_warnings_point_at_the_program(path, monkeypatch):
    def no_gpu():
        raise DeviceError("there is no GPU")

    monkeypatch.setattr("pyllm.engine.gpus.gpu_count", no_gpu)
    assert compat.llama_supports_gpu_offload() is False
    with pytest.warns(ModelWarning) as caught:
        llama = Llama(path, n_threads=1, temperature=0.1, rope_freq_base=10000.0, n_gpu_layers=-1)
    for warning, words in zip(caught, ["no use for temperature", "model's 500", "runs on the CPU"], strict=True):
        assert words in str(warning.message) and warning.filename == __file__
    assert llama._memory.model.placement().layers == pyllm.load(path, device="cpu").placement().layers


def test_a_gpu_that_works_supports_offload(monkeypatch):
    monkeypatch.setattr("pyllm.engine.gpus.gpu_count", lambda: 1)
    monkeypatch.setattr("pyllm.engine.gpus._check", lambda *_: None)
    assert compat.llama_supports_gpu_offload() is True


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, {"device": "cpu"}),
        ({"n_gpu_layers": True}, {"n_gpu_layers": 1, "tensor_split": None}),
        ({"n_gpu_layers": 20, "tensor_split": [3, 1]}, {"n_gpu_layers": 20, "tensor_split": [3, 1]}),
        ({"n_gpu_layers": -1, "split_mode": 0, "main_gpu": 1}, {"n_gpu_layers": -1, "device": "cuda:1"}),
    ],
)
def test_placement(path, model, monkeypatch, given, meant):
    asked = {}
    monkeypatch.setattr(pyllm, "load", lambda _, **options: asked.update(options) or model)
    Llama(path, **given)
    assert {name: asked[name] for name in asked.keys() & {"device", "n_gpu_layers", "tensor_split"}} == meant


def test_an_adapter_reaches_every_call(path, write, tmp_path):
    factors = factors_for(path)
    options = {"lora_path": write_adapter(tmp_path / "adapter.gguf", factors), "lora_scale": 0.5}
    whole = write(tensors=merged(path, (factors, 0.5)))
    np.testing.assert_allclose(scores_of(path, **options), scores_of(whole), atol=0.02)
    adapted, expected = Llama(path, n_threads=1, **options), Llama(whole, n_threads=1)
    np.testing.assert_allclose(adapted.embed("Hello"), expected.embed("Hello"), atol=0.02)
    results = [each(IDS, max_tokens=3, temperature=0, echo=True, logprobs=0) for each in (adapted, expected)]
    np.testing.assert_allclose(*(each["choices"][0]["logprobs"]["token_logprobs"][1:] for each in results), atol=0.02)
    adapted.load_state(adapted.save_state())


def test_a_pickle_loads_the_model_again(path):
    llama = Llama(path, n_threads=1, n_ctx=99)
    llama.set_cache(LlamaRAMCache(capacity_bytes=1 << 20))
    llama.chat_format = "gemma"
    twin = pickle.loads(pickle.dumps(llama))
    assert (twin.n_ctx(), twin.chat_format, twin("Hello")["choices"]) == (99, "gemma", llama("Hello")["choices"])


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        ({"type_k": compat.GGML_TYPE_Q5_1}, UnsupportedError, "not Q5_1"),
        ({"attention_type": 1}, UnsupportedError, "attention_type"),
        ({"rope_scaling_type": 3}, UnsupportedError, "LongRoPE"),
        ({"rope_scaling_type": 0, "rope_freq_scale": 0.5}, ArgumentError, "rope_freq_scale would have no effect"),
        ({"tokenizer": object()}, UnsupportedError, "tokenizer="),
        ({"pooling_type": 9}, ArgumentError, "pooling_type"),
        ({"n_ctx": "many"}, ArgumentError, "n_ctx"),
        ({"chat_handler": "chatml"}, ArgumentError, "chat_handler"),
    ],
)
def test_refusals(path, given, kind, message):
    with pytest.raises(kind, match=message):
        Llama(path, **given)


def test_bad_files_are_value_errors(tmp_path):
    (text := tmp_path / "text.gguf").write_text("Not found")
    for path, message in [("org/repo", "Model path does not exist"), (tmp_path, "is a folder"), (text, "text.gguf")]:
        with pytest.raises(ValueError, match=message) as raised:
            Llama(path)
        assert isinstance(raised.value, ModelFileError)
