"""Sending a workload to a server, with a fixed number of requests in flight."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx

from formwork.server.bench.report import Reply, Report, score
from formwork.server.bench.workload import BenchError, Case
from formwork.server.clientside import http_client, server_root, strict_format

STRUCTURED_TOKENS = 512
FREE_TOKENS = 64
_TIMEOUT_SECONDS = 600
_UNEXPECTED_SHAPE = (ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class BenchOptions:
    concurrency: int = 1
    model: str | None = None
    """The model name that the benchmark's requests give. By default, the first that the server lists."""
    api_key: str | None = None
    temperature: float = 0
    stream: bool = False
    keep_alive: bool = True
    extra: dict[str, Any] = field(default_factory=dict)
    """Fields that are added to every request, or replace its own."""


async def measure(
    url: str, cases: Sequence[Case], options: BenchOptions, on_reply: Callable[[], None] = lambda: None
) -> Report:
    async with _client(url, options) as client:
        if not options.keep_alive:
            client.headers["Connection"] = "close"
        model = options.model or await _first_model(client)

        # Not one of the cases, so that it leaves nothing in a cache for them.
        warm_up = Case(
            messages=[{"role": "user", "content": "Is snow cold?"}],
            schema=None if cases[0].json_schema is None else {"type": "boolean"},
        )
        warm_up_reply = await _ask(client, _body(warm_up, model, options))

        bodies = enumerate([_body(case, model, options) for case in cases])
        replies: dict[int, Reply] = {}

        async def work() -> None:
            for index, body in bodies:
                replies[index] = await _ask(client, body)
                on_reply()

        started = time.perf_counter()
        await asyncio.gather(*(work() for _ in range(min(options.concurrency, len(cases)))))
        seconds = time.perf_counter() - started

    # Some servers take only an object schema, so a refused warm-up alone proves nothing.
    if warm_up_reply.error and all(reply.error for reply in replies.values()):
        raise BenchError(f"{url} answered no request: {replies[0].error}")
    in_order = [replies[index] for index in range(len(cases))]
    return score(cases, in_order, model=model, concurrency=options.concurrency, seconds=seconds)


def _client(url: str, options: BenchOptions) -> httpx.AsyncClient:
    try:
        return http_client(f"{server_root(url)}/v1", options.api_key, _TIMEOUT_SECONDS)
    except (httpx.InvalidURL, UnicodeEncodeError) as error:
        raise BenchError(f"the URL or the API key can't be sent: {error}") from None


async def _first_model(client: httpx.AsyncClient) -> str:
    place = f"{client.base_url}models"
    try:
        response = await client.get("models")
        if not response.is_success:
            raise BenchError(f"{place} answered {_refusal(response)}")
        return str(response.json()["data"][0]["id"])
    except httpx.HTTPError as error:
        raise BenchError(f"can't reach {place}: {_describe(error)}") from None
    except _UNEXPECTED_SHAPE:
        raise BenchError(f"{place} lists no model: name one with --model") from None


def _body(case: Case, model: str, options: BenchOptions) -> dict[str, Any]:
    body = {"model": model, "messages": case.messages, "temperature": options.temperature}
    body["max_tokens"] = FREE_TOKENS if case.json_schema is None else STRUCTURED_TOKENS
    if case.json_schema is not None:
        body["response_format"] = strict_format("record", case.json_schema)
    if options.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body | options.extra


async def _ask(client: httpx.AsyncClient, body: dict[str, Any]) -> Reply:
    reply = Reply()
    started = time.perf_counter()
    try:
        async with client.stream("POST", "chat/completions", json=body) as response:
            if not response.is_success:
                await response.aread()
                reply.error = _refusal(response)
            elif body.get("stream"):
                await _read_stream(response, reply, started)
            else:
                _take(json.loads(await response.aread()), "message", reply)
    except httpx.HTTPError as error:
        reply.error = _describe(error)
    except _UNEXPECTED_SHAPE:
        reply.error = "not a chat completion"
    if reply.error is None and reply.finish_reason is None:
        reply.error = "ended without a finish_reason"
    # ik_llama.cpp's streams say "stop" at the token limit too.
    if reply.tokens is not None and reply.tokens == body["max_tokens"]:
        reply.finish_reason = "length"
    reply.seconds = time.perf_counter() - started
    return reply


async def _read_stream(response: httpx.Response, reply: Reply, started: float) -> None:
    # Not `aiter_lines`, which also splits at U+2028 and others that JSON strings may hold.
    pending = b""
    async for received in response.aiter_bytes():
        *lines, pending = (pending + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                _take(json.loads(data), "delta", reply)
        if reply.text and reply.first_token_seconds is None:
            reply.first_token_seconds = time.perf_counter() - started


def _take(payload: dict[str, Any], message_key: str, reply: Reply) -> None:
    """Fold a whole completion, or one chunk of a streamed one, into the reply."""
    if payload.get("error"):
        reply.error = _message(payload["error"])
        return
    for choice in payload.get("choices") or []:
        if not choice.get("index"):
            reply.text += (choice.get(message_key) or {}).get("content") or ""
            reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
    if usage := payload.get("usage"):
        reply.tokens = usage.get("completion_tokens")
        reply.forward_passes = (usage.get("completion_tokens_details") or {}).get("forward_passes")


def _refusal(response: httpx.Response) -> str:
    try:
        reason = _message(response.json()["error"])
    except _UNEXPECTED_SHAPE:
        reason = response.reason_phrase
    return f"HTTP {response.status_code}: {reason}"


def _message(error: Any) -> str:
    return str(error.get("message") if isinstance(error, dict) else error)[:200]


def _describe(error: httpx.HTTPError) -> str:
    return str(error) or type(error).__name__
