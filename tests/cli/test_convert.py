"""`pyllm convert`."""

import json

import pytest

import pyllm
from tests.support.folders import write_folder


@pytest.fixture
def folder(test_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_folder("llama", test_data, tmp_path / "tiny")


def test_the_command_writes_what_the_function_does(cli, folder, tmp_path):
    expected = pyllm.convert(folder, tmp_path / "own.gguf", "q8_0").paths[0].read_bytes()
    result = cli("convert", "tiny", "first.gguf", "--quantize", "q8_0")
    assert (result.status, result.err) == (0, "") and "first.gguf" in result.out and "Q8_0" in result.out
    cli("convert", "--outtype", "q8_0", "--outfile", "second.gguf", "tiny")
    assert (tmp_path / "first.gguf").read_bytes() == (tmp_path / "second.gguf").read_bytes() == expected


def test_the_output_is_named_after_the_model(cli, folder, tmp_path):
    def written(*arguments):
        return json.loads(cli("convert", *arguments, "--json").out)["paths"]

    (tmp_path / "out").mkdir()
    assert written("tiny/", "--outtype", "auto") == ["tiny.gguf"]
    assert written("tiny/config.json", "--outfile", "out", "-q", "f16") == ["out/tiny-F16.gguf"]
    assert written("tiny", "parts.gguf", "--split-max-size", "100K")[0].startswith("parts-00001-of-")
    assert "'tiny.gguf' exists" in cli("convert", "tiny").error


def test_adapters_and_projections(cli, folder, test_data):
    fixtures = test_data / "fixtures"
    assert cli("convert", fixtures / "llama-lora.hf", "lora.gguf", "--base", "tiny").status == 0
    assert pyllm.load(folder).load_lora("lora.gguf")
    command = "convert", fixtures / "gemma-embedding.hf", "--dry-run"
    assert "dense_2" in cli(*command).out
    assert "dense_2" in cli(*command, "--sentence-transformers-dense-modules").out
    assert "dense_2" not in cli(*command, "--no-dense").out


def test_mistakes(cli, folder, tmp_path):
    assert "name one output" in cli("convert", "tiny", "a.gguf", "--outfile", "b.gguf").error
    assert "--quantize f16" in cli("convert", "tiny", "f16").error
    assert "file not found" in cli("convert", "./absent").error
    assert not list(tmp_path.glob("*.gguf"))
