"""The commands that make and measure quantized files."""

import json
import signal

import pytest

import pyllm
from tests.support.models import write_gguf

TEXT = "The quick brown fox jumps over the lazy dog. " * 40


@pytest.fixture
def wide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)
    return write_gguf(tmp_path / "wide.gguf", width=256, hidden=256, head_size=64)


def test_from_a_model_to_a_measured_file(cli, wide, tmp_path):
    assert "tokens    128" in cli("imatrix", "-m", wide, "-f", "text.txt", "-c", 64, "--chunks", 2).out
    flags = ["--imatrix", "imatrix.gguf", "--tensor-type", "attn_q=q8_0", "--output-tensor-type", "f16"]
    result = cli("quantize", *flags, wide, "cli.gguf", "iq2_m")
    assert (result.status, result.err) == (0, "") and "1 F16" in result.out and "2 Q8_0" in result.out
    pyllm.quantize(wide, "own.gguf", "IQ2_M", imatrix="imatrix.gguf", tensor_types={"attn_q": "Q8_0", "output": "F16"})
    assert (tmp_path / "cli.gguf").read_bytes() == (tmp_path / "own.gguf").read_bytes()

    expected = pyllm.perplexity("cli.gguf", TEXT, base=wide, n_ctx=32)
    command = "perplexity", "cli.gguf", "-f", "text.txt", "-c", 32, "--base", wide
    assert json.loads(cli(*command, "--json").out) == vars(expected)
    assert f"{expected.perplexity:.4f} ± {expected.perplexity_error:.4f}" in cli(*command).out


def test_the_base_is_not_rounded(cli, wide):
    for flags in ["--quantize", "q4_k_m"], ["--kv-type", "q4_0"], []:
        report = json.loads(cli("perplexity", wide, "-f", "text.txt", "-c", 32, "--base", wide, "--json", *flags).out)
        assert (report["divergence"] > 0) == bool(flags)


def test_a_dry_run_lists_the_tensors(cli, wide, tmp_path):
    result = cli("quantize", wide, "out.gguf", "--size", "700k", "--dry-run")
    assert "blk.1.ffn_down.weight" in result.out and "would write" in result.out
    assert not (tmp_path / "out.gguf").exists()
    assert json.loads(cli("quantize", wide, "out.gguf", "--size", "700k", "--json").out)["nbytes"] <= 700_000


def test_errors_and_fall_backs_are_one_line(cli, wide, path):
    assert "before the mix" in cli("quantize", wide, "Q4_K_M").error
    assert "a mix is an option" in cli("convert", wide, "q4_k").error
    assert "--allow-no-imatrix" in cli("quantize", wide, "out.gguf", "Q2_K").error
    assert "not found" in cli("perplexity", wide, "-f", "absent.txt").error
    assert cli("quantize", path, "out.gguf", "Q6_K").err.startswith("warning: rows that are not whole blocks of Q6_K")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_leaves_no_file(cli, wide, tmp_path, monkeypatch, number):
    def signalled(*_):
        assert list(tmp_path.glob(".pyllm-*"))
        signal.raise_signal(number)

    monkeypatch.setattr("pyllm.conversion.writing.encode_tensor", signalled)
    earlier = signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    try:
        assert cli("quantize", wide, "out.gguf", "Q4_0").status == 128 + number
    finally:
        signal.signal(number, earlier)
    assert {path.name for path in tmp_path.iterdir()} == {"wide.gguf", "text.txt", "stdin"}
