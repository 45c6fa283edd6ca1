import fnmatch
import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

import pyllm
from pyllm.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllm.formats import BF16, open_folder, resolve
from pyllm.models.llama import LLAMA

DESCRIPTION = ["config.json", "tokenizer.json", "chat_template.jinja"]
SHARDS = ["model-1.safetensors", "model-2.safetensors"]
FOLDER = [*DESCRIPTION, "model.safetensors.index.json", *SHARDS]
CLUTTER = [
    "consolidated.safetensors",
    "onnx/config.json",
    "original/tokenizer.model",
    "pytorch_model.bin",
    "m-Q4_0.gguf",
]
PARTS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
QUANTIZED = ["config.json", "m-BF16.gguf", "m-f16.gguf", "m.Q4_K.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf", *PARTS]


class FakeHub:
    """Stands in for the functions of huggingface_hub that list and download."""

    def __init__(self, cache):
        self.cache = cache / "models--org--repo"
        self.files, self.fetched, self.commit = [], [], "first"
        self.listing_error = self.download_error = None
        self.config = {}

    def model_info(self, name, **options):
        if self.listing_error:
            raise self.listing_error
        return SimpleNamespace(sha=self.commit, siblings=[SimpleNamespace(rfilename=file) for file in self.files])

    def snapshot_download(self, name, allow_patterns):
        if self.download_error:
            raise self.download_error
        snapshot = self.cache / "snapshots" / self.commit
        for pattern in allow_patterns:
            for file in fnmatch.filter(self.files, pattern):
                create(snapshot / file, json.dumps({"weight_map": dict(enumerate(SHARDS)), **self.config}))
                self.fetched.append(file)
        create(self.cache / "refs" / "main", self.commit)
        return str(snapshot)


def create(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def http_error(kind, status):
    return kind("refused", response=Mock(status_code=status, headers={}))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "model_info", fake.model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "get_session", Mock(side_effect=ConnectionError))
    return fake


def test_local_sources(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    first = create(tmp_path / "my models" / "m-00001-of-00002.gguf")
    for name in ("m-00002-of-00002.gguf", "mmproj-F16.gguf", "config.json"):
        create(first.with_name(name))
    assert resolve(first) == resolve(f"~/my models/{first.name}") == resolve("~/my models") == first
    create(first.with_name("other.gguf"))
    with pytest.raises(ModelFileError, match=r"several models.*'other\.gguf'"):
        resolve(first.parent)
    weights = create(first.with_name("model.safetensors"))
    assert resolve(first.parent) == resolve(weights) == first.parent
    with pytest.raises(ModelFileError, match="holds no model"):
        resolve(tmp_path)


@pytest.mark.parametrize(
    "source", ["org/model.gguf", "models/typo", "./org/repo", "a/b/c", "typo", "~nobody-here/m", Path("org/repo")]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, source):
    Path("models").mkdir()
    hub.files = FOLDER
    with pytest.raises(ModelFileError, match="file not found"):
        resolve(source)


@pytest.mark.parametrize("source", [None, "", 3, b"model.gguf"])
def test_sources_of_the_wrong_type(source):
    with pytest.raises(ArgumentError, match="a path or a hub name"):
        resolve(source)


def test_only_the_needed_files_of_a_folder_are_fetched(hub):
    hub.files = FOLDER + CLUTTER
    folder = resolve("org/repo", weights=False)
    assert hub.fetched == DESCRIPTION
    assert resolve("org/repo") == folder
    assert set(hub.fetched) == set(FOLDER)


def test_tensor_parallel_files_are_fetched_without_an_index(hub):
    weights = [f"pytorch_model-0000{name}.safetensors" for name in ("0-TP-common", "1-TP-000", "1-TP-001")]
    hub.files = DESCRIPTION + weights + CLUTTER
    folder = resolve("org/repo")
    assert hub.fetched == DESCRIPTION + weights
    assert resolve(folder) == folder


def test_sentence_transformers_modules_are_fetched_without_other_runtimes(hub):
    described = ["config.json", "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
    described += ["1_Pooling/config.json", "2_Dense/config.json"]
    weights = ["model.safetensors", "2_Dense/model.safetensors"]
    others = ["2_Dense/pytorch_model.bin", "onnx/model.onnx", "openvino/config.json", "data_config.json"]
    hub.files = described + weights + others + CLUTTER
    resolve("org/repo", weights=False)
    assert hub.fetched == described
    resolve("org/repo")
    assert set(hub.fetched) == {*described, *weights}


@pytest.mark.parametrize(
    "name", ["vocab.txt", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "rwkv_vocab_v20230424.txt"]
)
def test_every_kind_of_vocabulary_is_fetched(hub, name):
    hub.files = [name, f"onnx/{name}", "requirements.txt"]
    resolve("org/repo", weights=False)
    assert hub.fetched == [name]


def test_adapters(hub):
    adapter = ["adapter_config.json", "adapter_model.safetensors"]
    hub.files = [*adapter, "tokenizer.json", "training_args.bin", "checkpoint-9/adapter_model.safetensors"]
    with pytest.raises(ModelFileError, match="LoRA adapter"):
        pyllm.load("org/repo")
    folder = resolve("org/repo")
    assert hub.fetched == adapter
    assert resolve(folder) == resolve(folder / adapter[1]) == folder

    hub.files, hub.fetched, hub.commit = adapter + FOLDER, [], "with the merged model"
    resolve("org/repo", adapter=True)
    assert hub.fetched == adapter
    hub.fetched.clear()
    resolve("org/repo")
    assert set(SHARDS) <= set(hub.fetched) and adapter[1] not in hub.fetched


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":q4_k_m", ["m-Q4_K_M.gguf"]),
        (":Q4_K", ["m.Q4_K.gguf"]),
        (":F16", ["m-f16.gguf"]),
        (":m-BF16.gguf", ["m-BF16.gguf"]),
        (":Q8_0", PARTS),
    ],
)
def test_tags(hub, tag, files):
    hub.files = QUANTIZED
    assert resolve("org/repo" + tag) == hub.cache / "snapshots" / "first" / files[0]
    assert hub.fetched == files


