"""Reads files in worker processes, so that one which hangs, crashes or eats memory harms no other."""

import asyncio
import contextlib
from pathlib import PurePath
from typing import cast

from formwork.grammar.worker import JobKilled, Limits, Worker, pack
from formwork.server.documents.content import Content, DocumentError
from formwork.server.documents.kinds import KINDS
from formwork.server.documents.options import FILE_BYTES, MEMORY_BYTES, ReadOptions

_FORMATS = "formwork.server.documents.formats"
_BUSY_FACTOR = 4
"""A worker that reads a file is killed once its wall-clock time is this many times its limit of CPU time."""

SUFFIXES = tuple(KINDS)
"""The extensions of the files that can be read."""


class Reader:
    """Reads files in a few worker processes, each of which starts when it is first needed."""

    def __init__(self, processes: int = 2) -> None:
        self._workers = [Worker("reads documents") for _ in range(processes)]
        self._idle = list(self._workers)
        self._places = asyncio.Semaphore(processes)

    async def read(self, name: str, data: bytes, options: ReadOptions) -> Content:
        """Reads a file in a worker process, and returns its content.

        `name` gives its extension. Cancelling the call kills the work.

        Raises `DocumentError` if nothing of the file can be read.
        """
        if len(data) > FILE_BYTES:
            raise DocumentError(f"It is larger than the limit of {FILE_BYTES >> 20} MiB.")
        limits = Limits(options.seconds, _BUSY_FACTOR * options.seconds, MEMORY_BYTES)
        async with self._places:
            # The last one used has its libraries loaded.
            worker = self._idle.pop()
            try:
                job = pack(_read, (PurePath(name).name, data, options), _FORMATS, limits)
                return cast(Content, await _call(worker, job))
            except JobKilled as killed:
                if killed.timed_out:
                    problem = f"takes more than the limit of {options.seconds} seconds to read"
                else:
                    problem = f"is damaged, or takes more than {MEMORY_BYTES >> 30} GiB of memory to read"
                raise DocumentError(f"It {problem}.") from None
            finally:
                self._idle.append(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


async def _call(worker: Worker, job: bytes) -> object:
    call = asyncio.ensure_future(asyncio.to_thread(worker.call, job))
    try:
        return await asyncio.shield(call)
    except asyncio.CancelledError:
        # The worker is free only once its thread is. The process may not have started at the first try.
        while not call.done():
            worker.interrupt()
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([call], timeout=0.05)
        call.exception()
        raise


def _read(name: str, data: bytes, options: ReadOptions) -> Content:
    # Only a worker imports the formats' libraries.
    from formwork.server.documents.formats import read_file

    return read_file(name, data, options)
