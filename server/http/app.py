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
    from formwork.engine.front import EngineFront

_NOT_SERVED = {
    "/v1/embeddings": "Embeddings are not served: this server only generates text. Use an embedding server.",
    "/v1/files": "Files are not stored. Send images inline, and run batch files with `formwork batch`.",
    "/v1/batches": "The Batch API is not served. `formwork batch` runs the same file.",
    "/v1/messages/batches": "Message batches are not served. `formwork batch` runs a file of requests.",
    "/v1/conversations": "Conversations are not served. Use `previous_response_id`.",
    "/v1/responses/compact": 'Compaction is not served. Summarize, or set `truncation` to "auto".',
}


def create_app(engine: "EngineFront", settings: Settings, instance: str = "") -> FastAPI:
    """Builds the ASGI application. The caller holds `async with engine` on the loop that serves it.

    `instance` goes into the ids of stored responses.
    """
    disable_created_metrics()
    app = FastAPI(title="Formwork", version=VERSION, openapi_url=None)
    app.state.service = service = Service(engine, settings.name, instance, settings.thinking)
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
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
    app.add_middleware(AccessLog, metrics=service.metrics)
    return app


async def _not_routed(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    advice = next((text for prefix, text in _NOT_SERVED.items() if path.startswith(prefix)), None)
    if advice:
        return error_reply(request, ApiError(advice, status=404, code="not_found"))
    hint = "/openapi.json lists the routes." if path.startswith("/v1/") else "The API is under /v1."
    message = f"{error.detail}: {request.method} {path[:200]}. {hint}"
    reply = error_reply(request, ApiError(message, status=error.status_code, code="not_found"))
    reply.headers.update(error.headers or {})
    return reply