def test_the_default_file_is_one_that_can_run(hub):
    hub.files = ["m-IQ4_XS.gguf", "m-MXFP4.gguf", "m-F16.gguf"]
    assert resolve("org/repo").name == "m-F16.gguf"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "novel"}, "'novel' is not supported"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "'awq'"),
    ],
)
def test_an_unusable_model_is_refused_before_its_weights_are_fetched(hub, config, cause):
    hub.files, hub.config = FOLDER, config
    with pytest.raises(UnsupportedError, match=cause):
        pyllm.load("org/repo")
    assert not set(SHARDS) & set(hub.fetched)


def test_a_vocabulary_needs_only_the_first_part(hub):
    hub.files = QUANTIZED
    resolve("org/repo:Q8_0", weights=False)
    assert hub.fetched == PARTS[:1]


@pytest.mark.parametrize(
    ("files", "tag", "cause"),
    [
        (QUANTIZED, ":Q2_K", "no 'Q2_K'; it has 'BF16', 'Q4_K', 'Q4_K_M', 'Q8_0', 'f16'$"),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], ":Q4_0", "several files.*'a-Q4_0.gguf', 'b-Q4_0.gguf'"),
        (["m-IQ1_S.gguf", "m-Q2_K.gguf"], "", "needs a tag.*'IQ1_S', 'Q2_K'"),
        (PARTS[:1], "", "lacks the file.*00002-of"),
        (FOLDER, ":Q4_0", "no GGUF files"),
        (["config.json", "pytorch_model.bin"], "", "pickled"),
        (["README.md"], "", "has no weights"),
    ],
)
def test_repositories_without_what_was_asked(hub, files, tag, cause):
    hub.files = files
    with pytest.raises((ModelFileError, UnsupportedError), match=cause):
        resolve("org/repo" + tag)
    assert not hub.fetched


def test_the_cache_serves_until_the_repository_changes(hub):
    hub.files = FOLDER
    folder = resolve("org/repo")
    hub.fetched.clear()
    assert resolve("org/repo") == folder and not hub.fetched
    hub.commit = "second"
    assert resolve("org/repo") == folder.with_name("second")


def test_offline(hub):
    hub.files = QUANTIZED
    path = resolve("org/repo:Q8_0")
    hub.listing_error = hub.download_error = ConnectionError("no route")
    assert resolve("org/repo:Q8_0") == path
    with pytest.raises(ModelFileError, match=r"cannot be reached.*no route.*in the cache.*no 'F16'; it has 'Q8_0'"):
        resolve("org/repo:F16")


@pytest.mark.parametrize("stage", ["listing_error", "download_error"])
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (http_error(errors.GatedRepoError, 403), "gated.*huggingface.co/org/repo.*hf auth login"),
        (http_error(errors.RepositoryNotFoundError, 404), "no such repository"),
        (http_error(errors.HfHubHTTPError, 503), "status 503"),
        (errors.OfflineModeIsEnabled(), "HF_HUB_OFFLINE"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
)
def test_hub_failures_name_the_cause(hub, stage, error, cause):
    hub.files = FOLDER
    setattr(hub, stage, error)
    with pytest.raises(ModelFileError, match=cause):
        resolve("org/repo")


def test_a_real_download_then_silence(hub_model, tmp_path, monkeypatch, capfd):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hub_model(name)
    checkpoint = open_folder(resolve(name), LLAMA)
    embedding = checkpoint.tensors["token_embd.weight"]
    assert (embedding.type, embedding.shape, len(checkpoint.tensors)) == (BF16, (49152, 576), 272)
    assert checkpoint.metadata["general.name"] == "SmolLM2-135M-Instruct"

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    folder = resolve(name, weights=False)
    assert folder.is_relative_to(tmp_path) and (folder / "tokenizer.json").exists()
    assert not list(folder.rglob("*.safetensors"))
    assert capfd.readouterr().out == ""
    assert resolve(name, weights=False) == folder
    assert capfd.readouterr() == ("", "")
