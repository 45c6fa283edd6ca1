"""What can go wrong with a request, in the words that its client understands."""

import asyncio
import logging
from typing import Any

from pyllm import errors

logger = logging.getLogger("pyllm.server")

_REQUESTS_FAULT = (errors.ArgumentError, errors.SamplingError, errors.TemplateError, errors.UnsupportedError)
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Failure(errors.Error):
    """An answer with an error's status. `param` is the field that is at fault."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if isinstance(error, asyncio.CancelledError):
            return Failure("the server is shutting down", 503)
        if isinstance(error, Failure):
            return error
        if isinstance(error, errors.ContextFullError):
            message = _too_long(*error._counts) if error._counts else str(error)
            return Failure(message, code="context_length_exceeded")
        if isinstance(error, _REQUESTS_FAULT):
            return Failure(_with_flags(str(error)) if isinstance(error, errors.TemplateError) else str(error))
        logger.error("a request failed", exc_info=error)
        if isinstance(error, errors.Error):
            return Failure(str(error), 503)
        return Failure("the server failed; its log has the cause", 500)

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    def body(self, path: str) -> dict[str, Any]:
        if path.startswith("/v1/messages"):
            kind = "api_error" if self.status >= 500 else "request_too_large" if self.status == 413 else self._type
            details = {"details": {"error_code": self.code}} if self.code else {}
            return {"type": "error", "error": {"type": kind, "message": str(self), **details}}
        kind = "server_error" if self.status >= 500 else self._type
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def _type(self) -> str:
        return _TYPES.get(self.status, "invalid_request_error")


def _with_flags(advice: str) -> str:
    """A client cannot pass Python's options, but whoever runs the server can pass flags."""
    advice = advice.partition(" or --chat-template")[0].replace("chat_template=", "the server's --chat-template")
    return advice.replace('tool_format="hermes"', "--tool-format hermes").replace("tool_format=", "--tool-format")


def _too_long(tokens: int, n_ctx: int) -> str:
    """Clients know by these words that they should shorten their history."""
    return f"prompt is too long: {tokens} tokens {'>' if tokens > n_ctx else 'leave no room in the'} {n_ctx} maximum"
