import contextlib
import os
import select
import signal
import subprocess
import sys

import pytest


@pytest.fixture
def spawn(pytestconfig):
    """Starts `python -m pyllm`, with pipes unless told otherwise."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **streams):
            process = subprocess.Popen(
                [sys.executable, "-m", "pyllm", *map(str, arguments)],
                cwd=pytestconfig.rootpath,
                env=os.environ | {"TERM": "xterm"},
                # A test run in the background of a shell would pass on that it ignores Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


class Terminal:
    def __init__(self):
        self.ours, self.theirs = os.openpty()
        self._unread = b""

    def type(self, keys):
        os.write(self.ours, keys)

    def expect(self, text):
        """What is shown up to the next appearance of `text`."""
        while text not in self._unread:
            assert select.select([self.ours], [], [], 120)[0], f"no {text} in {self._unread[-500:]}"
            self._unread += os.read(self.ours, 1 << 16)
        before, _, self._unread = self._unread.partition(text)
        return before


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    os.close(terminal.ours)
    os.close(terminal.theirs)
