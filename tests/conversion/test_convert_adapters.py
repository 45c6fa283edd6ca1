"""PEFT adapters as GGUF files, against the library that wrote them and in llama.cpp."""

import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import pyllm
from pyllm.errors import ArgumentError, ModelFileError, UnsupportedError
from tests.conversion.engines import PROMPT, llama_outputs, outputs
from tests.support.checkpoints import copy_folder
from tests.support.folders import write_folder, write_letters
from tests.support.forward import relative_error
from tests.support.peft_folders import adapt_case

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:target_parameters=")


def adapted(transformers, folder, case):
    """Saves a base model and its adapter, and returns the logits of both together."""
    import torch

    model = adapt_case(transformers, folder, case)
    ids = pyllm.Tokenizer.load(write_letters(folder / "base")).encode(PROMPT)
    return model(torch.tensor([ids])).logits[0].numpy()


def edit_adapter(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    "case",
    [
        "patterns",
        "rslora",
        "embedding and output",
        "fused experts",
        "experts and router",
        "merged matrices",
        "rows by head",
        "reordered columns",
    ],
)
def test_both_engines_match_peft(transformers, llama_tool, tmp_path, case):
    expected = adapted(transformers, tmp_path, case)
    (base,) = pyllm.convert(tmp_path / "base", tmp_path / "base.gguf").paths
    (lora,) = pyllm.convert(tmp_path / "adapter", tmp_path / "lora.gguf", base=tmp_path / "base").paths
    assert relative_error(outputs(base, lora), expected) < 2e-5 < 0.01 < relative_error(outputs(base), expected)
    limit = 5e-3 if case == "rows by head" else 1e-4  # BLOOM has GELU, which llama.cpp looks up.
    assert relative_error(llama_outputs(llama_tool, base, "--lora", lora), expected[-1]) < limit
    (other,) = pyllm.convert(tmp_path / "adapter", tmp_path / "other.gguf", base=base).paths
    assert other.read_bytes() == lora.read_bytes()


def test_latent_attention(transformers, tmp_path):
    expected = adapted(transformers, tmp_path, "latent attention")
    (lora,) = pyllm.convert(tmp_path / "adapter", tmp_path / "lora.gguf", base=tmp_path / "base").paths
    assert relative_error(outputs(tmp_path / "base", lora), expected) < 2e-5


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("tied embedding", "'token_embd'.*ties"),
        ("tied output", "'output'.*ties"),
        ("transposed matrices", "GGUF cannot"),
    ],
)
def test_changes_that_gguf_cannot_hold(transformers, tmp_path, case, message):
    adapted(transformers, tmp_path, case)
    with pytest.raises(UnsupportedError, match=message):
        pyllm.convert(tmp_path / "adapter", tmp_path / "lora.gguf", base=tmp_path / "base")


@pytest.fixture
def adapter(test_data, tmp_path):
    folder = copy_folder(test_data / "fixtures/llama-lora.hf", tmp_path / "adapter")
    edit_adapter(folder, base_model_name_or_path=str(test_data / "fixtures/llama.hf"))
    return folder


def test_the_file_is_that_of_llama_cpp_s_converter(adapter, test_data):
    for _ in range(2):  # The second time, the folder also holds a GGUF file.
        (path,) = pyllm.convert(adapter, adapter / "lora.gguf").paths
    ours, theirs = (gguf.GGUFReader(each) for each in (path, test_data / "fixtures/llama-lora.gguf"))
    for key in ("general.architecture", "general.type", "adapter.type", "adapter.lora.alpha"):
        assert ours.fields[key].contents() == theirs.fields[key].contents()
    ours, theirs = ({tensor.name: tensor.data for tensor in each.tensors} for each in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for name, data in theirs.items():
        np.testing.assert_array_equal(ours[name], data)


def test_an_adapter_on_the_hub(adapter, tmp_path, monkeypatch):
    listing = SimpleNamespace(
        sha="first", siblings=[SimpleNamespace(rfilename=path.name) for path in adapter.iterdir()]
    )

    def download(name, **options):
        (snapshots := tmp_path / "cache/models--org--adapter/snapshots").mkdir(parents=True, exist_ok=True)
        return str(copy_folder(adapter, snapshots / "first"))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.model_info", lambda name, **options: listing)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    ours, local = (
        pyllm.convert(source, f"{index}.gguf").paths[0] for index, source in enumerate(["org/adapter", adapter])
    )
    assert ours.read_bytes() == local.read_bytes()
    listing.siblings = [SimpleNamespace(rfilename=name) for name in ("adapter_config.json", "adapter_model.bin")]
    with pytest.raises(UnsupportedError, match=r"pickled.*save_pretrained"):
        pyllm.convert("org/adapter", "lora.gguf")


def test_an_adapter_in_16_bits(adapter, test_data, tmp_path, llama_tool):
    (base,) = pyllm.convert(write_folder("llama", test_data, tmp_path / "base"), tmp_path / "base.gguf").paths
    written = pyllm.convert(adapter, tmp_path / "lora.gguf", "f16")
    assert {each.type for each in written.tensors} == {"F16"}
    expected = outputs(base, adapter)
    assert relative_error(outputs(base, written.paths[0]), expected) < 2e-3
    assert relative_error(llama_outputs(llama_tool, base, "--lora", written.paths[0]), expected[-1]) < 2e-3


def test_rwkv_s_adapters_are_halved_with_its_weights(test_data, tmp_path, llama_tool):
    folder, adapter = write_folder("rwkv6", test_data, tmp_path / "base"), tmp_path / "adapter"
    adapter.mkdir()
    a, b = np.random.default_rng(0).normal(0, 0.3, (2, 4, 64)).astype(np.float32)
    modules = [f"base_model.model.rwkv.blocks.{layer}.attention.output" for layer in range(3)]
    factors = {
        f"{module}.lora_{letter}.weight": data for module in modules for letter, data in [("A", a), ("B", b.T.copy())]
    }
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 4}))
    (base,) = pyllm.convert(folder, tmp_path / "base.gguf").paths
    (lora,) = pyllm.convert(adapter, tmp_path / "lora.gguf", base=folder).paths
    assert relative_error(llama_outputs(llama_tool, base, "--lora", lora), outputs(folder, adapter)[-1]) < 1e-4
    for model, change in (base, adapter), (folder, lora):
        assert relative_error(outputs(model, change)[-1], outputs(folder, adapter)[-1]) < 1e-5


def test_bad_adapters_and_bases(adapter, test_data, tmp_path):
    output = tmp_path / "lora.gguf"
    with pytest.raises(ArgumentError, match="never overwritten"):
        pyllm.convert(adapter, adapter / "adapter_model.safetensors")
    (base,) = pyllm.convert(test_data / "fixtures/llama.hf", tmp_path / "base.gguf").paths
    with pytest.raises(ArgumentError, match="never overwritten"):
        pyllm.convert(adapter, base, base=base)
    with pytest.raises(ModelFileError, match="another base model"):
        pyllm.convert(adapter, output, base=test_data / "fixtures/mamba.hf")
    edit_adapter(adapter, base_model_name_or_path=str(tmp_path / "moved"))
    with pytest.raises(ModelFileError, match=r"moved.*--base"):
        pyllm.convert(adapter, output)
    edit_adapter(adapter, base_model_name_or_path=None)
    with pytest.raises(ArgumentError, match="does not say which model"):
        pyllm.convert(adapter, output)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(UnsupportedError, match=r"pickled.*save_pretrained"):
        pyllm.convert(adapter, output, base=base)
    assert not output.exists()
