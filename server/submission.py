"""Runs the engine requests that one API request needs, a few at a time."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from formwork.engine.errors import Overloaded
from formwork.engine.events import Event
from formwork.engine.output.stream import Stream
from formwork.engine.request import Request

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront

_RETRY_SECONDS = 0.05


class Submission:
    """Submits the engine requests of one API request, and merges their events.

    Only the first can be refused for a full queue: the others wait for room. The events come request by
    request, and the choices of all requests are numbered consecutively.
    """

    def __init__(self, engine: "EngineFront", requests: Iterable[Request], first_alone: bool = False) -> None:
        """Prepares to submit one API request's engine requests.

        With `first_alone`, the others start once the first has put their shared prefix in the cache.
        """
        self._engine = engine
        self._requests = iter(requests)
        self._next = next(self._requests, None)
        self._streams: deque[Stream] = deque()
        self._first_alone = first_alone
        # Half of the batch is left to other clients.
        self._window = max(1, engine.options.max_running // 2)

    async def start(self) -> None:
        await self._submit_next()
        if not self._first_alone:
            await self._fill_window()

    async def __aiter__(self) -> AsyncIterator[Event]:
        first_choice = 0
        while self._streams:
            async for event in self._streams[0]:
                yield replace(event, choice=first_choice + event.choice) if first_choice else event
            first_choice += self._streams.popleft().choices
            await self._fill_window()

    def close(self) -> None:
        """Cancels the engine requests that are still running."""
        self._next = None
        for stream in self._streams:
            stream.close()

    async def _submit_next(self) -> None:
        if self._next:
            self._streams.append(await self._engine.submit(self._next))
            self._next = next(self._requests, None)

    async def _fill_window(self) -> None:
        while self._next and sum(stream.choices for stream in self._streams) < self._window:
            try:
                await self._submit_next()
            except Overloaded:
                if self._streams:
                    return
                await asyncio.sleep(_RETRY_SECONDS)
