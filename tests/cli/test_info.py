import json
import math

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from pyllm.formats import StoredTensor
from tests.support.models import write_gguf
from tests.support.vocabulary import VOCAB_SIZE, bpe_metadata, write_vocabulary_gguf


def test_figures_agree_with_the_gguf_package_and_no_weight_is_read(cli, tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "mixed.gguf", types=["Q8_0", "Q4_0"])
    monkeypatch.delattr(StoredTensor, "read")
    report, tensors = json.loads(cli("info", path, "--json").out), gguf.GGUFReader(path).tensors
    parameters = sum(int(tensor.n_elements) for tensor in tensors)
    assert (report["parameters"], report["vocabulary_size"], report["problem"]) == (parameters, VOCAB_SIZE, None)
    assert report["bits_per_weight"] == pytest.approx(8 * sum(int(tensor.n_bytes) for tensor in tensors) / parameters)
    assert {name: each["bits_per_weight"] for name, each in report["tensor_types"].items()} == {
        "F32": 32,
        "Q4_0": 4.5,
        "Q8_0": 8.5,
    }
    assert report["hyperparameters"]["attention.layer_norm_rms_epsilon"] == 0.01
    assert f"{parameters:,}" in cli("info", "-m", path).out


def test_the_cache_size_is_what_a_context_uses(cli, path, model):
    with model.context() as context:
        context.decode([1] * 512)
        used = context.used_bytes
    cache = json.loads(cli("info", path, "--json").out)["cache"]
    assert cache == {"type": "F16", "bytes_per_token": used // 512, "tokens": 512, "bytes": used}
    assert "512 B per token, 64.0 KiB for 128 tokens, in F32" in cli("info", path, "-c", 128, "--kv-type", "f32").out


def test_an_unsupported_architecture(cli, tmp_path):
    path = write_gguf(tmp_path / "new.gguf", "novel", heads=[4, 2], keys={"odd": math.nan})
    report = json.loads(cli("info", path, "--json").out, parse_constant=pytest.fail)
    assert report["hyperparameters"]["attention.head_count"] == [4, 2]
    assert report["cache"] is None
    assert "'novel' is not supported" in cli("info", path).out


def test_an_unsupported_folder(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "novel", "hidden_size": 8}')
    save_file({"weight": np.zeros((4, 8), np.float16)}, tmp_path / "model.safetensors")
    report = json.loads(cli("info", tmp_path, "--json").out)
    assert (report["parameters"], report["bits_per_weight"], report["hyperparameters"]["hidden_size"]) == (32, 16, 8)
    assert "'novel' is not supported" in report["problem"]


def test_an_unsupported_folder_that_is_split_among_devices(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "novel"}')
    for file, name in [("0-TP-common", "norm"), ("1-TP-000", "matrix"), ("1-TP-001", "matrix")]:
        save_file({name: np.zeros((4, 8), np.float16)}, tmp_path / f"pytorch_model-0000{file}.safetensors")
    report = json.loads(cli("info", tmp_path, "--json").out)
    assert (report["tensors"], report["parameters"], report["weight_bytes"]) == (2, 96, 192)


def test_a_vocabulary_alone(cli, tmp_path):
    result = cli("info", write_vocabulary_gguf(tmp_path / "vocabulary.gguf", bpe_metadata()))
    assert f"{VOCAB_SIZE} tokens" in result.out
    assert "no weights" in result.out


def test_a_damaged_file(cli, path, tmp_path):
    (tmp_path / "half.gguf").write_bytes(path.read_bytes()[:20000])
    assert "cut short" in cli("info", tmp_path / "half.gguf").error


def test_metadata_is_shown_literally(cli, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", metadata={"general.name": "[red]a[/b] :smile: \x1b]0;title\x07\x9b"})
    assert r"[red]a[/b] :smile: \x1b]0;title\x07\x9b" in cli("info", path, terminal=["stdout"]).out
