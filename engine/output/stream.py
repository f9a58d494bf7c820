"""One request's events, on their way to its one consumer."""

import asyncio
from collections.abc import AsyncIterator, Callable

from formwork.engine.events import Event, Finish


class Stream:
    """It buffers at most a reply for each choice, and counts as load until it is read out or closed."""

    def __init__(self, choices: int, on_close: Callable[["Stream"], None]) -> None:
        self.choices = choices
        self._on_close = on_close
        self._queue: asyncio.Queue[Event | Exception | None] = asyncio.Queue()
        self._claimed = False
        self.closed = False

    def __aiter__(self) -> AsyncIterator[Event]:
        if self._claimed:
            raise RuntimeError("A stream has one consumer, and this one is taken.")
        self._claimed = True
        return self._events()

    def put(self, item: Event | Exception) -> None:
        if not self.closed:
            self._queue.put_nowait(item)

    def close(self) -> None:
        """Drop whatever of the request still runs."""
        if not self.closed:
            self.closed = True
            self._queue.put_nowait(None)
            self._on_close(self)

    async def _events(self) -> AsyncIterator[Event]:
        unfinished = self.choices
        try:
            while unfinished and (item := await self._queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                unfinished -= isinstance(item, Finish)
                yield item
        finally:
            self.close()
