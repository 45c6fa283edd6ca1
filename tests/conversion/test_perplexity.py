"""`pyllm.perplexity`, against the same figures worked out from all the logits."""

import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError, CancelledError, UnsupportedError

TEXT = "The quick brown fox,\nnaïve as ever, jumps.\n\n" * 20 + "The end."


def log_probabilities(path, chunks):
    model, half = pyllm.load(path), chunks.shape[1] // 2
    logits = np.concatenate([model.context().decode(chunk, logits="all")[half:-1] for chunk in chunks]).astype(float)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


@pytest.mark.parametrize("length", [9, 64, 600])
def test_every_figure(write, length):
    paths = [write(f"{kind}.gguf", types=kind, context_length=600) for kind in ("Q4_0", "F32")]
    ids = np.random.default_rng(0).integers(200, size=2 * length + 5)
    chunks = ids[: 2 * length].reshape(2, length)
    ours, base = (log_probabilities(path, chunks) for path in paths)
    targets = np.arange(len(ours)), chunks[:, length // 2 + 1 :].ravel()
    divergences, agree = (np.exp(base) * (base - ours)).sum(axis=1), ours.argmax(axis=1) == base.argmax(axis=1)

    def error(values):
        return values.std(ddof=1) / len(values) ** 0.5

    value = np.exp(-ours[targets].mean())
    expected = [value, value * error(ours[targets]), len(ours), 2, np.exp(-base[targets].mean())]
    expected += [divergences.mean(), error(divergences), agree.mean(), error(agree)]
    result = pyllm.perplexity(paths[0], ids, base=paths[1], n_ctx=length)
    assert list(vars(result).values()) == pytest.approx(expected, rel=1e-4)
    assert pyllm.perplexity(paths[0], ids, n_ctx=length) == pyllm.Perplexity(*list(vars(result).values())[:4])


def test_each_chunk_starts_with_bos_if_the_model_wants_one(write):
    model = pyllm.load(write(metadata={"tokenizer.ggml.add_bos_token": True}))
    chunks = np.reshape(model.tokenizer.encode(TEXT, add_special=True)[:96], (3, 32))
    assert chunks[0, 0] == model.tokenizer.bos_id != chunks[1, 0]
    chunks[:, 0] = chunks[0, 0]
    assert pyllm.perplexity(model, TEXT, n_ctx=32, chunks=3) == pyllm.perplexity(model, chunks.ravel(), n_ctx=32)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(dense, tmp_path, encoding, newline):
    (path := tmp_path / "a text.txt").write_text(TEXT + "\n", encoding, newline=newline)
    with pyllm.load(dense) as model:
        assert pyllm.perplexity(model, path, n_ctx=64) == pyllm.perplexity(model, TEXT, n_ctx=64)


def test_refusals(dense, write, tmp_path):
    (latin := tmp_path / "latin.txt").write_text(TEXT, "latin-1")
    (binary := tmp_path / "binary").write_bytes(b"abcd\0" * 400)
    cases = [
        ((latin,), {}, "not valid UTF-8 text at line 2"),
        ((binary,), {}, "NUL characters"),
        ((tmp_path / "absent",), {}, "not found"),
        ((str(latin),), {}, "one chunk takes 512; a file is given as a pathlib.Path"),
        (("",), {}, "has 0 tokens"),
        ((TEXT,), {"n_ctx": 1024}, "longer than the model's n_ctx"),
        ((TEXT,), {"n_ctx": 32, "chunks": 0}, "chunks must be"),
        (([1] * 64,), {"n_ctx": 32, "base": write(vocabulary=False, vocab_size=64)}, "another vocabulary"),
    ]
    for arguments, options, message in cases:
        with pytest.raises(ArgumentError, match=message):
            pyllm.perplexity(dense, *arguments, **options)
    with pytest.raises(CancelledError):
        pyllm.perplexity(dense, TEXT, n_ctx=32, progress=lambda done, total: done < 2)


@pytest.mark.parametrize("name", ["bert", "t5", "llada-moe"])
def test_only_causal_models_have_one(test_data, name):
    with pytest.raises(UnsupportedError, match="no perplexity"):
        pyllm.perplexity(test_data / "fixtures" / f"{name}.gguf", list(range(32)), n_ctx=16)
