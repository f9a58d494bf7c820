"""Processes for compiles that might crash, hang or eat memory. A constraint that kills one is refused."""

import contextlib
import importlib
import os
import queue
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from formwork.grammar.errors import ConstraintRefused

Result = TypeVar("Result")

PROCESSES = 2
CPU_SECONDS = 4
"""For one job. The server repeats part of a job that passes, so a compile can take up to twice this."""
WALL_SECONDS = 30
"""For a job on a machine so busy that it gets little of a core."""
START_SECONDS = 120
MEMORY_BYTES = 768 << 20
STACK_BYTES = 4 << 20
"""Less than a thread has in the server, so that whatever recursion passes here passes there."""

_ADVICE = "Make it smaller, or nest and repeat less."


class Workers:
    """A process starts with its first job, and again after it was killed."""

    def __init__(self) -> None:
        self._all = [_Worker() for _ in range(PROCESSES)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._all:
            self._idle.put(worker)

    def call(self, function: Callable[..., Result], *arguments: Any, preload: str = "llguidance") -> Result:
        """Run a module-level function in a worker. Importing `preload` is outside the job's limits."""
        worker = self._idle.get()
        try:
            return worker.call(function, arguments, preload)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.close()


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def call(self, function: Callable[..., Result], arguments: tuple[Any, ...], preload: str) -> Result:
        if self._process is None or self._process.poll() is not None:
            self._start()
        try:
            self._pipe.send((preload, function, arguments))
            self._receive(START_SECONDS)
        except (OSError, EOFError) as error:
            self._kill()
            raise RuntimeError("The process that compiles constraints did not start.") from error
        try:
            result, failure = self._receive(WALL_SECONDS)
        except (OSError, EOFError) as error:
            status = self._kill()
            if isinstance(error, TimeoutError) or status == -signal.SIGPROF:
                problem = f"takes more than {CPU_SECONDS} seconds"
            else:
                problem = "takes too much memory or stack"
            raise ConstraintRefused(f"The constraint {problem} to compile. {_ADVICE}", "") from None
        if failure:
            raise failure
        return result

    def close(self) -> None:
        self._closed = True
        self._kill()

    def _start(self) -> None:
        if self._closed:
            raise RuntimeError("The compiler is closed.")
        ours, theirs = socket.socketpair()
        # -P keeps the current folder, which may have a formwork.py of its own, off the path.
        root = str(Path(__file__).parents[3])
        program = f"import sys; sys.path.append({root!r}); from {__name__} import serve; serve()"
        quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | quiet,
                start_new_session=True,
            )
        self._pipe = Connection(ours.detach())

    def _receive(self, seconds: float) -> Any:
        if not self._pipe.poll(seconds):
            raise TimeoutError
        return self._pipe.recv()

    def _kill(self) -> int | None:
        if self._process is None:
            return None
        self._process.kill()
        return self._process.wait()


def serve() -> None:
    """The worker's loop. It ends when the server's end of the pipe closes."""
    pipe = Connection(0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    while True:
        try:
            _limit_memory(None)
            preload, function, arguments = pipe.recv()
        except (EOFError, OSError):
            return
        importlib.import_module(preload)
        pipe.send("started")
        _limit_memory(MEMORY_BYTES)
        job = threading.Thread(target=_run, args=(pipe, function, arguments))
        job.start()
        job.join()


def _run(pipe: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    # The timer's signal has no handler, so it ends the process even in the middle of native code.
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    outcome: tuple[Any, Exception | None]
    try:
        outcome = function(*arguments), None
    except (MemoryError, RecursionError):
        os._exit(1)
    except BaseException as error:  # A panic in Rust is no Exception.
        outcome = None, error if isinstance(error, Exception) else RuntimeError(str(error))
    signal.setitimer(signal.ITIMER_PROF, 0)
    pipe.send(outcome)


def _limit_memory(extra: int | None) -> None:
    """Cap the address space at `extra` bytes beyond its present size, on systems that have /proc."""
    with contextlib.suppress(FileNotFoundError):
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        soft = hard if extra is None or 0 <= hard < size + extra else size + extra
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
