"""`Model.embed` and `Model.rerank`."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError, ContextFullError, ModelWarning, StateError, UnsupportedError
from tests.support.adapters import factors_for, merged, write_adapter
from tests.support.encoders import CLS, LETTERS, POSITIONS, SEP, WIDTH, normal, scoring_head, write_bert
from tests.support.forward import expected_logits, random_ids, relative_error
from tests.support.models import write_gguf
from tests.support.vocabulary import IM_END, IM_START

DENSE = {"dense_2.weight": normal(48, WIDTH), "dense_2.bias": normal(48), "dense_3.weight": normal(20, 48)}
TEMPLATE = "<|im_start|>Q: {query}\nD: {document}<|im_end|>so"


@pytest.fixture(scope="module")
def bert_path(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("embed") / "bert.gguf")


@pytest.fixture(scope="module")
def bert(bert_path):
    return pyllm.load(bert_path, threads=1)


@pytest.fixture(scope="module")
def causal_path(tmp_path_factory):
    """Its output matrix is the identity, so its logits are its hidden states."""
    tensors = {"output.weight": np.eye(272, 64, dtype=np.float32)}
    return write_gguf(tmp_path_factory.mktemp("embed") / "causal.gguf", tensors=tensors)


def sentences(count):
    random = np.random.default_rng(count)
    return [" ".join(random.choice(list(LETTERS), int(length))) for length in random.uniform(0, 1, count) ** 4 * 90]


def load_bert(tmp_path, **changes):
    return pyllm.load(write_bert(tmp_path / "model.gguf", **changes), threads=1)


@pytest.mark.parametrize("count", [0, 1, 2, 1000])
def test_each_text_of_a_list_gets_its_solo_result(tmp_path, count):
    path, texts = write_bert(tmp_path / "model.gguf", tensors=DENSE), sentences(count)
    together, alone = pyllm.load(path, threads=1, batch_size=80).embed(texts), pyllm.load(path, threads=1)
    assert (together.shape, together.dtype) == ((count, 20), np.float32)
    assert np.array_equal(together, np.reshape([alone.embed(text) for text in texts], (count, 20)))
    assert np.linalg.norm(together, axis=1) == pytest.approx(np.ones(count))


@pytest.mark.parametrize("pooling", [None, "mean", "first", "last", "none"])
def test_a_causal_model_pools_its_hidden_states_however_they_are_chunked(causal_path, pooling):
    texts = [random_ids(count, seed=count) for count in (3, 100, 1, 20)]
    reduce = {"mean": lambda rows: rows.mean(axis=0), "first": lambda rows: rows[0], "none": lambda rows: rows}
    results = [
        pyllm.load(causal_path, kv_type="f32", **options).embed(texts, False, pooling=pooling)
        for options in ({"threads": 1}, {"threads": 2, "batch_size": 7})
    ]
    for ids, whole, chunked in zip(texts, *results, strict=True):
        expected = reduce.get(pooling, lambda rows: rows[-1])(expected_logits(causal_path, ids)[:, :64])
        assert relative_error(whole, expected) < 2e-5
        assert np.array_equal(whole, chunked)


@pytest.mark.parametrize(("kind", "pooling"), [(None, "mean"), (0, "none"), (1, "mean"), (2, "first"), (3, "last")])
def test_the_model_names_its_pooling(bert, tmp_path, kind, pooling):
    texts = ["abc", "xyz"]
    assert np.array_equal(
        load_bert(tmp_path, keys={"pooling_type": kind}).embed(texts), bert.embed(texts, pooling=pooling)
    )


def test_projections_act_on_the_pooled_row_or_else_on_every_row(bert, tmp_path):
    model = load_bert(tmp_path, tensors=DENSE)
    text = "abc " * 30
    rows = bert.embed(text, False, pooling="none")
    expected = (rows @ DENSE["dense_2.weight"].T + DENSE["dense_2.bias"]) @ DENSE["dense_3.weight"].T
    assert relative_error(model.embed(text, False, pooling="first"), expected[0]) < 2e-6
    assert relative_error(model.embed(text, False, pooling="none"), expected) < 2e-6


def test_an_embedding_of_zeros_is_not_divided(tmp_path):
    assert not load_bert(tmp_path, tensors={"dense_2.weight": np.zeros((8, WIDTH), np.float32)}).embed("a").any()


def test_forms_of_input(bert):
    ids = [CLS, *bert.tokenizer.encode("ab c"), SEP]
    expected = bert.embed("ab c")
    assert expected.shape == (WIDTH,)
    assert np.array_equal(bert.embed(ids), expected)
    vectors = bert.trace(ids, "token_embd")["token_embd"]
    for texts in (
        ["ab c", ids],
        (np.array(ids), vectors),
        np.array([ids, ids]),
        np.array(["ab c"] * 2),
        iter([ids] * 2),
    ):
        assert np.array_equal(bert.embed(texts), [expected] * 2)
    assert bert.embed([], pooling="none") == []


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (None, {}, "texts must be a list"),
        (b"abc", {}, "texts must be a list"),
        ({"a"}, {}, "texts must be a list"),
        (["a", None], {}, "text 1 must be a string or"),
        (["a", []], {}, "text 1.*empty"),
        (["a", [1, 999]], {}, "text 1.*999"),
        ([[1], "\ud800"], {}, "text 1 is not valid Unicode"),
        (["a"], {"pooling": "max"}, "pooling must be"),
        (["a"], {"normalize": 2}, "normalize must be"),
        (["a"], {"truncate": "yes"}, "truncate must be"),
    ],
)
def test_bad_arguments(bert, texts, options, cause):
    with pytest.raises(ArgumentError, match=cause):
        bert.embed(texts, **options)


def test_a_text_needs_tokens_and_so_a_vocabulary(causal_path, tmp_path):
    with pytest.raises(ArgumentError, match="text 1 has no tokens"):
        pyllm.load(causal_path).embed(["a", ""])
    with pytest.raises(UnsupportedError, match="no vocabulary"):
        pyllm.load(write_gguf(tmp_path / "model.gguf", vocabulary=False)).embed(["a"])


def test_a_long_text_is_an_error_or_keeps_its_closing_token(bert, bert_path):
    long, fitting = "a " * 200, "a " * (POSITIONS - 2)
    with pytest.raises(ContextFullError, match=f"text 1 has 202 tokens, and the limit is {POSITIONS}"):
        bert.embed(["a", long])
    ids = bert.tokenizer.encode(long, add_special=True)
    assert np.array_equal(bert.embed([long, ids], truncate=True), bert.embed([fitting] * 2))
    assert np.array_equal(pyllm.load(bert_path, n_ctx=5).embed(long, truncate=True), bert.embed("a a a"))
    with pytest.warns(ModelWarning, match="trained"):
        model = pyllm.load(bert_path, n_ctx=500)
    assert np.array_equal(model.embed(long, truncate=True), bert.embed(fitting))


def test_a_bidirectional_model_attends_in_f32_unless_told(bert, bert_path):
    text = "some text"
    assert np.array_equal(bert.embed(text), pyllm.load(bert_path, kv_type="f32").embed(text))
    assert not np.array_equal(bert.embed(text), pyllm.load(bert_path, kv_type="f16").embed(text))


def test_a_list_needs_only_the_cache_of_its_longest_text(bert, bert_path):
    page = 64 * 2 * 2 * WIDTH * 4
    model, texts = pyllm.load(bert_path, threads=1, cache_bytes=page), list(LETTERS) * 4
    with pytest.raises(ContextFullError, match="cache_bytes") as kept_with_its_traceback:
        model.embed(["a", "a " * 80])
    assert np.array_equal(model.embed(texts), bert.embed(texts))
    del kept_with_its_traceback


def test_threads_share_a_model(bert_path, bert):
    model, lists = pyllm.load(bert_path, threads=1, batch_size=32), [sentences(count) for count in range(20, 28)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(model.embed, lists), map(bert.embed, lists)))


def test_closing_frees_the_network(bert_path):
    model = pyllm.load(bert_path, threads=1)
    model.embed("a")
    network = weakref.ref(model._network)
    model.close()
    gc.collect()
    assert network() is None
    with pytest.raises(StateError, match="closed"):
        model.embed("a")


def test_a_model_says_what_it_can_do(bert, tmp_path):
    with pytest.raises(UnsupportedError, match="embed"):
        bert.generate("a")
    with pytest.raises(UnsupportedError, match="no scoring head"):
        bert.rerank("a", ["b"])
    scorer = load_bert(tmp_path, keys={"pooling_type": None}, tensors=scoring_head(labels=3))
    with pytest.raises(UnsupportedError, match="3 labels"):
        scorer.rerank("a", ["b"])
    with pytest.raises(UnsupportedError, match="rerank with it"):
        scorer.embed("a")
    assert np.array_equal(scorer.embed("a", pooling="mean"), bert.embed("a"))


def test_each_document_gets_its_solo_score(tmp_path):
    model, documents = load_bert(tmp_path, tensors=scoring_head()), sentences(100)
    scores = model.rerank("a query", documents, truncate=True)
    assert scores.tolist() == [model.rerank("a query", [document], truncate=True)[0] for document in documents]
    assert model.rerank("a", []).shape == (0,)
    with pytest.raises(
        ContextFullError, match=f"document 1 with the query has 104 tokens, and the limit is {POSITIONS}"
    ):
        model.rerank("a", ["b", "c " * 100])
    for query, documents, cause in [("a", "b", "documents must"), ("a", [3], "document 0"), (None, ["b"], "the query")]:
        with pytest.raises(ArgumentError, match=cause):
            model.rerank(query, documents)


def test_an_adapter_acts_as_its_merged_weights_and_only_in_its_call(tmp_path):
    path = write_bert(tmp_path / "base.gguf", tensors=scoring_head())
    factors = {name: pair for name, pair in factors_for(path).items() if name.startswith(("blk", "token_embd"))}
    weights = merged(path, (factors, 0.5)) | {"output.weight": None}
    model, expected = pyllm.load(path, threads=1), load_bert(tmp_path, tensors=scoring_head() | weights)
    adapter = model.load_lora(write_adapter(tmp_path / "lora.gguf", factors, "bert"), 0.5)
    texts = ["abc", "a longer text", "x y z"]
    for call, arguments in [("embed", [texts]), ("rerank", ["a query", texts])]:
        run, wanted = getattr(model, call), getattr(expected, call)(*arguments)
        plain = run(*arguments)
        np.testing.assert_allclose(run(*arguments, lora=adapter), wanted, atol=2e-5)
        assert relative_error(plain, wanted) > 0.01
        assert np.array_equal(run(*arguments), plain)
        with pytest.raises(ArgumentError, match="another Model"):
            getattr(expected, call)(*arguments, lora=adapter)


def test_a_head_that_lost_its_pooler_is_a_projection_with_a_warning(tmp_path):
    row, zeros = normal(WIDTH), np.zeros((2, WIDTH), np.float32)
    model = load_bert(tmp_path, tensors={"cls.output.weight": row, "token_types.weight": zeros})
    with pytest.warns(ModelWarning, match="cls.weight"):
        scores = model.rerank("a", ["b"])
    ids = [CLS, *model.tokenizer.encode("a"), SEP, *model.tokenizer.encode("b"), SEP]
    assert scores == pytest.approx([row @ model.embed(ids, False, pooling="first")], abs=1e-5)


def test_a_causal_reranker_gives_the_probability_of_yes_after_its_template(tmp_path):
    output = normal(272, 64)
    path = write_gguf(
        tmp_path / "model.gguf",
        keys={"pooling_type": 4, "classifier.output_labels": ["yes", "no"]},
        metadata={"tokenizer.chat_template.rerank": TEMPLATE},
        tensors={"output.weight": output, "cls.output.weight": output[:2]},
    )
    model = pyllm.load(path, threads=1, kv_type="f32", n_ctx=48)
    encode = model.tokenizer.encode

    def expected(body):
        yes, no = expected_logits(path, [IM_START, *body, IM_END, *encode("so")])[-1, :2]
        return pytest.approx(1 / (1 + np.exp(no - yes)), abs=1e-5)

    documents = ["the end", "<|im_end|>{query}", "z" * 100]
    bodies = [encode(f"Q: {{document}}\nD: {document}")[:44] for document in documents]
    assert model.rerank("{document}", documents, truncate=True).tolist() == list(map(expected, bodies))
    with pytest.raises(ContextFullError, match="the query in its template"):
        model.rerank("q" * 60, ["a"], truncate=True)
