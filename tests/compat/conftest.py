import sys

import gguf
import numpy as np
import pytest

import pyllm
from pyllm.compat import Llama
from tests.support.models import write_file, write_gguf


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    """As text, and with a context longer than the one that `Llama` takes by default."""
    return str(write_gguf(tmp_path_factory.mktemp("compat") / "model.gguf", context_length=4096))


@pytest.fixture
def llama(path):
    return Llama(path, n_threads=1)


@pytest.fixture
def saying(llama):
    """Makes the `logits_processor` with which the model says a text, and then ends its turn."""

    def make(text):
        tokens = iter(llama.tokenize(text.encode(), add_bos=False))

        def say(input_ids, scores):
            scores[next(tokens, llama.token_eos())] = np.abs(scores[np.isfinite(scores)]).max() + 1000
            return scores

        return [say]

    return make


@pytest.fixture
def installed():
    pyllm.compat.install()
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "llama_cpp"]:
        del sys.modules[name]


@pytest.fixture
def with_vocabulary(test_data, tmp_path):
    """Makes a copy of a fixture, which has no vocabulary, with one of single letters."""

    def copy(name):
        reader = gguf.GGUFReader(test_data / "fixtures" / f"{name}.gguf")
        own = {key: field.contents() for key, field in reader.fields.items() if not key.startswith(("GGUF", "token"))}
        tensors = {each.name: (np.array(each.data), each.tensor_type.name) for each in reader.tensors}
        count = len(tensors["token_embd.weight"][0])
        letters = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": [chr(0x400 + i) for i in range(count)]}
        letters["tokenizer.ggml.scores"] = [0.0] * count
        return write_file(tmp_path / f"{name}.gguf", own.pop("general.architecture"), own | letters, tensors)

    return copy
