"""`embed` and `create_embedding`."""

import numpy as np
import pytest

from pyllm import compat
from pyllm.compat import Llama
from pyllm.errors import UnsupportedError
from tests.support.encoders import write_bert


@pytest.mark.parametrize(
    ("number", "pool"), [(1, lambda rows: rows.mean(0)), (2, lambda rows: rows[0]), (3, lambda rows: rows[-1])]
)
def test_embeddings(llama, path, write, number, pool):
    rows = np.array(llama.embed("Hello the"))
    assert rows.shape == (2, 64) and llama.pooling_type() == 0
    for pooled in (Llama(path, n_threads=1, pooling_type=number), Llama(write(keys={"pooling_type": number}))):
        np.testing.assert_allclose(vector := pooled.embed("Hello the"), pool(rows), atol=1e-5)
        np.testing.assert_allclose(
            pooled.embed(["Hello the"], normalize=True), [vector / np.linalg.norm(vector)], atol=1e-5
        )
        assert pooled.embed([]) == []
        assert pooled.create_embedding("Hello the", model="mine") == {
            "object": "list",
            "data": [{"object": "embedding", "embedding": vector, "index": 0}],
            "model": "mine",
            "usage": {"prompt_tokens": 2, "total_tokens": 2},
        }


def test_texts_from_any_iterable_and_empty_ones(llama, tmp_path):
    bert = Llama(write_bert(tmp_path / "bert.gguf"), n_threads=1, n_ctx=0)
    expected = bert.embed(["a", ""])
    assert bert.embed(np.array(["a", ""])) == bert.embed(iter(["a", ""])) == expected
    assert bert.embed("", return_count=True) == (expected[1], 2)
    with pytest.raises(ValueError, match="text 1"):  # This vocabulary puts no token around a text.
        llama.embed(["a", ""])


def test_long_texts_are_cut_at_the_context_and_keep_their_closing_token(write):
    path = write(keys={"pooling_type": 3}, metadata={"tokenizer.ggml.add_eos_token": True})
    llama = Llama(path, n_threads=1, n_ctx=32, n_batch=8, embedding=True)
    assert llama.embed("x" * 99, return_count=True) == (llama.embed("x" * 31, truncate=False), 32)
    with pytest.raises(ValueError, match=r"\(33\) exceed"):
        llama.embed("x" * 32, truncate=False)
    with pytest.raises(UnsupportedError, match="rerank"):
        Llama(path, pooling_type=compat.LLAMA_POOLING_TYPE_RANK).embed("x")
