"""GGUF adapters against merged weights, and how requests choose among them."""

import gc
import itertools
import re
import threading
import weakref

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import pyllm
from pyllm.engine.program import Program
from pyllm.errors import ArgumentError, ModelFileError, StateError, UnsupportedError
from tests.support.adapters import factors_for, merged, random_factors, write_adapter
from tests.support.checkpoints import copy_folder, edit_folder
from tests.support.forward import expected_logits, random_ids, relative_error

IDS = random_ids(20)
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
QUERY = random_factors({"blk.0.attn_q": (64, 64)}, rank=4)


@pytest.fixture
def adapter_file(tmp_path):
    """`write_adapter`, with a new path each time."""
    numbers = itertools.count()
    return lambda *arguments, **options: write_adapter(tmp_path / f"lora{next(numbers)}.gguf", *arguments, **options)


@pytest.fixture
def adapters(model, path, adapter_file):
    return [model.load_lora(adapter_file(factors_for(path, seed)), scale=0.7) for seed in range(3)]


@pytest.fixture
def steps(monkeypatch):
    """For each step that has run, its program and its number of output rows."""
    seen, run = [], Program.run

    def record(program, *arguments):
        count = run(program, *arguments)
        seen.append((program, count))
        return count

    monkeypatch.setattr(Program, "run", record)
    return seen


def logits(model, lora=None, ids=IDS, **options):
    with model.context(lora=lora, kv_type="f32", **options) as context:
        return context.decode(ids, logits="all")


def same_bits(first, second):
    return first.shape == second.shape and first.tobytes() == second.tobytes()


@pytest.mark.parametrize("base", ["llama.gguf", "llama.hf"])
@pytest.mark.parametrize("name", ["llama-lora.gguf", "llama-lora.hf"])
def test_the_fixture_matches_llama_cpp(test_data, base, name):
    folder = test_data / "fixtures"
    expected, model = np.load(folder / "llama-lora.npz"), pyllm.load(folder / base, threads=1)
    adapter = model.load_lora(folder / name, scale=0.7)
    assert relative_error(logits(model, adapter, expected["tokens"]), expected["logits"]) < 2e-5


@pytest.mark.parametrize(
    "options",
    [
        {"biases": True},
        {"experts": 4},
        {"architecture": "granitemoe", "shared_hidden": 32, "merged_experts": True},
        {"tied": True},
    ],
    ids=str,
)
def test_several_adapters_on_every_matrix_equal_merged_weights(write, adapter_file, options):
    path, architecture = write(**options), options.get("architecture", "llama")
    first, second = factors_for(path, 1), factors_for(path, 2, rank=5)
    second |= random_factors({"output": tuple(merged(path)["output.weight"].shape)})
    model = pyllm.load(path, threads=1)
    a, b = (model.load_lora(adapter_file(factors, architecture), 0.7) for factors in (first, second))
    for lora, parts in [
        (a, [(first, 0.7)]),
        ([a, b], [(first, 0.7), (second, 0.7)]),
        ({b: -0.5, a: 2}, [(first, 2), (second, -0.5)]),
    ]:
        expected = expected_logits(write(**options, tensors=merged(path, *parts)), IDS)
        assert relative_error(logits(model, lora), expected) < 2e-5
        assert relative_error(logits(model), expected) > 0.02


@pytest.mark.parametrize("name", ["deepseek2-lite", "deepseek2-v3"])
def test_latent_attention_takes_an_adapter_of_its_whole_expansion(test_data, tmp_path, adapter_file, name):
    folder = copy_folder(test_data / f"fixtures/{name}.hf", tmp_path / "merged")
    stored = "model.layers.1.self_attn.kv_b_proj.weight"
    factors = random_factors({"blk.1.attn_kv_b": load_file(folder / "model.safetensors")[stored].shape}, rank=2)
    edit_folder(folder, tensors=lambda old: old | {stored: old[stored] + 3 * np.matmul(*factors["blk.1.attn_kv_b"])})
    model, ids = pyllm.load(test_data / f"fixtures/{name}.gguf", threads=1), random_ids(20, 64)
    expected = logits(pyllm.load(folder, threads=1), ids=ids)
    assert relative_error(logits(model, model.load_lora(adapter_file(factors, "deepseek2"), 3), ids), expected) < 2e-5
    assert relative_error(logits(model, ids=ids), expected) > 0.002


