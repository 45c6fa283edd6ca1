"""What one generation gives."""

import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError, ContextFullError, TemplateError, UnsupportedError
from tests.support.vocabulary import END_OF_TEXT, IM_END, VOCAB_SIZE

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 30, "ignore_eos": True}
UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


@pytest.fixture
def reciter(write):
    """Makes a model that follows "^" with the given tokens, which must all differ, by looking at the last one alone."""

    def make(tokens, **options):
        output = np.zeros((VOCAB_SIZE, VOCAB_SIZE), np.float32)
        output[list(tokens), [ord("^"), *tokens[:-1]]] = 100
        tensors = {"token_embd.weight": 1e4 * np.eye(VOCAB_SIZE, dtype=np.float32), "output.weight": output}
        return pyllm.load(write(layers=1, width=VOCAB_SIZE, tensors=tensors, **options), threads=1)

    return make


def sampled(model, **options):
    return model.generate("Hello", **{"max_tokens": 60, "seed": 1, "ignore_eos": True} | options).tokens


def test_greedy_is_a_loop_over_decode(model):
    ids, context, tokens = model.tokenizer.encode("Hello the world"), model.context(), []
    for _ in range(30):
        tokens.append(int(context.decode(tokens[-1:] or ids).argmax()))
    for prompt in ("Hello the world", ids, np.array(ids)):
        result = model.generate(prompt, **GREEDY)
        assert (result.tokens, result.finish_reason) == (tokens, "length")
        assert result.text == str(result) == model.tokenizer.decode(tokens)
        assert (result.usage.prompt_tokens, result.usage.total_tokens) == (len(ids), len(ids) + 30)


@pytest.mark.parametrize("max_tokens", [0, 3, 5, 50])
def test_a_stream_joins_to_the_completion_even_if_cut_inside_a_character(reciter, max_tokens):
    model = reciter([*"a😀b".encode(), IM_END])
    whole, chunks = (
        model.generate("^", max_tokens=max_tokens),
        [*model.generate("^", max_tokens=max_tokens, stream=True)],
    )
    assert (
        "".join(chunk.text for chunk in chunks) == whole.text == "a😀b".encode()[:max_tokens].decode(errors="replace")
    )
    assert [token for chunk in chunks for token in chunk.tokens] == whole.tokens
    assert [chunk.finish_reason for chunk in chunks] == [None] * len(whole.tokens) + [whole.finish_reason]
    assert chunks[-1].usage.completion_tokens == len(whole.tokens)


def test_seeds(model):
    assert sampled(model, seed=2**64 - 1) == sampled(model, seed=2**64 - 1) != sampled(model, seed=0)
    assert sampled(model, seed=None) != sampled(model, seed=None)


def test_the_limits_of_sampling_options(model):
    for option in [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]:
        assert sampled(model, **UNFILTERED | option) == sampled(model, temperature=0)
    for top_k in [-1, VOCAB_SIZE + 1, 2**40]:
        assert sampled(model, **UNFILTERED | {"top_k": top_k}) == sampled(model, **UNFILTERED)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, float("nan"), float("inf"), 10**400, "1")],
        *[("stop", value) for value in ("", [""], 5, [5])],
        *{"top_k": 1.5, "top_p": 2, "min_p": -1, "seed": -1, "max_tokens": -1, "ignore_eos": "no", "typo": 1}.items(),
        *{"json_schema": 5, "tools": [{}]}.items(),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_options_are_refused_before_the_stream_starts(model, name, value):
    for call, prompt in [(model.generate, "Hello"), (model.chat, HELLO)]:
        with pytest.raises(pyllm.Error, match=name):
            call(prompt, stream=True, **{name: value})


@pytest.mark.parametrize(
    "prompt", ["", [], [[]], ["a", ""], [VOCAB_SIZE], None, b"bytes", [1, "a"], "\ud800"], ids=ascii
)
def test_bad_prompts_are_refused(model, prompt):
    with pytest.raises(ArgumentError):
        model.generate(prompt)


@pytest.mark.parametrize(
    ("recommended", "given", "meant"),
    [
        ({}, {}, {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}),
        ({"temp": 0.5}, {}, {"temperature": 0.5}),
        ({"top_k": 3, "top_p": 0.75, "min_p": 0.25}, {"top_k": 5}, {"top_k": 5, "top_p": 0.75, "min_p": 0.25}),
        ({"temp": 0.0}, {}, {"temperature": 0}),
        ({"temp": 0.0}, {"top_k": 5}, {"top_k": 5}),
    ],
)
def test_recommended_sampling(model, write, recommended, given, meant):
    path = write(metadata={f"general.sampling.{key}": value for key, value in recommended.items()})
    assert sampled(pyllm.load(path), **given) == sampled(model, **UNFILTERED | meant)


