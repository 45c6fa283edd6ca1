import itertools

import pytest

import pyllm
from pyllm.engine.runner import Runner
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


@pytest.fixture
def steps(monkeypatch):
    """For each step that succeeds, how many tokens each sequence gave it."""
    steps, run = [], Runner.sample

    def record(self, works):
        logits = run(self, works)
        steps.append([len(work.tokens) for work in works])
        return logits

    monkeypatch.setattr(Runner, "sample", record)
    return steps
