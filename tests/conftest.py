"""The fixtures that several folders share.

A test that needs more than a bare clone has is skipped without it.
With PYLLM_TEST_STRICT=1, as in CI, a skip fails the run.
"""

import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest

import pyllm
from pyllm import _graph, models
from tests.support.commands import Result
from tests.support.models import write_gguf

# Only a test that asks for a GPU gets one.
os.environ.setdefault("PYLLM_DEVICE", "cpu")
if not os.environ.get("PYLLM_TEST_GPU"):
    os.environ.setdefault("PYLLM_CUDA_LIBRARY", str(Path(_graph.__file__).with_name("libpyllm_cuda_emulated.so")))


def pytest_collection_modifyitems(items):
    """Marks the tests that run kernels on a GPU, and that a real one can run too."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        loops_over_backends = "name" not in parameters and hasattr(item.module, "TUNED")
        is_portable = item.path.parent.name == "cuda" and item.path.stem in {"test_ops", "test_models"}
        if parameters.get("name") == "cuda" or loops_over_backends or is_portable:
            item.add_marker("gpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("PYLLM_TEST_STRICT"):
        report.outcome = "failed"
        report.longrepr = f"PYLLM_TEST_STRICT forbids skipping: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    """A tiny Llama, which no test may change."""
    return write_gguf(tmp_path_factory.mktemp("tiny") / "model.gguf")


@pytest.fixture
def model(path):
    with pyllm.load(path, threads=1) as model:
        yield model


@pytest.fixture
def write(tmp_path):
    """`write_gguf`, with a new path each time."""
    numbers = itertools.count()
    return lambda *arguments, **options: write_gguf(tmp_path / f"{next(numbers)}.gguf", *arguments, **options)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process. The streams named in `terminal` claim to be one."""
    from pyllm.cli import main

    def run(*arguments, stdin=b"", terminal=()):
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as file, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", file)
            for name in terminal:
                patch.setattr(getattr(sys, name), "isatty", lambda: True)
            with pytest.raises(SystemExit) as stop:
                main(list(map(str, arguments)))
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def test_data():
    """The folder with `fixtures/`, `vocab/` and `text/`."""
    folder = os.environ.get("PYLLM_TEST_DATA")
    if not folder:
        pytest.skip("PYLLM_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def hub_model():
    """A function from a hub name to the downloaded folder."""
    if not os.environ.get("PYLLM_TEST_DOWNLOADS"):
        pytest.skip("PYLLM_TEST_DOWNLOADS is not set")
    from huggingface_hub import snapshot_download

    return lambda name: Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"]))


@pytest.fixture(scope="session")
def llama_tool():
    """A function from the name of a llama.cpp program to its path, in PYLLM_TEST_LLAMA_CPP or on PATH."""

    def find(name):
        return shutil.which(name, path=os.environ.get("PYLLM_TEST_LLAMA_CPP")) or pytest.skip(f"{name} was not found")

    return find


@pytest.fixture
def registry(monkeypatch):
    """Forgets the architectures and the plugins that a test brings."""
    monkeypatch.setattr(models, "_registered", [])
    yield
    for name in [name for name in sys.modules if name.startswith("pyllm_plugin:")]:
        del sys.modules[name]