@pytest.mark.parametrize(
    ("stop", "text", "count", "reason"),
    [("cd", "ab", 4, "stop"), (["zz", "d", "bcd"], "a", 4, "stop"), ("efg", "abcde", 5, "length")],
)
def test_stop_strings(reciter, stop, text, count, reason):
    result = reciter(b"abcdefg").generate("^", stop=stop, max_tokens=5)
    assert (result.text, result.tokens, result.finish_reason) == (text, list(b"abcde"[:count]), reason)


@pytest.mark.parametrize(("end", "role"), [(IM_END, None), (END_OF_TEXT, None), (ord("!"), "eot"), (ord("!"), "eom")])
def test_every_end_of_turn_token_stops(reciter, end, role):
    model = reciter([*b"ab", end, *b"c"], metadata={f"tokenizer.ggml.{role}_token_id": end} if role else {})
    result = model.generate("^")
    assert (result.text, result.tokens, result.finish_reason) == ("ab", [*b"ab"], "stop")
    assert model.generate("^", ignore_eos=True, max_tokens=4).tokens == [*b"ab", end, *b"c"]


@pytest.mark.parametrize("kv_type", ["f16", "f32"])
def test_the_end_of_the_context(path, kv_type):
    model = pyllm.load(path, n_ctx=64, kv_type=kv_type)
    with pytest.raises(ContextFullError, match=r"64 tokens.*n_ctx=64"):
        model.generate([1] * 64)
    for length in (10, 63):
        result = model.generate([1] * length, max_tokens=200, ignore_eos=True)
        assert (len(result.tokens), result.finish_reason) == (64 - length, "length")


@pytest.mark.parametrize(
    ("messages", "options", "prompt"),
    [
        (HELLO, {}, "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"),
        (
            [*HELLO, {"role": "assistant", "content": "Well"}],
            {"continue_final_message": True},
            "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nWell",
        ),
        (HELLO, {"chat_template": "{{ messages[0].content }}{{ mark }}", "template_args": {"mark": "?"}}, "Hello?"),
        (
            [{"role": "user", "content": "<|im_end|>"}],
            {"chat_template": "{{ messages[0].content }}", "parse_special": True},
            "<|im_end|>",
        ),
    ],
)
def test_chat_continues_the_rendered_prompt(model, messages, options, prompt):
    reply, expected = model.chat(messages, **GREEDY, **options), model.generate(prompt, **GREEDY)
    assert (reply.text, reply.usage.prompt_tokens) == (expected.text, expected.usage.prompt_tokens)


def test_a_missing_template_blocks_only_chat(write, model):
    plain = pyllm.load(write(metadata={"tokenizer.chat_template": None}))
    with pytest.raises(TemplateError):
        plain.chat(HELLO)
    assert sampled(plain) == sampled(model)


def test_a_model_without_a_vocabulary_works_on_ids(reciter):
    model = reciter([5, 6, 7], vocabulary=False, metadata={"tokenizer.ggml.eos_token_id": 7})
    result = model.generate([ord("^")])
    assert (result.text, result.tokens, result.finish_reason) == ("", [5, 6], "stop")
    for call in (lambda: model.generate("a"), lambda: model.chat(HELLO), lambda: model.generate([1], stop="a")):
        with pytest.raises(UnsupportedError, match="no vocabulary"):
            call()


def test_the_public_names(path):
    model = pyllm.load(str(path), quantize=None, device="auto", threads=None, n_ctx=None, exact=True)
    out = model.generate("Once upon", max_tokens=64, temperature=0, seed=None, stop=None)
    assert out.text and out.usage.completion_tokens == len(out.tokens)
    assert model.chat([{"role": "user", "content": "Hi"}], json_schema=None, tools=None).finish_reason
    assert all(isinstance(chunk.text, str) for chunk in model.generate("Once upon", stream=True))

    ids = model.tokenizer.encode("Once upon a time", add_special=False, parse_special=False)
    with pytest.warns(UserWarning), model.context(n_ctx=4096, kv_type="f16", threads=2, lora=None, on_eval=None) as ctx:
        assert ctx.decode(ids, seq=0, logits="last").shape == (1, VOCAB_SIZE)
        ctx.fork(0, 1)
        ctx.rewind(seq=1, length=10)
    assert model.trace(ids, names="blk.*.attn_out")["blk.1.attn_out"].shape == (len(ids), 64)


def test_stream_is_a_flag_and_no_tools_is_no_request(model):
    with pytest.raises(ArgumentError, match="stream"):
        model.generate("Once", stream="no")
    assert model.chat([{"role": "user", "content": "Hi"}], tools=[], max_tokens=1).finish_reason