@pytest.mark.parametrize("alpha", [0.0, None])
def test_without_alpha_only_the_scale_applies(model, path, write, adapter_file, alpha):
    adapter = model.load_lora(adapter_file(QUERY, alpha=alpha))
    expected = expected_logits(write(tensors=merged(path, (QUERY, 1), alpha=0)), IDS)
    assert relative_error(logits(model, adapter), expected) < 2e-5


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0"])
def test_factors_of_any_type(model, path, write, adapter_file, kind):
    element = gguf.GGMLQuantizationType[kind]
    factors = factors_for(path, rank=32)
    rounded = {}
    for name, (left, right) in factors.items():
        turn = np.transpose if name == "token_embd" else np.asarray
        left, right = (gguf.dequantize(gguf.quantize(x.copy(), element), element) for x in (left, turn(right)))
        rounded[name] = left, turn(right)
    adapter = model.load_lora(adapter_file(factors, kind=kind))
    assert (
        relative_error(logits(model, adapter), expected_logits(write(tensors=merged(path, (rounded, 1))), IDS)) < 2e-5
    )


@pytest.mark.parametrize(
    ("types", "options"), [("Q4_0", {}), ("Q8_0", {"repack": False}), ("F32", {"quantize": "q8_0"})]
)
def test_a_quantized_base(write, adapter_file, types, options):
    path = write(types=types)
    factors, model = factors_for(path), pyllm.load(path, threads=1, **options)
    rounded = write(types=options.get("quantize", types).upper())
    expected = expected_logits(write(tensors=merged(rounded, (factors, 1))), IDS)
    # What is left is the rounding of activations to 8 bits.
    assert relative_error(logits(model, model.load_lora(adapter_file(factors))), expected) < 0.02
    assert relative_error(logits(model), expected) > 0.1


@pytest.mark.parametrize("base_is_merged", [False, True])
def test_merged_and_separate_matrices_fit_each_other(write, adapter_file, base_is_merged):
    apart = write(experts=4)
    tensors = merged(apart)
    whole = {"blk.0.attn_qkv": (128, 64), "blk.0.ffn_gate_up_exps": (4, 192, 64)}
    parts = {
        "blk.0.attn_qkv": ["attn_q", "attn_k", "attn_v"],
        "blk.0.ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
    }
    for name, members in parts.items():
        tensors[f"{name}.weight"] = np.concatenate([tensors[f"blk.0.{part}.weight"] for part in members], -2)
        tensors |= {f"blk.0.{part}.weight": None for part in members}
    together = write(experts=4, tensors=tensors)
    some = {"blk.0.attn_k": (32, 64), "blk.0.attn_v": (32, 64), "blk.0.ffn_up_exps": (4, 96, 64)}
    file = adapter_file(random_factors(some if base_is_merged else whole))
    own, other = (pyllm.load(path, threads=1) for path in ([apart, together] if base_is_merged else [together, apart]))
    assert relative_error(logits(other, other.load_lora(file)), logits(own, own.load_lora(file))) < 2e-5
    assert relative_error(logits(other), logits(own, own.load_lora(file))) > 0.01


def test_bits_depend_on_neither_chunks_nor_spelling_nor_idle_adapters(model, adapters):
    a, b, c = adapters
    expected = logits(model, [a, c])
    assert same_bits(logits(model, (c, a), batch_size=3, threads=2), expected)
    assert same_bits(logits(model, {c: 0.7, b: 0, a: 0.7}, batch_size=1), expected)
    assert same_bits(model.trace(IDS, "logits", lora=a)["logits"][-1:], model.context(lora=a).decode(IDS))
    for nothing in ([], {}, {a: 0}):
        assert same_bits(logits(model, nothing), logits(model))


def test_requests_with_different_adapters_share_steps_and_keep_their_bits(model, path, adapters, adapter_file, steps):
    a, b, c = adapters
    huge = {name: (left * 1e30, right * 1e30) for name, (left, right) in factors_for(path).items()}
    overflowing = model.load_lora(adapter_file(huge))
    choices = [None, a, [c, a, b], {a: -1}, {b: 0}, [b, c]]
    options = GREEDY | {"logprobs": model.vocab_size}  # Every logit shows in these.
    alone = [model.generate(IDS, lora=lora, **options) for lora in choices]
    assert len({tuple(result.tokens) for result in alone}) == len(choices) - 1

    streams = [model.generate(IDS, lora=lora, stream=True, **options) for lora in choices]
    for stream in streams:
        next(stream)
    with pytest.raises(pyllm.Error, match="NaN"):
        model.generate(IDS, lora=overflowing, **GREEDY)
    for expected, (*_, last) in zip(alone, streams, strict=True):
        assert (last.completion.tokens, last.completion.logprobs) == (expected.tokens, expected.logprobs)
    assert max(rows for _, rows in steps) == len(choices) + 1


