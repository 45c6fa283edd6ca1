"""`pyllm trace`."""

import json

import numpy as np
import pytest

from tests.support.adapters import matrices
from tests.support.models import write_gguf


def test_the_table_and_json_describe_each_tensor(cli, path, model):
    expected = model.trace("Hello")
    tensors = json.loads(cli("trace", path, "-p", "Hello", "--json").out)["tensors"]
    assert [each["name"] for each in tensors] == list(expected)
    for each in tensors:
        values = expected[each["name"]].astype(np.float64)
        figures = [values.min(), values.max(), values.mean(), np.sqrt(np.mean(values**2))]
        assert [each[key] for key in ("minimum", "maximum", "mean", "rms")] == pytest.approx(figures)
        assert (each["shape"], each["last"]) == (list(values.shape), values.ravel()[-3:].tolist())
    _, line = cli("trace", path, "-p", "Hello", "--names", "blk.1.attn_q").out.splitlines()
    assert line.split()[:3] == ["blk.1.attn_q", "matmul", "cpu"]
    assert line.endswith(f"{expected['blk.1.attn_q'][-1, -1]:.4g}")
    assert "blk.0.attn_norm/rms_norm" in cli("trace", path, "--all").out


def test_a_saved_trace_opens_in_numpy(cli, path, model, tmp_path):
    names = ["blk.*.out", "blk.0.attn_weights"]
    result = cli(
        "trace", path, "--ids", "[1, 2, 3]", "-b", 2, *(f"--names={each}" for each in names), "-o", tmp_path / "t.npz"
    )
    assert (result.status, result.out) == (0, "")
    saved = np.load(tmp_path / "t.npz")
    assert len(saved) == 4
    for name, values in model.trace([1, 2, 3], names).items():
        np.testing.assert_array_equal(saved[name], values)


def test_check_nan_blames_a_weight(cli, path, tmp_path):
    assert cli("trace", path, "--check-nan")[:2] == (0, "Every tensor is finite.\n")
    weight = matrices(path)["blk.1.ffn_up"].copy()
    weight[7, 3] = np.nan
    result = cli("trace", write_gguf(tmp_path / "nan.gguf", tensors={"blk.1.ffn_up.weight": weight}), "--check-nan")
    assert result.status == 3 and result.out.startswith("blk.1.ffn_up is the first that is not finite: matmul on cpu")
    assert "blk.1.ffn_up.weight is not finite, in row 7" in result.out and "blk.1.ffn_norm" in result.out


def test_check_nan_shows_the_inputs_of_an_overflow(cli, path, tmp_path):
    huge = {f"blk.0.ffn_{part}.weight": matrices(path)[f"blk.0.ffn_{part}"] * 1e25 for part in ("gate", "up")}
    report = json.loads(cli("trace", write_gguf(tmp_path / "huge.gguf", tensors=huge), "--check-nan", "--json").out)
    assert (report["name"], report["position"], report["bad_weights"]) == ("blk.0.ffn_down/multiply", 0, {})
    assert list(report["inputs"]) == ["blk.0.ffn_down/silu", "blk.0.ffn_up"] and report["infinities"] > 0
    assert all(each["maximum"] > 1e25 and not each["infinities"] for each in report["inputs"].values())


def test_bad_input(cli, path, tmp_path):
    assert "nearest are blk.0.out" in cli("trace", path, "--names", "blk.0.uot").error
    assert "cannot write" in cli("trace", path, "-o", tmp_path / "none" / "t.npz").error
    assert ".npz" in cli("trace", path, "-o", path).error
    assert "--check-nan" in cli("trace", path, "--check-nan", "--all").error
    assert "empty" in cli("trace", path, "-p", "").error
