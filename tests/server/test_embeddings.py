"""Embeddings and reranking."""

import numpy as np
import openai
import pytest

import pyllm
from tests.support.servers import serving

TEXTS = ["a cat", "the quick brown fox " * 4, "z", "over the lazy dog " * 5, "dog"]


@pytest.fixture(scope="module")
def bert(folder):
    with serving(folder / "bert.gguf", "-b", 96) as server:
        yield server


@pytest.fixture(scope="module")
def expected(folder):
    return pyllm.load(folder / "bert.gguf", threads=1)


def embed(server, texts, **options):
    result = server.openai().copy(_extra_kwargs={"_strict_response_validation": "encoding_format" in options})
    result = result.embeddings.create(model="any", input=texts, **options)
    assert [each.index for each in result.data] == list(range(len(result.data)))
    return np.array([each.embedding for each in result.data], np.float32), result.usage.prompt_tokens


def test_floats_and_base64_have_the_engines_bits(bert, expected):
    ids = [expected.tokenizer.encode(text, add_special=True) for text in TEXTS]
    for options in ({}, {"encoding_format": "float"}):  # The client asks for base64 by default.
        for given, count in [(TEXTS, 5), (ids, 5), (TEXTS[0], 1), (ids[0], 1)]:
            rows, tokens = embed(bert, given, **options)
            np.testing.assert_array_equal(rows, expected.embed(TEXTS[:count]))
            assert tokens == sum(map(len, ids[:count]))
    assert isinstance(
        bert.call("/v1/embeddings", {"input": "a", "encoding_format": "base64"}).json["data"][0]["embedding"], str
    )


def test_fewer_dimensions_have_a_length_of_one(bert, expected):
    start = expected.embed(TEXTS)[:, :5]
    np.testing.assert_allclose(
        embed(bert, TEXTS, dimensions=5)[0] * np.linalg.norm(start, axis=1)[:, None], start, 1e-6
    )
    with pytest.raises(openai.BadRequestError, match="have 32"):
        embed(bert, TEXTS, dimensions=33)


def test_a_long_text_is_refused_by_its_place_or_cut_on_request(bert):
    with pytest.raises(openai.BadRequestError, match="text 5 has 202 tokens, and the limit is 96"):
        embed(bert, [*TEXTS, "a " * 200])
    assert embed(bert, "a " * 200, extra_body={"truncate": True})[1] == 96
    assert "1 to 2048" in bert.call("/v1/embeddings", {"input": []}).error()


def test_reranking(bert, expected):
    scores = expected.rerank("pet", TEXTS)
    body = {"query": "pet", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3, "return_documents": True}
    assert bert.call("/v1/rerank", body).json["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": TEXTS[index]}}
        for index in np.argsort(-scores)[:3]
    ]
    assert bert.call("/v1/rerank", {"query": "pet", "documents": []}).json["results"] == []


def test_each_kind_of_model_says_what_it_cannot_do(bert, server, model):
    assert "no scoring head" in server.call("/v1/rerank", {"query": "a", "documents": ["b"]}).error()
    np.testing.assert_array_equal(embed(server, TEXTS)[0], model.embed(TEXTS))
    assert "cannot generate" in bert.call("/v1/completions", {"prompt": "a"}).error()
    assert "cannot chat" in bert.call("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}).error()
    assert {bert.call(route).status for route in ("/props", "/metrics", "/v1/models", "/health")} == {200}
