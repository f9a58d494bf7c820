"""An HTTP request as plain data, and how a replica plays it to its own application."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp, Message

from formwork.server.cluster.affinity import Affinity

SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")
_BUFFERED_MESSAGES = 64


@dataclass(frozen=True)
class Relayed:
    scope: dict[str, Any]
    body: bytes
    affinity: Affinity


async def play(app: ASGIApp, request: Relayed) -> AsyncGenerator[list[Message], None]:
    """Plays an HTTP request to an ASGI application, and yields its reply's messages in batches.

    Closing it ends the request.
    """
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": request.body})
    outgoing: asyncio.Queue[Message | None] = asyncio.Queue(_BUFFERED_MESSAGES)

    async def serve() -> None:
        try:
            await app(request.scope, incoming.get, outgoing.put)
        finally:
            if not task.cancelling():
                await outgoing.put(None)

    task = asyncio.create_task(serve())
    try:
        while True:
            batch = [await outgoing.get()]
            batch += [outgoing.get_nowait() for _ in range(outgoing.qsize())]
            if messages := [message for message in batch if message]:
                yield messages
            if batch[-1] is None:
                await task
                return
    finally:
        task.cancel()
