import pytest

from pyllm._graph import instruction_sets


@pytest.fixture(params=["reference", *instruction_sets()])
def each_backend(request, monkeypatch):
    monkeypatch.setenv("PYLLM_ISA", request.param)
