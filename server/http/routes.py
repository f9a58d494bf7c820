"""The routes. They read their own bodies, so that a large one is parsed off the event loop."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import APIRouter, Depends, Request, Response
from fastapi.security import APIKeyHeader, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from formwork.server.api.anthropic import shapes as anthropic
from formwork.server.api.anthropic.body import MessagesBody
from formwork.server.api.decisions import body as decisions
from formwork.server.api.openai.responses import stored
from formwork.server.api.openai.responses.body import ResponseBody
from formwork.server.api.utilities import CheckBody, DetokenizeBody, TokenizeBody, tokenizer_info
from formwork.server.body import Json, Wire
from formwork.server.errors import ApiError, unsupported
from formwork.server.http.exchange import EventStream, Exchange, JsonReply, Respond, speaks_anthropic
from formwork.server.http.openapi import takes
from formwork.server.service import TRANSLATORS, Service
from formwork.server.settings import Settings
from formwork.server.tenants import presented_keys, tenant_of

Route = Callable[[str, bytes, Respond], Awaitable[None]]
"""The type of a route's handler, which takes a tenant, a request's body and a way to respond."""


def open_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> Response:
        """The health check. It answers 200 only while the engine can serve."""
        if obstacle := service.engine.obstacle:
            raise ApiError(obstacle, status=503, code="unavailable")
        return JsonReply({"status": "ok"})

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def guarded_routes(service: Service, settings: Settings) -> APIRouter:
    keys = [key.get_secret_value().encode() for key in settings.api_key]

    async def authenticate(request: Request) -> str:
        return _tenant(request, keys)

    # The two schemes only describe the headers in the OpenAPI document.
    schemes = HTTPBearer(auto_error=False), APIKeyHeader(name="x-api-key", auto_error=False)
    router = APIRouter(dependencies=[Depends(each) for each in (authenticate, *schemes)] if keys else [])

    def post(path: str, body: type[Wire], route: Route) -> None:
        async def endpoint(request: Request) -> Response:
            handler = partial(route, _tenant(request, keys))
            encoding = request.headers.get("content-encoding", "").lower()
            return Exchange(handler, settings.log_prompts, encoding)

        router.post(path, name=path, openapi_extra=takes(body))(endpoint)

    for path, translator in TRANSLATORS.items():
        post(path, translator.BODY, partial(_generate, service, path))
    post("/v1/messages/count_tokens", MessagesBody, partial(_count, service, "/v1/messages", {}))
    counted = {"object": "response.input_tokens"}
    post("/v1/responses/input_tokens", ResponseBody, partial(_count, service, "/v1/responses", counted))
    post("/v1/systemone", decisions.DecisionBody, partial(_answer, service.decide))
    post("/v1/grammar/check", CheckBody, partial(_answer, lambda body, _: service.check(body)))
    post("/tokenize", TokenizeBody, partial(_answer, service.tokenize))
    post("/detokenize", DetokenizeBody, partial(_answer, lambda body, _: service.detokenize(body)))

    @router.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise unsupported("stream", "A stored response comes back whole.")
        return JsonReply(stored.retrieve(service.context.store.of(_tenant(request, keys)), response_id))

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        return JsonReply(stored.delete(service.context.store.of(_tenant(request, keys)), response_id))

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        """Lists the base model and its adapters, in the shape of the SDK that asks."""
        cards = service.model_cards()
        if "x-typesafe-sdk" in request.headers:
            return JsonReply(decisions.model_list(cards))
        return JsonReply(
            anthropic.model_list(cards) if speaks_anthropic(request) else {"object": "list", "data": cards}
        )

    @router.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        """Describes one model. Any name but an adapter's is served by the base model."""
        card = service.model_card(name)
        return JsonReply(anthropic.model_info(card) if speaks_anthropic(request) else card)

    @router.get("/tokenizer_info")
    async def tokenizer() -> Response:
        return JsonReply(tokenizer_info(service.engine))

    @router.get("/openapi.json", include_in_schema=False)
    async def openapi(request: Request) -> Response:
        return JsonReply(request.app.openapi())

    return router


async def _generate(service: Service, path: str, tenant: str, body: bytes, respond: Respond) -> None:
    async with service.generation(path, body, tenant) as generation:
        streamed = generation.translator.body.stream
        await respond(EventStream(generation) if streamed else JsonReply(await generation.whole()))


async def _count(
    service: Service, path: str, members: Json, tenant: str, body: bytes, respond: Respond
) -> None:
    await respond(JsonReply(members | {"input_tokens": len(await service.prompt_tokens(path, body, tenant))}))


async def _answer(
    compute: Callable[[bytes, str], Awaitable[Json]], tenant: str, body: bytes, respond: Respond
) -> None:
    await respond(JsonReply(await compute(body, tenant)))


def _tenant(request: Request, keys: list[bytes]) -> str:
    """Returns a request's tenant.

    Raises a 401 if the server has keys and the request presents none of them.
    """
    presented = presented_keys(request.headers)
    if not keys:
        return tenant_of(presented)
    if valid := {each for each in presented for key in keys if secrets.compare_digest(each, key)}:
        return tenant_of(valid)
    message = "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
    raise ApiError(message, status=401, code="invalid_api_key")
