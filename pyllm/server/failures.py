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
            return Failure(str(error), code="context_length_exceeded")
        if isinstance(error, _REQUESTS_FAULT):
            return Failure(str(error))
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
            return {"type": "error", "error": {"type": kind, "message": str(self)}}
        kind = "server_error" if self.status >= 500 else self._type
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def _type(self) -> str:
        return _TYPES.get(self.status, "invalid_request_error")
