"""Puts the application together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from pyllm import Model
from pyllm.errors import ArgumentError
from pyllm.server.access import Access
from pyllm.server.exchange import Exchanges
from pyllm.server.failures import Failure
from pyllm.server.routes import ROUTERS
from pyllm.server.service import Service
from pyllm.server.settings import Settings
from pyllm.server.wire import failure_response


def create_app(model: Model, settings: Settings | None = None) -> FastAPI:
    """The ASGI application that `pyllm serve` runs, for a server of your own. The model stays yours to close."""
    settings = Settings() if settings is None else settings
    if not isinstance(model, Model) or not isinstance(settings, Settings):
        raise ArgumentError("create_app takes a model from pyllm.load, and a pyllm.server.Settings")
    service, access = Service(model, settings), Access(settings)

    # FastAPI's pages of documentation load scripts from other hosts.
    app = FastAPI(title="pyllm", openapi_url=None, exception_handlers={HTTPException: _no_route})
    app.state.service = service
    for router in ROUTERS:
        app.include_router(router)
    app.add_middleware(Exchanges, access=access, settings=settings, metrics=service.metrics)
    if access.origins:  # It comes first, as a browser asks for leave without a key.
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _no_route(request: Request, error: HTTPException) -> Response:
    failure = Failure(f"{request.method} {request.scope['path'][:100]!r}: {error.detail.lower()}", error.status_code)
    response = failure_response(failure, request.scope)
    response.headers.update(error.headers or {})
    return response
