import numpy as np
import pytest

import pyllm
from tests.support.models import write_gguf
from tests.support.vocabulary import VOCAB_SIZE

WIDE = {"width": 256, "hidden": 512, "heads": 4, "kv_heads": 2, "head_size": 64}


@pytest.fixture
def write(tmp_path):
    """Writes a model whose rows are whole blocks of 256."""
    return lambda name="model.gguf", **options: write_gguf(tmp_path / name, **WIDE | options)


@pytest.fixture(scope="session")
def ids():
    return np.random.default_rng(0).integers(VOCAB_SIZE, size=200).tolist()


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("dense") / "dense.gguf", **WIDE, types="F16")


@pytest.fixture(scope="session")
def dense_imatrix(dense, ids):
    pyllm.imatrix(dense, ids, path := dense.with_name("dense.imatrix.gguf"), n_ctx=64)
    return path
