"""Waiting for another thread or process, however slow the machine is."""

import time


def wait_for(find, seconds=120):
    """The first value of `find` that is true."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
