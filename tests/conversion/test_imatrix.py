"""Collecting, storing and using importance matrices."""

import struct
import warnings

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyllm
from pyllm.errors import ArgumentError, ModelFileError, ModelWarning
from pyllm.formats import open_gguf
from tests.support.models import write_file


def test_the_sums_are_those_of_the_traced_inputs(write, ids):
    model = pyllm.load(write(experts=4, tied=True), threads=1, batch_size=48)
    entries = pyllm.imatrix(model, ids, n_ctx=64).entries
    traces = [model.trace(ids[start : start + 64]) for start in range(0, 192, 64)]
    seen = {name: np.concatenate([trace[name] for trace in traces]) for name in traces[0]}
    assert len(entries) == 2 * 7 + 1
    for matrix, source in {
        "blk.0.attn_k": "blk.0.attn_norm",
        "blk.1.attn_output": "blk.1.attn_heads",
        "token_embd": "output_norm",
    }.items():
        squares, counts = entries[f"{matrix}.weight"]
        assert_allclose(squares, (seen[source].reshape(192, 1, -1) ** 2).sum(axis=0), rtol=1e-5)
        assert counts.tolist() == [192]

    gate, up, choices = (seen[f"blk.1.ffn_{name}"] for name in ("gate_exps", "up_exps", "choices"))
    inputs = {"up": np.repeat(seen["blk.1.ffn_norm"][:, None], 2, axis=1), "down": gate / (1 + np.exp(-gate)) * up}
    for part, x in inputs.items():
        squares, counts = entries[f"blk.1.ffn_{part}_exps.weight"]
        assert_allclose(squares, [(x[choices == expert] ** 2).sum(axis=0) for expert in range(4)], rtol=1e-4)
        assert_array_equal(counts, np.bincount(choices.ravel()))


def test_every_family_covers_its_matrices(test_data, tmp_path):
    paths = [path for path in sorted((test_data / "fixtures").glob("*.gguf")) if "lora" not in path.name]
    assert len(paths) > 30
    for path in paths:
        with warnings.catch_warnings(action="ignore", category=ModelWarning):
            result = pyllm.imatrix(path, list(range(5, 37)), n_ctx=16)
            written = pyllm.quantize(path, tmp_path / "out.gguf", "Q8_0", imatrix=result)
            claims = pyllm.load(path)._network.weights.claims
        quantized = {each.name for each in written.tensors if each.wanted_type == "Q8_0"}
        quantized -= {"dense_2.weight", "dense_3.weight"}  # They come after pooling.
        assert {name for name in quantized & claims.keys() if claims[name].is_multiplied} == result.entries.keys(), (
            path.name
        )
        assert all(inputs.squares.any() for inputs in result.entries.values()), path.name


@pytest.mark.filterwarnings("ignore:the importance matrix has nothing")
def test_experts_that_were_never_reached_are_reported_and_quantized_plainly(write, ids, tmp_path):
    source = write(experts=4, layers=1, tensors={"blk.0.ffn_gate_inp.weight": np.zeros((4, 256), np.float32)})
    with pytest.warns(ModelWarning, match="never reached 2 experts.*2, 3 of blk.0"):
        result = pyllm.imatrix(source, ids, n_ctx=64)
    assert result.unreached == {f"blk.0.ffn_{part}_exps.weight": [2, 3] for part in ("gate", "up", "down")}
    plain, weighted = (
        open_gguf(pyllm.quantize(source, tmp_path / f"{each is None}.gguf", "Q4_0", imatrix=each).paths[0])
        .tensors["blk.0.ffn_down_exps.weight"]
        .read()
        for each in (None, result)
    )
    assert (plain == weighted).all(axis=(1, 2)).tolist() == [False, False, True, True]
    with pytest.warns(
        ModelWarning, match="nothing for 2 experts of 'blk.0.ffn_gate_exps.weight', and has gaps in 2 more"
    ):
        pyllm.quantize(source, tmp_path / "out.gguf", "Q2_K", imatrix=result, dry_run=True)


def test_a_matrix_without_importance_is_reported_and_kept_from_two_bits(dense, dense_imatrix, tmp_path):
    entries, name = dict(pyllm.Imatrix.load(dense_imatrix).entries), "blk.1.ffn_up.weight"
    zeros = entries[name]._replace(squares=0 * entries.pop(name).squares)
    for partial in pyllm.Imatrix(entries), pyllm.Imatrix(entries | {name: zeros}):
        with pytest.raises(ArgumentError, match=f"Q2_K, for tensor '{name}'"):
            pyllm.quantize(dense, tmp_path / "out.gguf", "Q2_K_S", imatrix=partial)
        with pytest.warns(ModelWarning, match=f"nothing for all of '{name}'$"):
            written = pyllm.quantize(dense, tmp_path / "out.gguf", size="470K", imatrix=partial)
        assert {each.name: each.type for each in written.tensors}[name] in ("IQ3_S", "Q3_K")


@pytest.mark.filterwarnings("ignore:rows that are not whole blocks")
@pytest.mark.parametrize("name", ["qwen35-merged", "deepseek2-lite"])
def test_an_imatrix_serves_a_model_in_another_layout(test_data, tmp_path, name):
    forms = [test_data / "fixtures" / f"{name}.{end}" for end in ("gguf", "hf")]
    results = [pyllm.imatrix(form, list(range(5, 69)), n_ctx=64) for form in forms]
    own, other, plain = (
        open_gguf(pyllm.quantize(forms[0], tmp_path / f"{index}.gguf", "Q4_0", imatrix=each).paths[0]).tensors
        for index, each in enumerate([*results, None])
    )

    def changed(tensors):
        return np.array([np.mean(tensors[key].read() != own[key].read()) for key in own])

    # The forms round differently, which tips a few blocks. A tensor that lost its entry would be the plain one.
    assert changed(plain).any()
    assert (changed(other) <= changed(plain) / 2).all()


