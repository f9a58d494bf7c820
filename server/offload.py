"""A thread for work that would stall the event loop, with a bounded queue."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from formwork.engine.errors import Overloaded
from formwork.server import limits

Result = TypeVar("Result")

_SMALL_BYTES = 16_384
"""Up to here, the work takes a few milliseconds: no more than waiting for a core would."""


class Lane:
    def __init__(self, name: str) -> None:
        self._name = name
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._admitted = 0

    @contextmanager
    def place(self) -> Iterator[None]:
        if self._admitted >= limits.LANE_PLACES:
            raise Overloaded(f"{self._admitted} {self._name} are waiting already. Try again shortly.")
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    async def run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._thread.submit(work))

    async def run_if_large(self, size: int, work: Callable[[], Result]) -> Result:
        """Run `work` here if its input is small, and on the thread otherwise."""
        if size <= _SMALL_BYTES:
            return work()
        with self.place():
            return await self.run(work)
