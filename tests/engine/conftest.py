import pytest

from pyllm.engine.runner import Runner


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
