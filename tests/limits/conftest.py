import os
import pickle
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def capped(pytestconfig):
    """A function that runs code under caps on memory and time. It returns its `result`, or raises its exception."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    command, pipes = (
        [sys.executable, "-m", "tests.limits.capped"],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, env=environment, **pipes) as process:

        def run(code, **variables):
            pickle.dump((code, variables), process.stdin)
            process.stdin.flush()
            kind, value = pickle.load(process.stdout)
            if kind:
                raise kind(value)
            return value

        yield run
