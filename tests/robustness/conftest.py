import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import write_gguf

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("robustness") / "model.gguf")


@pytest.fixture(scope="session")
def python():
    """Runs an interpreter, which must end in time, well and without complaint. Returns what it printed."""

    def run(*arguments, seconds=60, **variables):
        command = [sys.executable, "-X", "faulthandler", *map(str, arguments)]
        environment = os.environ | variables
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=seconds)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="session")
def allocator(tmp_path_factory):
    """The library to preload for `tests.robustness.allocator`."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("the failing allocator needs glibc")
    library = tmp_path_factory.mktemp("allocator") / "failing_allocator.so"
    # With built-ins, the compiler may turn one of these functions into a call of another.
    flags = ["-shared", "-fPIC", "-O1", "-fno-builtin", "-pthread"]
    subprocess.run(["cc", *flags, ROOT / "tests/native/failing_allocator.c", "-o", library, "-ldl"], check=True)
    return str(library)
