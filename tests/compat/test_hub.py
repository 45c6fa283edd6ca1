"""`Llama.from_pretrained`, with a folder in place of the hub."""

import fnmatch
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from pyllm.compat import Llama
from tests.support.models import write_gguf


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("repository")).joinpath("big").mkdir()
    write_gguf(folder / "m[1]-Q8_0.gguf")
    write_gguf(folder / "big" / "m-F16.gguf", layers=3, tensors_per_file=20)
    for name in ("mmproj-F16.gguf", "README.md"):
        (folder / name).touch()
    return folder


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def hub(repository, monkeypatch):
    def download(repo_id, allow_patterns, local_dir, cache_dir):
        for name in [name for pattern in allow_patterns for name in fnmatch.filter(files_in(repository), pattern)]:
            Path(local_dir or cache_dir, name).parent.mkdir(exist_ok=True)
            shutil.copy(repository / name, Path(local_dir or cache_dir, name))
        return local_dir or cache_dir

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: files_in(repository))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


def test_only_what_matches_is_fetched(hub, tmp_path):
    llama = Llama.from_pretrained("org/repo", "*Q8_0.gguf", ["READ*"], local_dir=tmp_path, n_ctx=99, verbose=False)
    assert (llama.n_ctx(), files_in(tmp_path)) == (99, ["README.md", "m[1]-Q8_0.gguf"])


@pytest.mark.parametrize("pattern", ["*F16*", "big/m-F16-00001-of-00002.gguf"])
def test_a_split_model_comes_whole(hub, tmp_path, pattern):
    llama = Llama.from_pretrained(repo_id="org/repo", filename=pattern, cache_dir=tmp_path)
    assert (llama.metadata["llama.block_count"], len(files_in(tmp_path))) == ("3", 2)


@pytest.mark.parametrize(("pattern", "problem"), [("*Q2*", "no file"), ("*.gguf", "several"), (None, "several")])
def test_the_choices_are_listed(hub, tmp_path, pattern, problem):
    with pytest.raises(ValueError, match=f"{problem}.*m-F16-00001.*Q8_0"):
        Llama.from_pretrained("org/repo", pattern, local_dir=tmp_path)
    assert not files_in(tmp_path)


def test_a_missing_part_is_named_before_any_download(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: ["big/m-F16-00001-of-00002.gguf"])
    with pytest.raises(ValueError, match=r"00002-of-00002\.gguf', a part of the model, is missing"):
        Llama.from_pretrained("org/repo", "*", local_dir=tmp_path)
    assert not files_in(tmp_path)


def test_the_real_client_finds_earlier_downloads_offline(repository, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="cannot list the files of 'org/repo': OfflineMode"):
        Llama.from_pretrained("org/repo", "*Q8_0.gguf", cache_dir=tmp_path)
    cached = tmp_path / "models--org--repo"
    snapshot = shutil.copytree(repository, cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    for folders, folder in [({"cache_dir": tmp_path}, snapshot), ({"local_dir": repository}, repository)]:
        assert Llama.from_pretrained("org/repo", "*Q8_0.gguf", **folders).model_path == str(folder / "m[1]-Q8_0.gguf")