def test_a_token_without_adapters_keeps_even_the_sign_of_its_zeros(write, adapter_file):
    table = merged(write())["token_embd.weight"]
    table[:, ::2] = -0.0
    path = write(tensors={"token_embd.weight": table})
    model = pyllm.load(path, threads=1)
    faint = model.load_lora(adapter_file(factors_for(path)), scale=1e-60)  # In the graph, but 0 as a float32.
    seen = [model.trace(IDS, lora=lora) for lora in (None, faint)]
    assert np.signbit(seen[0]["token_embd"][:, ::2]).all()
    assert all(same_bits(values, seen[1][name]) for name, values in seen[0].items())


def test_a_prefix_is_reused_only_under_the_same_adapters_and_scales(model, adapters):
    a, b, _ = adapters
    base = model.generate(IDS, **GREEDY).tokens
    turns = [(a, 0), (a, 19), (b, 0), ({b: 0.5}, 0), ([a, b], 0), ({b: 0.7, a: 0.7}, 19), (None, 19), ({a: 0}, 19)]
    results = [model.generate(IDS, lora=lora, **GREEDY) for lora, _ in turns]
    assert [result.usage.cached_tokens for result in results] == [cached for _, cached in turns]
    assert [result.tokens == base for result in results] == [False] * 6 + [True] * 2
    assert results[0].tokens == results[1].tokens != results[2].tokens


def test_chat_and_generate_follow_a_context(model, adapters):
    messages = [{"role": "user", "content": "Hi"}]
    ids = pyllm.text.encode_chat(model.tokenizer, messages)
    tokens = model.chat(messages, lora=adapters[0], **GREEDY).tokens
    assert tokens == model.generate(ids, lora=adapters[0], **GREEDY).tokens != model.chat(messages, **GREEDY).tokens
    rows = model.context(lora=adapters[0]).decode(ids + tokens[:-1], logits="all")
    assert rows[-len(tokens) :].argmax(-1).tolist() == tokens


def test_a_rewind_that_computes_again_uses_the_adapters(write, adapter_file, steps):
    path = write(keys={"attention.sliding_window": 8})
    model, ids = pyllm.load(path, threads=1), random_ids(400)
    adapter = model.load_lora(adapter_file(factors_for(path)))
    expected = logits(model, adapter, ids[:21])[-1:]
    with model.context(lora=adapter, kv_type="f32", batch_size=32) as context:
        context.decode(ids)
        steps.clear()
        context.rewind(0, 20)
        assert steps
        assert same_bits(context.decode(ids[20:21]), expected)


def test_embeddings_replace_the_adapted_look_up(model, adapters):
    rows = model.trace(IDS, "token_embd", lora=adapters[0])["token_embd"]
    assert same_bits(logits(model, adapters[0], rows), logits(model, adapters[0]))
    assert (
        model.generate(rows, lora=adapters[0], **GREEDY).tokens
        == model.generate(IDS, lora=adapters[0], **GREEDY).tokens
    )


def test_plans_are_reused_and_bounded(model, adapter_file, steps):
    file = adapter_file(QUERY)
    many = [model.load_lora(file) for _ in range(12)]

    def program_for(lora):
        model.generate([1], lora=lora, max_tokens=1)
        return weakref.ref(steps.pop()[0])

    plain, pair = program_for(None), program_for(many[:2])
    assert program_for({many[0]: 3})() is pair() is not plain()
    assert program_for({many[0]: 0})() is plain()
    programs = [program_for(adapter) for adapter in many[2:]]
    assert [program() is not None for program in programs] == [False] * 2 + [True] * 8
    assert program_for(None)() is plain()


@pytest.mark.parametrize("end", ["close", "drop", "close the model"])
def test_memory_goes_with_the_adapter(model, path, adapter_file, steps, end):
    gc.disable()
    try:
        adapter = model.load_lora(adapter_file(factors_for(path)))
        factors, context = weakref.ref(adapter._factors), model.context(lora=adapter)
        model.generate(IDS, lora=adapter, **GREEDY)
        next(model.generate(IDS, lora=adapter, stream=True, **GREEDY))
        program = weakref.ref(steps[-1][0])
        steps.clear()
        context.close()
        assert factors()
        assert program()
        if end == "drop":
            del adapter
        else:
            (adapter if end == "close" else model).close()
        assert (factors(), program()) == (None, None)
    finally:
        gc.enable()


def test_closing_refuses_new_work_and_lets_the_rest_finish(model, adapters):
    adapter = adapters[0]
    tokens, expected = model.generate(IDS, lora=adapter, **GREEDY).tokens, logits(model, adapter)
    with adapter:
        stream = model.generate(IDS, lora=adapter, stream=True, **GREEDY)
        context = model.context(lora=adapter, kv_type="f32")
    for call in (lambda: model.generate(IDS, lora=adapter), lambda: model.context(lora={adapter: 0})):
        with pytest.raises(StateError, match=r"lora0\.gguf'> is closed"):
            call()
    assert [token for chunk in stream for token in chunk.tokens] == tokens
    assert same_bits(context.decode(IDS, logits="all"), expected)


