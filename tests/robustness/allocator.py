"""Drives tests/native/failing_allocator.c, in a process that has it preloaded."""

import contextlib
import ctypes
import gc

from pyllm.errors import OutOfMemoryError

_library = ctypes.CDLL(None)
_library.refuse.argtypes = ctypes.c_long, ctypes.c_long
_library.refuse(0, 0)
_FOREVER = 1 << 30


def _read(name):
    return ctypes.c_long.in_dll(_library, name).value


def held():
    """What the core has taken and not given back."""
    return {name: _read(f"held_{name}") for name in ("blocks", "mappings", "threads")}


def _attempt(action, subject, first, last):
    """The result or the error, and how many requests the core made."""
    _library.refuse(first, last)
    try:
        return action(subject), _read("requests")
    except OutOfMemoryError as error:
        return error, _read("requests")
    finally:
        _library.refuse(0, 0)


def fail_in_turn(make, action, observe=lambda subject: None, check_error=lambda error: None):
    """Refuses each request of `action(subject)`: alone, and together with all later ones. Returns how often it raised.

    Every attempt gets a new subject from `with make()`. It must give the right result, or else raise and leave the
    subject as it was, and then work when repeated. Nothing may stay allocated.
    """
    with make() as subject:
        before, expected, after = observe(subject), action(subject), observe(subject)
    del subject
    gc.collect()
    gc.freeze()  # Collections are quick from now on.
    baseline, errors, number = held(), 0, 0
    while True:
        number += 1
        for last in (number, _FOREVER):
            with _noting(f"while requests {number} to {last} were refused"):
                with make() as subject:
                    result, requests = _attempt(action, subject, number, last)
                    if isinstance(result, OutOfMemoryError):
                        errors += 1
                        check_error(result)
                        assert observe(subject) == before, f"{result!r} left a change behind"
                        result = action(subject)
                    assert result == expected
                    assert observe(subject) == after
                del subject
                gc.collect()
                assert held() == baseline, f"{held()} are held, in place of {baseline}"
            if requests < number:
                return errors


@contextlib.contextmanager
def _noting(note):
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise
