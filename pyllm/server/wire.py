"""JSON and server-sent events, as bytes."""

import asyncio
import contextlib
import json
import math
import secrets
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeAlias

from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from pyllm.server.failures import Failure

Json: TypeAlias = dict[str, Any]

# Proxies and clients give up on a silent connection, and a long prompt can take minutes.
_QUIET_SECONDS = 10.0
_MOST_DEPTH = 128


def parse(data: bytes) -> Json:
    """It may have a byte order mark, or be in UTF-16."""
    try:
        value = json.loads(data, parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise Failure(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(value, dict):
        raise Failure("the body must be a JSON object")
    level: list[Any] = [value]
    for _ in range(_MOST_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in members for item in items if type(item) in (dict, list)]):
            return value
    raise _too_deep()


def dump(value: object) -> str:
    """In ASCII, because a request can bring lone surrogates, and some clients split lines at Unicode's separators."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def event(value: object, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {dump(value)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def path_of(scope: Scope) -> str:
    """Without the prefix under which the application is mounted."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return dump(content).encode()


def failure_response(failure: Failure, scope: Scope) -> Response:
    return JsonResponse(failure.body(path_of(scope)), failure.status, failure.headers)


class EventStream(Response):
    """Sends events as they come. By then the status has gone out, so `report` makes the last event of a failure."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[str], report: Callable[[Failure], str]) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._events, self._report = events, report

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def relay() -> None:
            async with contextlib.aclosing(self._events):
                async for text in self._events:
                    await send(_piece(text))

        scope["pyllm.report"] = self._report
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        relaying = asyncio.create_task(relay())
        try:
            while not (await asyncio.wait([relaying], timeout=_QUIET_SECONDS))[0]:
                await send(_piece(":\n\n"))
        finally:
            relaying.cancel()
        relaying.result()
        await send(_piece("", is_last=True))


def last_event(failure: Failure, scope: Scope) -> Message:
    """Ends an answer that has begun."""
    return _piece(scope["pyllm.report"](failure) if "pyllm.report" in scope else "", is_last=True)


def _piece(text: str, *, is_last: bool = False) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _too_deep() -> Failure:
    return Failure(f"the body is nested more than {_MOST_DEPTH} levels deep")
