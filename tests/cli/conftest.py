import contextlib
import os
import select
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

import pyllm
from pyllm.cli import main
from tests.support.models import write_gguf


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The message of a command that failed as it should: with one line, and no output."""
        assert (self.status, self.out, self.err.count("\n")) == (1, "", 1)
        assert self.err.startswith("error: ")
        return self.err


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("cli") / "model.gguf")


@pytest.fixture(scope="session")
def model(path):
    with pyllm.load(path, threads=1) as model:
        yield model


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process. The streams named in `terminal` claim to be one."""

    def run(*arguments, stdin=b"", terminal=()):
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as file, monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", file)
            for name in terminal:
                patch.setattr(getattr(sys, name), "isatty", lambda: True)
            with pytest.raises(SystemExit) as stop:
                main(list(map(str, arguments)))
        return Result(stop.value.code, *capsys.readouterr())

    return run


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