def test_threads_load_use_and_drop_adapters_at_once(model, path, adapter_file):
    files = [adapter_file(factors_for(path, seed)) for seed in range(4)]
    results = [[] for _ in files]

    def work(index):
        for _ in range(5):
            results[index].append(model.generate(IDS, lora=model.load_lora(files[index]), **GREEDY).tokens)

    threads = [threading.Thread(target=work, args=[index]) for index in range(len(files))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [[model.generate(IDS, lora=model.load_lora(file), **GREEDY).tokens] * 5 for file in files]


def test_bad_choices_are_refused(model, path, adapters, adapter_file):
    a, foreign = adapters[0], pyllm.load(path, threads=1).load_lora(adapter_file(QUERY))
    problems = [("a.gguf", "load_lora"), ([a, None], "load_lora"), ([(a, 1)], "load_lora"), ([a, a], "twice")]
    problems += [({a: scale}, "scale") for scale in (np.nan, np.inf, "1", None, True)]
    for lora, cause in [*problems, (foreign, "another Model"), ({foreign: 0}, "another Model")]:
        with pytest.raises(ArgumentError, match=cause):
            model.generate(IDS, lora=lora)
        with pytest.raises(ArgumentError, match=cause):
            model.chat([{"role": "user", "content": "Hi"}], lora=lora)
        with pytest.raises(ArgumentError, match=cause):
            model.context(lora=lora)
    with pytest.raises(ArgumentError, match="scale"):
        model.load_lora(adapter_file(QUERY), np.nan)
    model.close()
    with pytest.raises(StateError, match="model is closed"):
        model.load_lora(adapter_file(QUERY))


def ones(*shape):
    return np.ones(shape, np.float32)


A, B = "blk.0.attn_q.weight.lora_a", "blk.0.attn_q.weight.lora_b"


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"architecture": "qwen2"}, ModelFileError, "another base model: its architecture is 'qwen2', and the model's"),
        ({"tensors": {A: ones(4, 32)}}, ModelFileError, "'blk.0.attn_q' is [64, 32], and the model's is [64, 64]"),
        ({"factors": random_factors({"token_embd": (99, 64)})}, ModelFileError, "'token_embd' is [99, 64]"),
        (
            {"factors": random_factors({"blk.2.attn_q": (64, 64)})},
            ModelFileError,
            "'blk.2.attn_q', and the model has no",
        ),
        ({"factors": random_factors({"output_norm": (1, 64)})}, ModelFileError, "'output_norm', and the model has no"),
        ({"factors": {}}, ModelFileError, "no LoRA tensors"),
        ({"tensors": {B: None}}, ModelFileError, f"lacks the tensor '{B}'"),
        ({"tensors": {A: ones(5, 64)}}, ModelFileError, "do not go together: [5, 64] and [64, 4]"),
        ({"tensors": {A: ones(64)}}, ModelFileError, "do not go together"),
        ({"tensors": {A: ones(4, 64) * np.inf}}, ModelFileError, "an infinity for 'blk.0.attn_q'"),
        ({"tensors": {"blk.0.attn_q.bias": ones(64)}}, ModelFileError, "'blk.0.attn_q.bias', which is not a LoRA"),
        ({"metadata": {"general.type": None}}, ModelFileError, "is not an adapter"),
        ({"metadata": {"adapter.type": "control"}}, UnsupportedError, "'adapter.type' 'control'"),
        ({"metadata": {"adapter.alora.invocation_tokens": [1, 2]}}, UnsupportedError, "activated LoRA"),
        ({"alpha": "six"}, ModelFileError, "adapter.lora.alpha"),
    ],
)
def test_bad_files_are_refused(model, adapter_file, options, kind, cause):
    with pytest.raises(kind, match=re.escape(cause)):
        model.load_lora(adapter_file(**{"factors": QUERY} | options))


def test_norms_are_ignored_and_the_file_is_not_needed_afterwards(model, adapter_file):
    file = adapter_file(QUERY, tensors={"blk.0.attn_norm.weight": ones(64)})
    adapter = model.load_lora(file)
    file.write_bytes(file.read_bytes()[:-600])
    assert same_bits(logits(model, adapter), logits(model, model.load_lora(adapter_file(QUERY))))
    with pytest.raises(ModelFileError, match="cut short"):
        model.load_lora(file)
