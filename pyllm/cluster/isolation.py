"""Runs a generator in a process of its own, which has no network but loopback wherever the system allows that."""

import contextlib
import fcntl
import functools
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from pyllm.cluster.workers import WorkerError
from pyllm.errors import Error

_Item = TypeVar("_Item")

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_SECONDS_TO_END = 30


def isolated(produce: Callable[[], Iterable[_Item]], *, needs_network: bool = False) -> Generator[_Item]:
    """What `produce` yields or raises. Its process ends when this generator is closed, or this process ends."""
    from ray import cloudpickle

    work = cloudpickle.dumps(produce)  # type: ignore[no-untyped-call]
    namespace = () if needs_network else namespace_command()
    ours, theirs = Pipe()
    code = f"from {__name__} import _work; _work({theirs.fileno()}, {bool(namespace)})"
    with theirs:
        child = subprocess.Popen(
            [*namespace, sys.executable, "-P", "-c", code],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for this process, which then ends the other in good order.
        )
    try:
        ours.send_bytes(work)
        while (message := _received(ours)) is not None:
            if isinstance(message, Exception):
                raise message
            yield message[0]
    finally:
        ours.close()
        try:
            child.wait(_SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


@functools.cache
def namespace_command() -> tuple[str, ...]:
    """What goes before a command to give it a network namespace. It is empty if none can be made."""
    for command in (("unshare", "--net"), ("unshare", "--map-root-user", "--net")):
        with contextlib.suppress(OSError):
            if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
                return command
    return ()


def _received(connection: Connection) -> Any:
    try:
        return connection.recv()
    except (EOFError, ConnectionError):
        raise WorkerError("the process that runs Ray ended in the middle of the job") from None


def _work(descriptor: int, has_namespace: bool) -> None:
    """Sends each item in a tuple, and then None or an exception."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    if has_namespace:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    work, is_ending = connection.recv_bytes(), threading.Event()

    def end_with_reader() -> None:
        connection.poll(None)
        if not is_ending.is_set():
            os.kill(os.getpid(), signal.SIGTERM)  # Ray turns it into an exit that ends its other processes.

    threading.Thread(target=end_with_reader, daemon=True).start()
    outcome: Exception | None = None
    try:
        for item in pickle.loads(work)():
            connection.send((item,))
    except Error as error:
        outcome = error
    except Exception as error:  # Not every exception of Ray's survives pickling.
        outcome = WorkerError(f"Ray failed with {type(error).__name__}: {error}")
        outcome.add_note(traceback.format_exc())
    is_ending.set()
    with contextlib.suppress(ConnectionError):
        connection.send(outcome)
