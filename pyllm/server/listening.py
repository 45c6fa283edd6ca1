"""Runs an application on a port, until the process is told to end."""

import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from pyllm.errors import ArgumentError


def listen(host: str, port: int) -> socket.socket:
    """It is done before the model loads, so that a port that is taken costs no wait."""
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise ArgumentError(f"cannot listen on {host!r}, port {port}: {reason.partition(' (while')[0]}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it, and a token is small.
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(app: ASGIApp, listener: socket.socket, drain_seconds: int, announce: Callable[[], None]) -> None:
    """SIGTERM and Ctrl-C close the port, and give the requests that have begun some time to finish."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,  # It would show queries, where a client may have put its key.
        server_header=False,
        ws="none",
        timeout_keep_alive=75,  # Longer than clients and proxies keep a connection, so that it never closes under them.
        timeout_graceful_shutdown=drain_seconds,
    )
    server = uvicorn.Server(config)
    # uvicorn passes the signal on to the earlier handler once it has drained, and the default would end with a failure.
    earlier = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        announce()
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, earlier)
