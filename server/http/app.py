"""The ASGI application."""

from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from prometheus_client import disable_created_metrics
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from formwork.server import playground
from formwork.server.errors import ApiError
from formwork.server.http.access_log import AccessLog
from formwork.server.http.exchange import error_reply, refused
from formwork.server.http.openapi import document
from formwork.server.http.routes import guarded_routes, open_routes
from formwork.server.service import Service
from formwork.server.settings import Settings
from formwork.version import VERSION

if TYPE_CHECKING:
    from formwork.engine.engine import Engine


def create_app(engine: "Engine", settings: Settings, instance: str = "") -> FastAPI:
    """The caller holds `async with engine` on the loop that serves it. `instance` goes into stored ids."""
    disable_created_metrics()
    app = FastAPI(title="Formwork", version=VERSION, openapi_url=None)
    app.state.service = service = Service(engine, settings.name, instance)
    app.openapi = lambda: document(app)  # type: ignore[method-assign]
    app.include_router(guarded_routes(service, settings))
    app.include_router(open_routes(service))
    app.include_router(playground.router)
    app.exception_handler(ApiError)(refused)
    app.exception_handler(HTTPException)(_not_routed)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(AccessLog, metrics=service.metrics)
    return app


async def _not_routed(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}. The API is under /v1."
    reply = error_reply(ApiError(message, status=error.status_code, code="not_found"))
    reply.headers.update(error.headers or {})
    return reply
