"""Ctrl-C at a chosen call."""

import contextlib
import itertools
from unittest import mock

from pyllm.engine.program import Program


@contextlib.contextmanager
def cancelling(batch):
    """Ctrl-C strikes when so many batches have run."""
    run, calls = Program.run, itertools.count()

    def interrupted(*arguments):
        if next(calls) == batch:
            raise KeyboardInterrupt
        return run(*arguments)

    with mock.patch.object(Program, "run", interrupted):
        yield


def interrupt(monkeypatch, owner, name, call=0):
    """Makes one call of a method, counting from 0, end in Ctrl-C."""
    original, calls = getattr(owner, name), itertools.count()

    def method(*arguments):
        result = original(*arguments)
        if next(calls) == call:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, method)
