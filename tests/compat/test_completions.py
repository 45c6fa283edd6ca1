"""The shapes that these tests expect are those of llama-cpp-python 0.3.38."""

import json
import re
from collections import Counter, deque

import numpy as np
import pytest

import pyllm
from pyllm.compat import JSON_GBNF, Llama, LlamaGrammar, LlamaPromptLookupDecoding, MinTokensLogitsProcessor
from pyllm.errors import ArgumentError, ContextFullError, GrammarError, SamplingError, UnsupportedError
from tests.support.vocabulary import END_OF_TEXT, IM_END, bpe_metadata, sentencepiece_metadata

ASCII = dict.fromkeys([*range(128, 256), END_OF_TEXT, IM_END], -np.inf)
HELLO = [265]


def text_of(result):
    return result["choices"][0]["text"]


def log_softmax(model, ids):
    with model.context() as context:
        logits = context.decode(ids, logits="all").astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def test_the_shape_and_the_defaults(llama, model, path):
    result = llama("Hello", seed=3, logit_bias=ASCII)
    usual = {"max_tokens": 16, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    text = model.generate("Hello", seed=3, logit_bias=ASCII, **usual).text
    assert re.fullmatch("cmpl-[0-9a-f-]{36}", result.pop("id")) and type(result.pop("created")) is int
    assert result == {
        "object": "text_completion",
        "model": path,
        "choices": [{"text": text, "index": 0, "logprobs": None, "finish_reason": "length"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 16, "total_tokens": 17},
    }
    assert text_of(llama.create_completion(HELLO, seed=3, logit_bias=ASCII)) == text
    assert llama("Hello", model="mine")["model"] == "mine"


def test_the_model_s_recommendations_play_no_part(llama, write):
    other = Llama(write(metadata={"general.sampling.mirostat": 2, "general.sampling.penalty_repeat": 2.0}), n_threads=1)
    assert text_of(other("Hello", seed=1)) == text_of(llama("Hello", seed=1))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"top_k": 3}, {"top_k": 3}),
        ({"top_p": 0.5, "min_p": 0}, {"top_p": 0.5, "min_p": 0}),
        ({"typical_p": 0.4, "temperature": 2}, {"typical_p": 0.4, "temperature": 2}),
        ({"typical_p": 0.1, "temperature": 0}, {"temperature": 0}),
        ({"temperature": -1}, {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}),
        ({"mirostat_mode": 1, "mirostat_tau": 3}, {"mirostat": 1, "mirostat_tau": 3, "temperature": 1}),
        ({"mirostat_mode": 2, "mirostat_eta": 0.9}, {"mirostat": 2, "mirostat_eta": 0.9, "temperature": 1}),
    ],
)
def test_sampling_arguments(llama, model, given, meant):
    common = {"seed": 5, "max_tokens": 30, "logit_bias": ASCII}
    text = text_of(llama("Hello", **common, **given))
    assert text == model.generate("Hello", **common, **meant).text != text_of(llama("Hello", **common))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"top_p": 40, "typical_p": 2, "min_p": -1}, {"top_p": 1, "min_p": 0}),
        ({"max_tokens": 4.5}, {"max_tokens": 5}),
        ({"seed": -2}, {"seed": 2**32 - 2}),
        ({"stop": [""]}, {}),
        ({"stop": deque(["", *"aeiou"])}, {"stop": [*"aeiou"]}),
    ],
)
def test_looser_forms_of_arguments(llama, given, meant):
    usual = {"seed": 5, "max_tokens": 30, "logit_bias": ASCII}
    assert llama("Hello", **usual | given)["choices"] == llama("Hello", **usual | meant)["choices"]


