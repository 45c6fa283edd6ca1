"""Resident memory, measured in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import write_gguf

SCRIPT = """
import gc, json, re, sys
import pyllm

def status(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

gc.disable()
start = status("VmRSS")
model = pyllm.load(sys.argv[1], **json.loads(sys.argv[2]))
context = model.context()
context.decode(list(range(64)))
stream = model.generate([1], stream=True)
next(stream)
cache = context.used_bytes
model.close()
print(status("VmHWM"), cache, status("VmRSS") - start)
"""


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    """Large enough that holding the weights twice would break the limit."""
    sizes = {"layers": 14, "width": 1024, "hidden": 8192, "head_size": 128, "vocab_size": 32768}
    path = tmp_path_factory.mktemp("memory") / "large.gguf"
    yield write_gguf(path, vocabulary=False, types=["Q5_K", "Q6_K"], tied=True, **sizes)
    path.unlink()


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"repack": False}], ids=str)
def test_weights_are_held_once_and_freed_on_close(large_file, options):
    command = [sys.executable, "-c", SCRIPT, large_file, json.dumps(options)]
    peak, cache, left = map(int, subprocess.check_output(command, cwd=Path(__file__).parents[2]).split())
    size = large_file.stat().st_size
    assert size < peak <= size * 1.15 + cache + 200e6 < 2 * size
    assert left < size / 10
