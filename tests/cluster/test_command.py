"""The options of `pyllm batch`. test_on_ray.py runs it for real."""

import json

import numpy as np
import pytest

import pyllm


@pytest.fixture
def batch(without_ray, path, tmp_path, cli):
    """Gives the status, stderr and the rows written."""

    def run(rows, *arguments):
        source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_text("\n".join(map(json.dumps, rows)))
        result = cli("batch", path, "-i", source, "-o", output, *arguments)
        written = list(map(json.loads, output.read_bytes().splitlines())) if output.exists() else None
        return result.status, result.err, written

    return run


def test_generating(batch, path):
    options = ["--column", "q", "--system", "Be brief.", "-n", "9", "--temp", "0", "--rope-freq-base", "20"]
    status, err, rows = batch([{"q": "Hi"}, {"q": 1}], *options)
    with pyllm.load(path, threads=1, rope_freq_base=20) as model:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        assert rows[0]["generated_tokens"] == model.chat(messages, max_tokens=9, temperature=0).tokens
    assert status == 0
    assert err.startswith("wrote 2 rows to ")
    assert err.endswith(", 1 with an error; the first is ArgumentError: q must be text or messages, not 1\n")


def test_embedding(batch, model):
    status, _, [row] = batch([{"text": "a b"}], "--embed", "--pooling", "mean", "--no-normalize")
    assert status == 0
    assert np.array_equal(np.float32(row["embedding"]), model.embed("a b", normalize=False, pooling="mean"))


def test_the_status_says_if_every_row_failed(batch):
    status, err, rows = batch([{"prompt": "Once upon a time"}], "-c", "2")
    assert (status, len(rows)) == (1, 1)
    assert "ContextFullError" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--embed", "--temp", "0"], "temperature would have no effect with --embed"),
        (["--truncate"], "truncate would have no effect without --embed"),
        (["-ngl", "all"], "a worker may use only the GPUs that it reserves: give gpus too"),
    ],
)
def test_options_that_do_not_go_together(batch, arguments, message):
    assert batch([{"prompt": "a", "text": "a"}], *arguments) == (1, f"error: {message}\n", None)
