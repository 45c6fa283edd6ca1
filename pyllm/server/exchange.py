"""The life of a request: it is let in, read whole, answered for as long as its client listens, and counted."""

import asyncio
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pyllm.server.access import Access
from pyllm.server.failures import Failure, logger
from pyllm.server.metrics import Metrics
from pyllm.server.settings import Settings
from pyllm.server.wire import failure_response, last_event

_PATIENCE_SECONDS = 60.0  # For a body to arrive, and for a client to take more of an answer.
_CLIENT_LEFT = 499  # As nginx logs it.


class _UnreadError(Exception):
    """The client is still there, but has stopped reading. It would hold its place for ever."""


class Exchanges:
    """Middleware. A route finds the body in `scope["pyllm.body"]`, and is cancelled when its client leaves."""

    def __init__(self, app: ASGIApp, access: Access, settings: Settings, metrics: Metrics) -> None:
        self._app, self._access, self._settings, self._metrics = app, access, settings, metrics
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status, is_answered = time.perf_counter(), None, False

        async def send_and_note(message: Message) -> None:
            nonlocal status, is_answered
            status = message.get("status", status)
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await send(message)
            except TimeoutError:
                raise _UnreadError from None

        try:
            self._access.check(scope)
            await (self._queue if scope["method"] == "POST" else self._app)(scope, receive, send_and_note)
        except _UnreadError:
            is_answered = False
        except (Exception, asyncio.CancelledError) as error:  # The server cancels what outlasts its draining.
            failure = Failure.of(error)
            if status is None:
                await failure_response(failure, scope)(scope, receive, send_and_note)
            elif not is_answered:
                status = failure.status
                await send_and_note(last_event(failure, scope))
        finally:
            self._record(scope, status if status and is_answered else _CLIENT_LEFT, time.perf_counter() - started)

    async def _queue(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._open >= self._settings.max_requests:
            raise Failure(f"the server has its limit of {self._open} requests; try again", 429, code="queue_full")
        self._open += 1
        try:
            if (body := await self._read(scope, receive)) is not None:
                scope["pyllm.body"] = body
                await self._answer(scope, receive, send)
        finally:
            self._open -= 1

    async def _read(self, scope: Scope, receive: Receive) -> bytes | None:
        """None if the client leaves first."""
        limit, body = self._settings.max_body_bytes, bytearray()
        declared = Headers(scope=scope).get("content-length", "")
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while max(len(body), float(declared) if declared.isdecimal() else 0) <= limit:
                    if (message := await receive())["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= limit:
                        return bytes(body)
        except TimeoutError:
            raise Failure(f"the body did not arrive within {_PATIENCE_SECONDS:g} seconds", 408) from None
        raise Failure(f"the body is larger than the limit of {limit} bytes", 413, code="request_too_large")

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answering, watching = asyncio.ensure_future(self._app(scope, receive, send)), asyncio.create_task(watch())
        try:
            await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            watching.cancel()
            await asyncio.wait([answering, watching])
        if not answering.cancelled():
            answering.result()

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        """By the route's own path, since anything that the client wrote might hold a key or terminal escapes."""
        route = getattr(scope.get("route"), "path", "none")
        self._metrics.requests.labels(route, status).inc()
        if scope["method"] == "POST" or status >= 400:
            logger.info("%d %s in %.2f s", status, route if "route" in scope else "before any route", seconds)
