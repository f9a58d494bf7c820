"""The stream that carries one request's events from the engine to their consumer."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from formwork.engine.events import Event, Finish


class Stream:
    """The queue of one request's events.

    It buffers at most a reply for each choice, and counts as load until it is read out or closed.
    """

    def __init__(self, choices: int, on_close: Callable[["Stream"], None]) -> None:
        self.choices = choices
        self.closed = False
        self._on_close = on_close
        self._items: deque[Event | Exception] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._sink: Callable[[Event | Exception], None] | None = None
        self._claimed = False

    def __aiter__(self) -> AsyncIterator[Event]:
        self._claim()
        return self._events()

    def divert(self, sink: Callable[[Event | Exception], None]) -> None:
        """Sends the stream's events to `sink` as they come, with no task. The caller closes the stream."""
        self._claim()
        self._sink = sink
        while self._items:
            sink(self._items.popleft())

    def put(self, item: Event | Exception) -> None:
        if self.closed:
            return
        if self._sink:
            self._sink(item)
        else:
            self._items.append(item)
            self._wake()

    def close(self) -> None:
        """Closes the stream, and cancels whatever of its request still runs."""
        if not self.closed:
            self.closed = True
            self._wake()
            self._on_close(self)

    def _claim(self) -> None:
        if self._claimed:
            raise RuntimeError("A stream has one consumer, and this one is taken.")
        self._claimed = True

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def _events(self) -> AsyncIterator[Event]:
        unfinished, items, loop = self.choices, self._items, asyncio.get_running_loop()
        try:
            while unfinished and (items or not self.closed):
                if not items:
                    self._waiter = loop.create_future()
                    await self._waiter
                    continue
                item = items.popleft()
                if isinstance(item, Exception):
                    raise item
                unfinished -= isinstance(item, Finish)
                yield item
        finally:
            self.close()
