"""Each of the core's allocations and threads is refused in turn, and none outlives its model."""

import json
import os

import pytest

from tests.support.memories import KINDS

REPEATS = int(os.environ.get("PYLLM_TEST_REPEATS", "1"))

# For each kind of model: the functions of shortages.py that always run, and those for a long run.
CALLS = {
    "full": (
        "load quantize plan trace decode sample fork shift save restore generate generate_with_shifts"
        " generate_with_a_draft prefixes score embed",
        "load_quantized first_generation adapt",
    ),
    "gpu": ("shift save restore", "decode fork"),
    "window": ("decode fork shift restore", "plan save generate generate_with_shifts"),
    "hybrid": ("decode fork rewind save restore generate", "load plan generate_with_a_draft prefixes"),
    "t5": ("encode decode fork save restore", "plan generate score"),
}


@pytest.mark.parametrize("kind", CALLS)
def test_a_refused_allocation_raises_changes_nothing_and_leaks_nothing(python, allocator, path, request, kind):
    if kind not in ("full", "gpu"):
        path = request.getfixturevalue("test_data") / "fixtures" / f"{KINDS.get(kind, kind)}.gguf"
    names = " ".join(CALLS[kind][: 1 + (REPEATS > 1)]).split()
    variables = {"LD_PRELOAD": allocator, "PYLLM_DEVICE": "cuda" if kind == "gpu" else "cpu"}
    errors = json.loads(python("-m", "tests.robustness.shortages", path, *names, seconds=300, **variables))
    assert [name for name in names if not errors[name]] == [], "no allocation of these was ever refused"


def test_loading_and_closing_leaks_nothing(python, allocator, path):
    rounds = [20, 250, 250, 250, 250]
    growth = json.loads(python("-m", "tests.robustness.cycles", path, *rounds, seconds=300, LD_PRELOAD=allocator))
    assert growth["threads"] == growth["files"] == growth["mappings"] == [0] * 4
    # The interpreter's own tables grow now and then. A leak shows in every round, by an object or 32 bytes a cycle.
    assert min(growth["objects"]) < 250 and min(growth["heap"]) < 32 * 250, growth
    assert min(growth["resident"]) < 1 << 20, growth
