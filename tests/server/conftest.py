import pytest

import pyllm
from tests.support.adapters import factors_for, write_adapter
from tests.support.encoders import scoring_head, write_bert
from tests.support.models import write_gguf
from tests.support.scripted import write_scripted
from tests.support.servers import serving

for _name in ("fastapi", "uvicorn", "prometheus_client", "openai", "anthropic"):
    pytest.importorskip(_name)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    write_gguf(folder / "tiny.gguf")
    write_gguf(folder / "long.gguf", context_length=1 << 17)
    write_scripted(folder / "scripted.gguf")
    write_bert(folder / "bert.gguf", tensors=scoring_head())
    for seed, name in enumerate(["pirate", "poet"]):
        write_adapter(folder / f"{name}.gguf", factors_for(folder / "tiny.gguf", seed))
    return folder


@pytest.fixture(scope="session")
def model(folder):
    """The same as `server`'s, in this process."""
    with pyllm.load(folder / "tiny.gguf", threads=1) as model:
        yield model


@pytest.fixture(scope="session")
def server(folder):
    with serving(folder / "tiny.gguf") as server:
        yield server


@pytest.fixture(scope="session")
def scripted(folder):
    with serving(folder / "scripted.gguf") as server:
        yield server