def test_the_file_has_llama_cpps_layout(write, ids, tmp_path):
    (text := tmp_path / "some text.txt").write_text("the quick brown fox " * 40)
    result = pyllm.imatrix(write(experts=2), text, path := tmp_path / "imatrix.gguf", n_ctx=32, chunks=3)
    reader = gguf.GGUFReader(path)
    assert {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF")} == {
        "general.type": "imatrix",
        "imatrix.datasets": ["some text.txt"],
        "imatrix.chunk_count": 3,
        "imatrix.chunk_size": 32,
    }
    tensors, again = {tensor.name: tensor.data for tensor in reader.tensors}, pyllm.Imatrix.load(path)
    assert tensors["blk.0.ffn_down_exps.weight.counts"].tolist() == [[96], [96]]
    for name, inputs in result.entries.items():
        assert_array_equal(tensors[f"{name}.in_sum2"], inputs.squares, strict=True)
        assert_array_equal(again.entries[name].squares, inputs.squares, strict=True)


def legacy(entries, tail=b""):
    parts = [struct.pack("<i", len(entries))]
    for name, (squares, counts) in entries.items():
        parts += [struct.pack("<i", len(name)), name.encode(), struct.pack("<ii", 4, squares.size)]
        parts.append((4 * (squares / counts[:, None])).astype("<f4").tobytes())
    return b"".join(parts) + tail


@pytest.mark.parametrize("tail", [b"", struct.pack("<ii", 3, 8) + b"wiki.txt"])
def test_the_legacy_format_gives_the_same_weights_and_is_recorded(write, ids, tmp_path, tail):
    source = write(experts=4)
    result = pyllm.imatrix(source, ids, n_ctx=64)
    (path := tmp_path / "imatrix.dat").write_bytes(legacy(result.entries, tail))
    first, second = (
        open_gguf(pyllm.quantize(source, tmp_path / name, "IQ4_XS", imatrix=each).paths[0])
        for name, each in [("a.gguf", path), ("b.gguf", result)]
    )
    for name, tensor in first.tensors.items():
        assert_array_equal(tensor.read(), second.tensors[name].read(), name)
    record = dict(first.metadata.scoped("quantize.imatrix.").items())
    assert len(record.pop("sha256")) == 64
    assert record == {"file": "imatrix.dat", "entries_count": 15} | (
        {"dataset": "wiki.txt", "chunks_count": 3} if tail else {}
    )


@pytest.mark.parametrize("mix", ["Q4_0", "Q4_K_S", "IQ3_S"])
def test_an_imatrix_helps_where_inputs_differ(write, ids, tmp_path, mix):
    random = np.random.default_rng(0)
    norms = {
        f"blk.{n}.{part}_norm.weight": random.lognormal(-1.5, 1.2, 256).astype("f4")
        for n in range(2)
        for part in ("attn", "ffn")
    }
    source = write(tensors=norms)
    exact = {"token_embd": "f32", "output": "f32"}
    divergences = []
    for imatrix in None, pyllm.imatrix(source, ids, n_ctx=64):
        pyllm.quantize(source, path := tmp_path / "out.gguf", mix, imatrix=imatrix, tensor_types=exact)
        divergences.append(pyllm.perplexity(path, ids[::-1], base=source, n_ctx=64).divergence)
    assert divergences[1] < 0.7 * divergences[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": 256}, r"\[1, 512\] numbers for tensor 'blk.0.ffn_down.weight', which needs \[1, 256\]"),
        ({"layers": 1}, "entry for tensor 'blk.1.attn_k.weight'"),
        ({"layers": 3}, "nothing for tensor 'blk.2.attn_q.weight'"),
        ({"experts": 2}, "entry for tensor 'blk.0.ffn_down.weight'"),
    ],
)
def test_another_models_imatrix_is_refused_by_tensor(write, dense_imatrix, tmp_path, options, message):
    with pytest.raises(ModelFileError, match=f"made for another model.*{message}"):
        pyllm.quantize(write(**options), tmp_path / "out.gguf", "Q4_0", imatrix=dense_imatrix)


def test_an_imatrix_is_not_ignored(dense, dense_imatrix, tmp_path):
    with pytest.raises(ArgumentError, match="no effect"):
        pyllm.quantize(dense, tmp_path / "out.gguf", "BF16", imatrix=dense_imatrix)
    with pytest.raises(ArgumentError, match="one of the inputs"):
        pyllm.imatrix(dense, list(range(64)), dense, n_ctx=64)


def test_damaged_files_are_refused(dense, dense_imatrix, tmp_path):
    path, whole = tmp_path / "bad", legacy(pyllm.Imatrix.load(dense_imatrix).entries)
    cases = {b"": "is empty", b"<html>": "web page", whole[:-3]: "cut short", b"\xff" * 40: "not an importance matrix"}
    cases |= {whole[:-4] + struct.pack("<f", value): "NaN or an infinity for 'output" for value in (-1, np.nan)}
    cases |= {dense.read_bytes(): "not an importance matrix", dense_imatrix.read_bytes()[:-99]: "cut short"}
    for data, message in cases.items():
        path.write_bytes(data)
        with pytest.raises(ModelFileError, match=message):
            pyllm.Imatrix.load(path)
    write_file(path, "none", {}, {"a.in_sum2": np.ones((3, 8), "f4"), "a.counts": np.ones((2, 1), "f4")})
    with pytest.raises(ModelFileError, match="counts of 'a'"):
        pyllm.Imatrix.load(path)
