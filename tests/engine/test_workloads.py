"""Whatever is done to sequences, logits are those of a cold run, and no page is lost."""

import functools
import os

import pytest

import pyllm
from tests.support.memories import each_kind, load_fixture
from tests.support.workloads import ContextWorkload, generate_at_random

REPEATS = int(os.environ.get("PYLLM_TEST_REPEATS", "1"))


@each_kind
@pytest.mark.parametrize(("seed", "options"), [(0, {}), (1, {"kv_type": "q8_0", "snapshots": 3})])
def test_a_context(test_data, kind, seed, options):
    counts = ContextWorkload(load_fixture(test_data, kind, n_ctx=300), seed, 300, **options).run(250 * REPEATS)
    assert all(counts[name] for name in ("decode", "fork", "rewind", "remove", "save", "restore", "cancel", "full"))


@each_kind
def test_generation(test_data, kind):
    counts = generate_at_random(functools.partial(load_fixture, test_data, kind), 0, 150 * REPEATS, 250)
    assert counts["finished"] > 20 and counts["cached"] > 0


def test_every_freed_page_serves_again_at_once(path):
    """After a long random life the cache holds exactly as much as it did when it was new."""
    workload = ContextWorkload(pyllm.load(path, threads=1), 2, 512)
    assert workload.run(1500 * REPEATS)["full"] > 10
    workload.context.decode_batch({seq: [seq] * 512 for seq in range(2)})
    with pytest.raises(pyllm.errors.ContextFullError):
        workload.context.decode([1], 3)
