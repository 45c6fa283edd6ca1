"""Turns what can go wrong in a command into one line on stderr and an exit status."""

import contextlib
import functools
import os
import signal
import sys
import warnings
from collections.abc import Iterator

from pyllm.cli.terminal import note
from pyllm.errors import Error, ModelWarning

# Windows has neither SIGPIPE nor SIGHUP.
_BROKEN_PIPE_STATUS = 141
_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Shows each warning once, and exits as a shell expects after an error, Ctrl-C or a closed pipe."""
    warn = functools.cache(note)
    try:
        with warnings.catch_warnings(action="always", category=ModelWarning):
            warnings.showwarning = lambda message, *_, **__: warn(f"warning: {message}")
            yield
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        _discard_output()
        sys.exit(_BROKEN_PIPE_STATUS)
    except Error as error:
        note(f"error: {error}")
        sys.exit(1)
    except OSError as error:  # Such as a full disk behind stdout.
        _discard_output()
        note(f"error: {error}")
        sys.exit(1)


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """Lets a command remove its unfinished files when it is told to end, or its terminal closes."""
    numbers = [each for each in _ENDINGS if signal.getsignal(each) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _discard_output() -> None:
    """Python flushes stdout as it exits, which would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
