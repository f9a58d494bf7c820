"""Middleware that gives each HTTP request an id and a log line, and counts it in the metrics."""

import logging
import re
import secrets
import time
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from formwork.server.observability.logs import logger, request_fields
from formwork.server.observability.metrics import Metrics

_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_ID_HEADERS = (
    ("", b"x-request-id"),
    ("/v1/messages", b"request-id"),
    ("/v1/systemone", b"x-typesafe-request-id"),
)
"""The response header that holds the request id, for each route's SDK."""
_POLLED_ROUTES = ("/health", "/metrics")
_CLIENT_LEFT = 499
"""nginx's status for a request that got no reply."""


class AccessLog:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        offered = Headers(scope=scope).get("x-request-id", "")
        request_id = offered if _USABLE_ID.fullmatch(offered) else f"req_{secrets.token_hex(12)}"
        line: dict[str, Any] = {"request_id": request_id, "method": scope["method"], "status": _CLIENT_LEFT}
        outer = request_fields.set(line)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                line["status"] = message["status"]
                names = [name for prefix, name in _ID_HEADERS if scope["path"].startswith(prefix)]
                message["headers"] = [*message["headers"], *((name, request_id.encode()) for name in names)]
            await send(message)

        try:
            return await self._app(scope, receive, send_with_id)
        except Exception:
            line["status"] = 500
            raise
        finally:
            request_fields.reset(outer)
            # The route's pattern and never the path, which is the client's text.
            route = getattr(scope.get("route"), "path", "other")
            line.update(route=route, seconds=round(time.perf_counter() - started, 4))
            self._metrics.http_requests.labels(route, line["status"]).inc()
            level = logging.DEBUG if route in _POLLED_ROUTES else logging.INFO
            logger.log(level, "request", extra={"fields": line})
