"""OpenAI's text completions. Its own types forbid the nulls that its service sends, so these read the JSON."""

import numpy as np
import pytest
from openai.types import Completion

import pyllm
from tests.support.models import write_gguf
from tests.support.servers import serving
from tests.support.vocabulary import bpe_metadata

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ROUTE = "/v1/completions"
TEXT = "Hello the wörld"


def test_texts_and_token_ids_alone_and_in_batches(server, model):
    ids, create = model.tokenizer.encode(TEXT), server.openai().completions.create
    expected = model.generate([TEXT, "Bye"], max_tokens=16, n=2, seed=1)
    for prompt in ([TEXT, "Bye"], [ids, list(b"Bye")]):
        result = create(model="any", prompt=prompt, n=2, seed=1)
        assert [(each.index, each.text) for each in result.choices] == list(enumerate(map(str, expected)))
        assert result.usage.prompt_tokens == len(ids) + 3
    for prompt in (TEXT, ids):
        assert create(model="any", prompt=prompt, seed=1, echo=True).choices[0].text == TEXT + expected[0].text


@pytest.mark.parametrize("as_ids", [False, True])
def test_an_echo_without_new_tokens_scores_the_prompt(server, model, as_ids):
    ids = model.tokenizer.encode(TEXT)
    client = server.openai().copy(_extra_kwargs={"_strict_response_validation": False})
    result = client.completions.create(model="a", prompt=ids if as_ids else TEXT, echo=True, logprobs=2, max_tokens=0)
    (choice,), scores = result.choices, result.choices[0].logprobs
    with model.context() as context:
        logits = context.decode(ids, logits="all").astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert (choice.text, choice.finish_reason, result.usage.completion_tokens) == (TEXT, "length", 0)
    assert scores.tokens == ["Hello", " the", " w", "\\xc3", "\\xb6", "r", "l", "d"]
    assert scores.text_offset == [0, 5, 9, 11, 11, 12, 13, 14]
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    np.testing.assert_allclose(scores.token_logprobs[1:], expected[range(len(ids) - 1), ids[1:]], atol=1e-5)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    np.testing.assert_allclose(best, expected[:-1].max(axis=1), atol=1e-5)
    assert all(token in top for token, top in zip(scores.tokens[1:], scores.top_logprobs[1:], strict=True))


@pytest.mark.parametrize("fields", [{}, {"echo": True}, {"logprobs": 1}, {"echo": True, "logprobs": 0}])
def test_a_stream_joins_to_the_whole(server, fields):
    body = {"prompt": [TEXT, "Bye"], "seed": 2, "max_tokens": 30, "stop": ["qq"], **fields}
    pieces = [event["choices"][0] for event in server.call(ROUTE, body | {"stream": True}).events]
    for whole in server.call(ROUTE, body).json["choices"]:
        own = [piece for piece in pieces if piece["index"] == whole["index"]]
        assert "".join(piece["text"] for piece in own) == whole["text"]
        assert [piece["finish_reason"] for piece in own] == [None] * (len(own) - 1) + [whole["finish_reason"]]
        for name, values in (whole["logprobs"] or {}).items():
            assert [value for piece in own for value in piece["logprobs"][name]] == values


def test_offsets_go_on_from_the_prompt(server):
    result = Completion.model_validate(server.call(ROUTE, {"prompt": "ab", "regex": "xéz", "logprobs": 0}).json)
    assert result.choices[0].logprobs.text_offset == [2, 3, 3, 4]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "1 to 2048"),
        ({"prompt": [[]]}, "empty"),
        ({"prompt": [1, 10**30]}, "outside the vocabulary"),
        ({"prompt": [1.5]}, "prompt[0]"),
        ({"prompt": ["a", "b"], "n": 2048}, "not 4096"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, words):
    assert words in server.call(ROUTE, {"prompt": "a"} | fields).error()


def test_a_start_token_takes_no_room_in_an_echo(tmp_path):
    with serving(write_gguf(tmp_path / "model.gguf", metadata=bpe_metadata(add_bos=True))) as server:
        choice = server.call(ROUTE, {"prompt": "ab", "echo": True, "logprobs": 0, "max_tokens": 0}).json["choices"][0]
    scores = choice["logprobs"]
    assert (choice["text"], scores["tokens"], scores["text_offset"]) == ("ab", ["<|endoftext|>", "a", "b"], [0, 0, 1])


def test_a_model_without_a_vocabulary_works_on_ids(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", vocabulary=False)
    expected = pyllm.load(path, threads=1).generate([1, 2], temperature=0, max_tokens=3).tokens
    with serving(path, "--temp", 0, "-n", 3) as server:
        tokens = server.call(ROUTE, {"prompt": [1, 2], "logprobs": 0}).json["choices"][0]["logprobs"]["tokens"]
        assert tokens == [f"token_id:{token}" for token in expected]
        for route, body in {ROUTE: {"prompt": "a"}, "/tokenize": {"content": "a"}}.items():
            assert "no vocabulary" in server.call(route, body).error()
        assert server.call("/props").json["default_generation_settings"]["params"]["max_tokens"] == 3
