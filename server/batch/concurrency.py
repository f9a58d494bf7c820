"""Keeping an engine busy from a long input, without holding that input in memory."""

import asyncio
import concurrent.futures
import json
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import Any, TypeVar

from formwork.server.errors import ApiError

Answer = Callable[[str, bytes], Awaitable[dict[str, Any]]]
"""A function that returns the reply to a route and a body, or raises `ApiError`."""
AnyFuture = TypeVar("AnyFuture", bound=asyncio.Future[Any] | concurrent.futures.Future[Any])

_RETRY_SECONDS = 0.25


async def answer_patiently(answer: Answer, route: str, body: dict[str, Any]) -> dict[str, Any]:
    """Gets a request's reply, and waits and retries for as long as the engine's queue is full."""
    raw = json.dumps(body).encode()
    while True:
        try:
            return await answer(route, raw)
        except ApiError as refusal:
            if refusal.status != 429:
                raise
        await asyncio.sleep(_RETRY_SECONDS)


def in_order(futures: Iterable[AnyFuture], ahead: int) -> Generator[AnyFuture, None, None]:
    """Starts up to `ahead` futures of a lazy iterable before the caller waits for the first.

    Closing the generator cancels those that are left.
    """
    started: deque[AnyFuture] = deque()
    try:
        for future in futures:
            started.append(future)
            while started and (len(started) >= ahead or started[0].done()):
                yield started[0]
                started.popleft()
        while started:
            yield started[0]
            started.popleft()
    finally:
        for future in started:
            # Reading a finished one's exception keeps asyncio from logging it as lost.
            if not future.cancel() and not future.cancelled():
                future.exception()