def test_penalties_count_only_the_last_generated_tokens(path, model):
    prompt, tokens = list(range(32, 100)), []
    with model.context() as context:
        for _ in range(24):
            logits = context.decode(tokens[-1:] or prompt)[0]
            logits[list(ASCII)] = -np.inf
            for token, count in Counter(tokens[-5:]).items():
                logits[token] = logits[token] * (1 / 1.5 if logits[token] > 0 else 1.5) - 0.4 * count - 0.7
            tokens.append(int(logits.argmax()))
    llama = Llama(path, n_threads=1, last_n_tokens_size=5)
    penalties = {"repeat_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.7}
    llama(prompt, max_tokens=25, temperature=0, logit_bias=ASCII, **penalties)
    assert llama.input_ids.tolist() == prompt + tokens


def test_calls_differ_and_a_run_repeats(path):
    def run(seed):
        llama = Llama(path, n_threads=1, seed=seed)
        return [text_of(llama("Hello", logit_bias=ASCII)) for _ in range(2)]

    assert run(7) == run(7)
    assert len({*run(7), *run(-1), *run(-1)}) == 6


@pytest.mark.parametrize("max_tokens", [None, 0, -1, 1000])
def test_a_completion_ends_with_the_context(path, max_tokens):
    result = Llama(path, n_threads=1, n_ctx=24)("Hello", max_tokens=max_tokens, logit_bias=ASCII)
    assert (result["usage"]["total_tokens"], result["choices"][0]["finish_reason"]) == (24, "length")


def test_a_prompt_that_is_too_long_is_a_value_error(llama):
    with pytest.raises(ValueError, match=r"Requested tokens \(512\) exceed context window of 512") as raised:
        llama("x" * 512)
    assert isinstance(raised.value, ContextFullError)


def test_an_empty_prompt_is_a_bos(llama):
    llama("", max_tokens=1)
    assert llama.input_ids.tolist() == [END_OF_TEXT]


def test_a_stream_has_whole_characters_and_what_was_held_back(llama, saying):
    chunks = list(llama("Hello", stream=True, stop="<>", logits_processor=saying("a😀<")))
    assert len({(chunk["id"], chunk["created"], chunk["object"], *chunk) for chunk in chunks}) == 1
    assert [chunk["choices"] for chunk in chunks] == [
        [{"text": text, "index": 0, "logprobs": None, "finish_reason": reason}]
        for text, reason in [("a", None), ("😀", None), ("<", None), ("", "stop")]
    ]


def test_stop_strings_and_echo(llama, saying):
    result = llama("Hello", echo=True, stop=["zz", "cd"], logits_processor=saying("abcde"))
    assert (text_of(result), result["choices"][0]["finish_reason"]) == ("Helloab", "stop")
    assert llama.input_ids.tolist() == [*HELLO, *b"abc"]
    assert "".join(map(text_of, llama(HELLO, echo=True, stream=True, logits_processor=saying("ab")))) == "Helloab"


@pytest.mark.parametrize("add_bos", [False, True])
def test_logprobs_with_echo(write, saying, add_bos):
    path, tokens = write(metadata=bpe_metadata(add_bos=add_bos)), ["Hello", " the", "", "", "x", " a"]
    llama, model = Llama(path, n_threads=1), pyllm.load(path, threads=1)
    found = llama("Hello theé", echo=True, logprobs=2, logits_processor=saying("x a"))["choices"][0]["logprobs"]
    ids = llama.tokenize("Hello theéx a".encode())
    expected = log_softmax(model, ids)[np.arange(len(ids) - 1), ids[1:]][-5:]
    assert (found["tokens"], found["text_offset"]) == (tokens, [0, 5, 9, 9, 10, 11])
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    np.testing.assert_allclose(found["token_logprobs"][1:], expected, atol=1e-4)
    assert found["top_logprobs"][-1][" a"] == found["token_logprobs"][-1]
    assert max(found["top_logprobs"][-1].values()) == pytest.approx(log_softmax(model, ids)[-2].max(), abs=1e-4)


def test_offsets_leave_out_the_space_that_sentencepiece_adds(write):
    vocabulary = sentencepiece_metadata()
    llama = Llama(write("llama", False, metadata=vocabulary, vocab_size=290), n_threads=1)
    found = llama("Hello the", max_tokens=1, echo=True, logprobs=0, temperature=0)["choices"][0]["logprobs"]
    assert (found["tokens"][:2], found["text_offset"]) == ([" Hello", " the"], [0, 5, 9])
    assert llama.detokenize(ids := llama.tokenize(b"Hello")) == b"Hello"
    assert llama.detokenize([*ids[1:], 289]) == b" Hello"


def test_streamed_logprobs_join_to_the_whole(llama, saying):
    whole = llama("Hello", logprobs=1, stop="cd", logits_processor=saying("aébcd"))["choices"][0]["logprobs"]
    *chunks, last = llama("Hello", logprobs=1, stop="cd", logits_processor=saying("aébcd"), stream=True)
    assert last["choices"][0]["logprobs"] is None and whole["text_offset"] == [5, 6, 6, 7, 8, 9]
    assert {key: [item for each in chunks for item in each["choices"][0]["logprobs"][key]] for key in whole} == whole


def test_processors_see_the_prompt_and_run_in_order(llama):
    seen = []

    def first(input_ids, scores):
        seen.append((input_ids.dtype, input_ids.tolist()))
        return np.arange(len(scores))

    result = llama(HELLO, max_tokens=2, temperature=0, logits_processor=[first, lambda _, scores: -abs(scores - 65)])
    assert (text_of(result), seen) == ("AA", [(np.intc, HELLO), (np.intc, [*HELLO, 65])])
    with pytest.raises(SamplingError, match="ZeroDivisionError"):
        llama("Hello", logits_processor=[lambda *_: 1 / 0])


def test_min_tokens_and_a_bias_work_together(llama):
    processors = [MinTokensLogitsProcessor(3, IM_END)]
    result = llama("Hello", logit_bias={IM_END: 200, "66": 100}, logits_processor=processors)
    assert (text_of(result), len(processors)) == ("BBB", 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [0, 2, 3])
def test_stopping_criteria_lose_no_text(llama, model, saying, stream, length):
    seen = []

    def is_enough(input_ids, logits):
        seen.append(logits)
        return len(input_ids) == 1 + length

    result = llama("Hello", stream=stream, stop="<>", stopping_criteria=[is_enough], logits_processor=saying("a<bcd"))
    chunks = list(result) if stream else [result]
    assert ("".join(map(text_of, chunks)), chunks[-1]["choices"][0]["finish_reason"]) == ("a<b"[:length], "stop")
    assert stream or result["usage"]["completion_tokens"] == length
    np.testing.assert_allclose(Llama.logits_to_logprobs(seen[0]), log_softmax(model, HELLO)[0], atol=1e-4)


def test_grammars(llama, tmp_path, saying):
    (file := tmp_path / "digits.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= [0-9]{3} "!"\r\n')
    assert re.fullmatch(r"\d{3}!", text_of(llama("Hello", grammar=LlamaGrammar.from_file(file))))
    schema = LlamaGrammar.from_json_schema(json.dumps({"enum": [[1], [2]]}), verbose=False)
    assert json.loads(text_of(llama("Hello", grammar=schema, max_tokens=99))) in ([1], [2])
    grammar, text = LlamaGrammar.from_string(JSON_GBNF), '{"a": [1.5e3, null, {}], "b": "\\n"}'
    assert text_of(llama("Hello", max_tokens=99, grammar=grammar, logits_processor=saying(text))) == text
    assert text_of(llama("Hello", grammar=grammar, logits_processor=saying("[1]"))).startswith("{")
    with pytest.raises(GrammarError, match="'missing' is not defined"):
        LlamaGrammar.from_string("root ::= missing")
    with pytest.raises(GrammarError, match="cannot read the grammar"):
        LlamaGrammar.from_file(tmp_path / "absent.gbnf")


def test_prompt_lookup_speculates_and_changes_nothing(llama, path, monkeypatch):
    drafts, generate = [], pyllm.Model.generate

    def record(self, prompt, **options):
        drafts.append((options.get("draft"), options.get("draft_tokens")))
        return generate(self, prompt, **options)

    monkeypatch.setattr(pyllm.Model, "generate", record)
    fast = Llama(path, n_threads=1, draft_model=LlamaPromptLookupDecoding(num_pred_tokens=3))
    assert text_of(fast("ab" * 9, seed=1)) == text_of(llama("ab" * 9, seed=1))
    assert drafts == [("ngram", 3), (None, None)]


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        ({"suffix": "}"}, UnsupportedError, "suffix"),
        ({"tfs_z": 0.9}, UnsupportedError, "tfs_z"),
        ({"mirostat_mode": 3}, ArgumentError, "mirostat_mode"),
        ({"repeat_penalty": 0}, ArgumentError, "1 that turns it off"),
        ({"top_p": "high"}, ArgumentError, "top_p"),
        ({"grammar": 'root ::= "a"'}, ArgumentError, "LlamaGrammar.from_string"),
        ({"stopping_criteria": [3]}, ArgumentError, "stopping_criteria"),
        ({"logit_bias": {9999: 1}}, ArgumentError, "outside the vocabulary"),
        ({"prompt": b"Hello"}, ArgumentError, "token ids"),
    ],
)
def test_refusals(llama, given, kind, message):
    with pytest.raises(kind, match=message):
        llama(**{"prompt": "Hello", "stream": True} | given)
