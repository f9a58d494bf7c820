"""A thread for work that would stall the event loop, with a bounded queue."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from formwork.engine.errors import Overloaded, Unavailable
from formwork.server import limits

Result = TypeVar("Result")

_SMALL_BYTES = 16_384
"""Work on an input of up to this many bytes runs on the event loop, which is cheaper than a thread."""


class WorkerThread:
    def __init__(self, name: str) -> None:
        """Creates the worker thread. `name` is a plural noun for its jobs, used in the overload message."""
        self._name = name
        self._executor = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._admitted = 0
        self._closed = False

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Reserves a place in the worker thread's queue for a `with` block, or raises `Overloaded`."""
        if self._admitted >= limits.QUEUED_JOBS:
            raise Overloaded(f"{self._admitted} {self._name} are waiting already. Try again shortly.")
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def run(self, work: Callable[[], Result]) -> Result:
        if self._closed:
            raise Unavailable("The server has shut down.")
        return await asyncio.wrap_future(self._executor.submit(work))

    async def run_if_large(self, size: int, work: Callable[[], Result]) -> Result:
        """Runs `work` on the event loop if its input is small, and on the worker thread otherwise."""
        if size <= _SMALL_BYTES:
            return work()
        with self.admit():
            return await self.run(work)

    def close(self) -> None:
        """Cancels the queued jobs, and ends the worker thread once the running job is done."""
        self._closed = True
        self._executor.shutdown(cancel_futures=True)
