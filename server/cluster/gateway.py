"""The cluster's gateway, which routes each request by its body, as Serve's own proxy can't."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Counter
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope, Send

from formwork.server.body import parse_request
from formwork.server.cluster.affinity import STORED_ID, Affinity, cache_keys, find_owner
from formwork.server.cluster.connection import keep_replica_on_loopback
from formwork.server.cluster.metrics import join_metrics
from formwork.server.cluster.relay import SCOPE_KEYS, Relayed
from formwork.server.errors import ApiError
from formwork.server.http.exchange import Exchange, JsonReply, error_event, refused
from formwork.server.tenants import presented_keys, tenant_of

POLL_SECONDS = 4
LARGE_BODY_BYTES = 65536
_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


class Gateway:
    def __init__(self, replicas: DeploymentHandle, affinity: bool) -> None:
        keep_replica_on_loopback()
        self._replicas = replicas
        self._respond = replicas.options(method_name="respond", stream=True)
        self._use_affinity = affinity
        self._failures = Counter("formwork_request_failure", "Requests that failed.", ["code"], registry=None)
        for code in ("overloaded", "replica_lost"):
            self._failures.labels(code)

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers={ApiError: refused})
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._metrics)
        app.add_route("/{path:path}", self._forward, _METHODS)
        return app

    async def _health(self, request: Request) -> Response:
        if not (healthy := await self._ask_all("check_health")):
            raise ApiError("No replica can serve.", status=503, code="unavailable")
        return JsonReply({"status": "ok", "replicas": len(healthy)})

    async def _metrics(self, request: Request) -> Response:
        metrics = {**dict(await self._ask_all("metrics")), "gateway": self._failures.collect()}
        return Response(join_metrics(metrics), media_type=CONTENT_TYPE_LATEST)

    async def _ask_all(self, method: str) -> list[Any]:
        """Calls a method on every replica, and returns the answers of those that give one."""
        try:
            call = self._replicas.broadcast(method)
            answers = await call.results_async(timeout_s=POLL_SECONDS, return_exceptions=True)
        except (RayServeException, TimeoutError):
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def _forward(self, request: Request) -> Response:
        return Exchange(lambda body, reply: reply(partial(self._relay, body)), log_body=False)

    async def _relay(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        find = partial(self._affinity, scope["path"], body, tenant_of(presented_keys(Request(scope).headers)))
        affinity = await asyncio.to_thread(find) if len(body) > LARGE_BODY_BYTES else find()
        call = self._respond.remote(Relayed({key: scope[key] for key in SCOPE_KEYS}, body, affinity))
        last = None
        try:
            async for messages in call:
                for last in messages:
                    if last["type"] == "http.response.start":
                        # Serve's proxy adds the same id.
                        last["headers"] = [pair for pair in last["headers"] if pair[0] != b"x-request-id"]
                    await send(last)
        except (RayError, RayServeException) as failure:
            if last and last["type"] == "http.response.body" and not last.get("more_body"):
                return
            error = _explain(failure)
            self._failures.labels(error.code).inc()
            if last is None:
                raise error from failure
            await send({"type": "http.response.body", "body": error_event(Request(scope), error)})
        except BaseException:
            call.cancel()
            raise

    def _affinity(self, path: str, body: bytes, tenant: str) -> Affinity:
        if stored := STORED_ID.fullmatch(path.removeprefix("/v1/responses/")):
            return Affinity(stored[1])
        # Whichever replica gets a malformed body says what is wrong with it.
        with suppress(ApiError):
            if isinstance(fields := parse_request(body), dict):
                return Affinity(find_owner(fields), cache_keys(fields, tenant) if self._use_affinity else {})
        return Affinity()


def _explain(failure: Exception) -> ApiError:
    if isinstance(failure, BackPressureError):
        return ApiError("Every replica's queue is full. Try again shortly.", status=429, code="overloaded")
    return ApiError(
        "The replica that had this request was lost. Send it again.", status=503, code="replica_lost"
    )
