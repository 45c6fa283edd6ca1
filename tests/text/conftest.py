import itertools
import json
import subprocess

import pytest

from pyllm.text import Tokenizer
from tests.support.vocabulary import bpe_metadata, sentencepiece_metadata, write_bpe_files, write_vocabulary_gguf


@pytest.fixture
def from_metadata(tmp_path):
    """A function from GGUF keys to the tokenizer of a file that holds them."""
    paths = (tmp_path / f"{number}.gguf" for number in itertools.count())
    return lambda metadata, **options: Tokenizer.load(write_vocabulary_gguf(next(paths), metadata), **options)


@pytest.fixture(scope="session")
def llama_tokenize(llama_tool):
    """A function from a GGUF file and a text to llama.cpp's ids, with special tokens added and parsed."""

    def run(path, text):
        command = [llama_tool("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape"]
        return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)

    return run


@pytest.fixture(params=["gguf", "folder"])
def make_bpe(request, tmp_path, from_metadata):
    """A function that builds the tiny byte-level tokenizer, from each format in turn."""
    if request.param == "gguf":
        return lambda **options: from_metadata(bpe_metadata(**options))
    return lambda **options: Tokenizer.load(write_bpe_files(tmp_path / "model", **options))


@pytest.fixture
def bpe(make_bpe):
    return make_bpe()


@pytest.fixture
def spm(from_metadata):
    return from_metadata(sentencepiece_metadata())
