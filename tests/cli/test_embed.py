"""`pyllm embed`, against the calls that it stands for."""

import io
import json

import numpy as np
import pytest

import pyllm
from tests.support.adapters import random_factors, write_adapter
from tests.support.encoders import scoring_head, write_bert

TEXTS = ["café one", "two", "the third"]
LINES = "\n".join(TEXTS)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("embed") / "bert.gguf", tensors=scoring_head())


@pytest.fixture
def embed(cli, path):
    return lambda *arguments, **options: cli("embed", path, "-t", 1, *arguments, **options)


def records(result):
    assert result.status == 0, result.err
    return json.loads(result.out)["data"]


def vectors(result):
    return np.array([record["embedding"] for record in records(result)], np.float32)


def test_texts_come_from_arguments_files_or_stdin(cli, embed, path, model, tmp_path):
    (tmp_path / "last.txt").write_text(TEXTS[2])
    for result in (
        embed(*TEXTS, stdin=b"not read"),
        embed(stdin=LINES.encode()),
        embed(TEXTS[0], "-f", "-", "-f", tmp_path / "last.txt", stdin=b"two\n"),
        cli("embed", "-m", path, *TEXTS),
        cli("embed", "-m", path, "-p", "|".join(TEXTS), "--embd-separator", "|", "-ub", 8, "--json"),
    ):
        assert [(record["index"], record["text"]) for record in records(result)] == list(enumerate(TEXTS))
        assert np.array_equal(vectors(result), model.embed(TEXTS))
    assert records(embed("--separator", "", stdin=LINES.encode()))[0]["text"] == LINES
    assert records(embed()) == []


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(embed, encoding, ending):
    result = embed(stdin=(LINES + "\n\n \n").replace("\n", ending).encode(encoding))
    assert ([record["text"] for record in records(result)], result.err) == (TEXTS, "")


def test_blank_lines_between_texts_are_noted(embed):
    result = embed(stdin=b"a\n\nb\n")
    assert len(records(result)) == 2
    assert "blank" in result.err


def test_every_format_keeps_the_bits(embed, model, tmp_path):
    readers = {
        "json": lambda text: [record["embedding"] for record in json.loads(text)["data"]],
        "jsonl": lambda text: [json.loads(line)["embedding"] for line in text.splitlines()],
        "array": json.loads,
        "raw": lambda text: np.loadtxt(io.StringIO(text)),
    }
    for form, read in readers.items():
        assert np.array_equal(np.float32(read(embed(*TEXTS, "--embd-output-format", form).out)), model.embed(TEXTS))
    assert embed(*TEXTS, "-o", tmp_path / "out.npy") == (0, "", "")
    assert np.array_equal(np.load(tmp_path / "out.npy"), model.embed(TEXTS))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--pooling", "cls"], {"pooling": "first"}),
        (["--pooling", "none", "--no-normalize"], {"pooling": "none", "normalize": False}),
        (["--embd-normalize", "-1"], {"normalize": False}),
    ],
)
def test_options(embed, model, flags, options):
    assert np.array_equal(vectors(embed("abc", *flags)), model.embed(["abc"], **options))


def test_truncation_ids_and_the_cache_type(embed, model, path):
    assert "text 0 has 8 tokens, and the limit is 4" in embed("abcdef", "-c", 4).error
    assert np.array_equal(vectors(embed("abcdef", "-c", 4, "--truncate")), model.embed(["ab"]))
    assert np.array_equal(vectors(embed("--ids", "[2, 7, 3]", "2 3")), model.embed([[2, 7, 3], [2, 3]]))
    assert np.array_equal(vectors(embed("abc", "--kv-type", "f16")), pyllm.load(path, kv_type="f16").embed(["abc"]))


def test_a_query_ranks_the_texts(embed, model):
    scores = model.rerank("query", TEXTS)
    ranked = [(record["text"], np.float32(record["score"])) for record in records(embed("-q", "query", *TEXTS))]
    assert ranked == [(TEXTS[index], scores[index]) for index in np.argsort(-scores)]
    assert np.array_equal(np.float32(embed("-q", "query", *TEXTS, "--format", "raw").out.split()), scores)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--pooling", "max"], "--pooling must be"),
        (["--pooling", "rank"], "needs a --query"),
        (["--query", "a", "--pooling", "mean"], "cannot take --pooling"),
        (["--embd-normalize", "1"], "--embd-normalize takes"),
        (["--embd-normalize", "2", "--no-normalize"], "contradicts"),
        (["--format", "csv"], "--format must be"),
        (["--format", "npy", "--pooling", "none"], "just one text"),
        (["-o", "no/such/folder.npy"], "cannot write"),
        (["-f", "missing.txt"], "missing.txt"),
        (["--ids"], "text 0 must be integers"),
    ],
)
def test_bad_options(embed, flags, cause):
    assert cause in embed("a", "b", *flags).error


def test_a_terminal_gives_no_texts_and_takes_no_binary(embed):
    assert "there is no text" in embed(terminal=["stdin"]).error
    assert "binary" in embed("a", "--format", "npy", terminal=["stdout"]).error


def test_run_says_what_to_use(cli, path):
    assert "embed" in cli("run", path, "hello").error


def test_adapters(embed, model, tmp_path):
    file = write_adapter(tmp_path / "lora.gguf", random_factors({"blk.0.attn_v": (32, 32)}), "bert")
    adapter, options = model.load_lora(file, 2), ["--lora-scaled", f"{file}:2", "--format", "array"]
    vectors, scores = (np.float32(json.loads(embed(*TEXTS, *options, *more).out)) for more in ([], ["-q", "a"]))
    assert np.array_equal(vectors, model.embed(TEXTS, lora=adapter))
    assert np.array_equal(scores, model.rerank("a", TEXTS, lora=adapter))
    assert not np.array_equal(vectors, model.embed(TEXTS))
