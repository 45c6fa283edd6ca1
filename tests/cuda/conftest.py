import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """A model that closes on a GPU, or fails to load, collects garbage. Each time would go through all of torch."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
