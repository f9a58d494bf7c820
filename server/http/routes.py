"""The routes. They read their own bodies, so that a large one is parsed off the event loop."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from formwork.server.api.utilities import CheckBody, DetokenizeBody, TokenizeBody
from formwork.server.body import Json, Wire
from formwork.server.errors import ApiError
from formwork.server.http.exchange import EventStream, Exchange, Handler, JsonReply, Reply
from formwork.server.http.openapi import takes
from formwork.server.service import TRANSLATORS, Service
from formwork.server.settings import Settings


def open_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        """200 only while the engine can serve."""
        if not service.engine.healthy:
            raise ApiError("The engine is shutting down, stalled or dead.", status=503, code="unavailable")
        return JsonReply({"status": "ok"})

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def guarded_routes(service: Service, settings: Settings) -> APIRouter:
    key = settings.api_key
    router = APIRouter(dependencies=[Depends(key_check(key.get_secret_value()))] if key else [])

    def post(path: str, body: type[Wire], handler: Handler) -> None:
        async def endpoint() -> Response:
            return Exchange(handler, settings.log_prompts)

        router.post(path, name=path, openapi_extra=takes(body))(endpoint)

    for path, translator in TRANSLATORS.items():
        post(path, translator.BODY, partial(_generate, service, path))
    post("/v1/grammar/check", CheckBody, partial(_answer, service.check))
    post("/tokenize", TokenizeBody, partial(_answer, service.tokenize))
    post("/detokenize", DetokenizeBody, partial(_answer, service.detokenize))

    @router.get("/v1/models")
    async def models() -> Response:
        return JsonReply({"object": "list", "data": [service.model_card()]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """Any name is served by the loaded model."""
        return JsonReply(service.model_card())

    @router.get("/openapi.json", include_in_schema=False)
    async def openapi(request: Request) -> Response:
        return JsonReply(request.app.openapi())

    return router


async def _generate(service: Service, path: str, body: bytes, reply: Reply) -> None:
    async with service.generation(path, body) as generation:
        streamed = generation.translator.body.stream
        await reply(EventStream(generation) if streamed else JsonReply(await generation.whole()))


async def _answer(compute: Callable[[bytes], Awaitable[Json]], body: bytes, reply: Reply) -> None:
    await reply(JsonReply(await compute(body)))


def key_check(key: str) -> Callable[..., Awaitable[None]]:
    bearer = HTTPBearer(auto_error=False)

    async def check(given: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)]) -> None:
        # Headers are decoded as Latin-1, so this gives back the bytes that were sent.
        if not (given and secrets.compare_digest(given.credentials.encode("latin-1"), key.encode())):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")

    return check
