"""One request's life on the wire: read its body, write its reply, and stop when the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import zstandard
from fastapi.sse import EventSourceResponse, format_sse_event
from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from formwork.server import limits
from formwork.server.api.anthropic.shapes import error_body
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.generation import Generation
from formwork.server.observability.logs import note

Respond = Callable[[ASGIApp], Awaitable[None]]
Handler = Callable[[bytes, Respond], Awaitable[None]]


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content, inf_nan_mode="null")


def speaks_anthropic(request: Request) -> bool:
    return request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers


def error_reply(request: Request, error: ApiError) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
    body = error_body(error) if speaks_anthropic(request) else error.body()
    return JsonReply(body, error.status, headers.get(error.status))


def error_event(request: Request, error: ApiError) -> bytes:
    """Returns the event that ends a stream with an error. It is named, or Anthropic's SDKs would skip it."""
    body = error_body(error) if speaks_anthropic(request) else {"type": "error", **error.body()}
    return _frame(body, named=not request.scope["path"].endswith("/completions"))


async def refused(request: Request, error: ApiError) -> Response:
    # Not the message, which can quote the request.
    note(error=error.code)
    return error_reply(request, error)


class EventStream(EventSourceResponse):
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self.status_code = 200
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends a reply as server-sent events. Its `Exchange` watches for the client to leave."""
        named = self._generation.translator.NAMED_EVENTS
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async with aclosing(self._generation.streamed()) as batches:
            async for events in batches:
                if events:
                    body = b"".join(_frame(event, named) for event in events)
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        await send(
            {"type": "http.response.body", "body": b"" if named else format_sse_event(data_str="[DONE]")}
        )


def _frame(event: Json, named: bool) -> bytes:
    # In ASCII, since some clients also split lines at U+2028 and U+0085.
    data = to_json(event, inf_nan_mode="null", ensure_ascii=True).decode()
    return format_sse_event(data_str=data, event=event["type"] if named else None)


class Exchange(Response):
    """An ASGI response that runs a request's handler, and cancels it when the client leaves or stalls."""

    def __init__(self, handler: Handler, log_body: bool, encoding: str = "") -> None:
        """Wraps a request's handler. `encoding` is the Content-Encoding to undo before it gets the body."""
        super().__init__()
        self._encoding = encoding
        self._handler = handler
        self._log_body = log_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = _decoded(
                await read_limited(Request(scope, receive), limits.BODY_BYTES),
                self._encoding,
                limits.BODY_BYTES,
            )
        except ClientDisconnect:
            return
        if self._log_body:
            note(body=body.decode(errors="replace"))
        gone = asyncio.ensure_future(_disconnect(receive))

        async def send_or_give_up(message: Message) -> None:
            timer = asyncio.get_running_loop().call_later(limits.STALL_SECONDS, gone.cancel)
            try:
                await send(message)
            finally:
                timer.cancel()

        work = asyncio.ensure_future(
            self._handler(body, lambda reply: reply(scope, receive, send_or_give_up))
        )
        gone.add_done_callback(lambda _: work.cancel())
        try:
            await work
        except asyncio.CancelledError:
            if not gone.done():
                raise
        finally:
            gone.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def read_limited(request: Request, limit: int) -> bytes:
    # Starlette's own limit answers in plain text, which the SDKs can't read as an error.
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        _check_size(size, limit)
    return b"".join(chunks)


def _decoded(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding != "zstd":
        message = f"The Content-Encoding `{encoding[:50]}` is not supported, only `zstd`."
        raise ApiError(message, status=415, code="unsupported_encoding")
    try:
        body = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(limit + 1)
    except zstandard.ZstdError as error:
        raise ApiError(f"The request body is not valid zstd: {error}.", code="invalid_json") from None
    _check_size(len(body), limit)
    return body


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The request body is larger than the limit of {limit} bytes."
        raise ApiError(message, status=413, code="body_too_large")
