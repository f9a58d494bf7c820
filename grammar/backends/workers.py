"""Processes for compiles that might crash, hang or eat memory. A constraint that kills one is refused."""

import queue
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.worker import JobKilled, Limits, Worker, pack

Result = TypeVar("Result")

PROCESSES = {8 << 10: 2, 128 << 10: 1, sys.maxsize: 2}
"""The number of compile worker processes for each class of job size, by its limit in bytes.

A job waits only behind its own class.
"""
CPU_SECONDS = 4
"""The processor time of one compile job. The server repeats part of it, so a compile can take twice this."""
WALL_SECONDS = 30
"""The wall-clock limit of one compile job, for a machine so busy that the job gets little of a core."""
MEMORY_BYTES = 768 << 20

_ADVICE = "Make it smaller, or nest and repeat less."


def size_class(size: int) -> int:
    return next(limit for limit in PROCESSES if size <= limit)


class Workers:
    """The pool of processes that run risky compiles.

    A process starts with its first job, and again after it was killed.
    """

    def __init__(self) -> None:
        self._all: list[Worker] = []
        self._idle = {limit: queue.LifoQueue[Worker]() for limit in PROCESSES}
        for limit, count in PROCESSES.items():
            for _ in range(count):
                self._all.append(Worker("compiles constraints"))
                self._idle[limit].put(self._all[-1])

    def call(self, function: Callable[..., Result], *arguments: Any, preload: str = "llguidance") -> Result:
        """Runs a function in a compile worker process. Importing `preload` is outside its limits."""
        job = pack(function, arguments, preload, Limits(CPU_SECONDS, WALL_SECONDS, MEMORY_BYTES))
        idle = self._idle[size_class(len(job))]
        worker = idle.get()
        try:
            return cast(Result, worker.call(job))
        except JobKilled as killed:
            problem = f"more than {CPU_SECONDS} seconds" if killed.timed_out else "too much memory or stack"
            raise ConstraintRefused(f"The constraint takes {problem} to compile. {_ADVICE}", "") from None
        finally:
            idle.put(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.close()
