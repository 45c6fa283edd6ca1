"""The life of a backend's threads. Deadlines here only end a test that has already failed."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm._graph import Backend

TASKS = Path("/proc/self/task")
HALVES = np.random.default_rng(1).standard_normal((64, 4096)).astype(np.float16)


def works(backend, rows=64):
    result = backend.convert(HALVES[:rows].view(np.uint8), Type.F16, Type.F32, 4096)
    return np.array_equal(result.view(np.float32), HALVES[:rows])


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def start(threads):
    """A backend, and the folders in /proc of the threads that it started."""
    before = set(TASKS.iterdir())
    return Backend(None, threads), set(TASKS.iterdir()) - before


def activity(workers):
    """Each thread's state, and how often it has left a processor."""
    lines = [line for worker in sorted(workers) for line in (worker / "status").read_text().splitlines()]
    return [line for line in lines if line.startswith("State:") or "ctxt_switches" in line]


def are_asleep(workers):
    before = activity(workers)
    time.sleep(0.05)
    return sum("sleeping" in line for line in before) == len(workers) and activity(workers) == before


def test_idle_threads_sleep_and_work_wakes_them():
    backend, workers = start(3)
    assert len(workers) == 2, "the caller is one of the threads"
    for _ in range(2):
        assert eventually(lambda: are_asleep(workers))
        asleep = activity(workers)
        assert works(backend)
        assert eventually(lambda asleep=asleep: activity(workers) != asleep)


@pytest.mark.parametrize("asleep", [False, True])
def test_threads_end_with_their_backend(asleep):
    backend, workers = start(4)
    assert len(workers) == 3
    assert works(backend)
    assert not asleep or eventually(lambda: are_asleep(workers))
    del backend
    assert eventually(lambda: not workers & set(TASKS.iterdir()))


def test_no_task_is_lost_among_many_short_jobs():
    def run_jobs(threads):
        backend = Backend(None, threads)
        return all(works(backend, rows=1 + job % 23) for job in range(300))

    with ThreadPoolExecutor(2) as executor:
        assert all(executor.map(run_jobs, [2, 3, 7, 19]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("asleep", [False, True])
def test_a_backend_works_in_a_forked_child_and_still_in_the_parent(asleep):
    unused, (backend, workers) = Backend(None, 2), start(3)
    assert works(backend)
    assert not asleep or eventually(lambda: are_asleep(workers))
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            del unused  # must not wait for threads that only the parent has
            assert works(backend)
            assert len(list(TASKS.iterdir())) == 3
            del backend
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert works(backend)
