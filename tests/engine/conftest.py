import itertools

import pytest

import pyllm
from tests.support.models import write_gguf


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("engine") / "model.gguf")


@pytest.fixture
def model(path):
    with pyllm.load(path, threads=1) as model:
        yield model


@pytest.fixture
def write(tmp_path):
    """`write_gguf`, with a new path each time."""
    numbers = itertools.count()
    return lambda *arguments, **options: write_gguf(tmp_path / f"{next(numbers)}.gguf", *arguments, **options)
