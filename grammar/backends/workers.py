"""Processes for compiles that might crash, hang or eat memory. A constraint that kills one is refused."""

import contextlib
import importlib
import os
import pickle
import queue
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from formwork.grammar.errors import ConstraintRefused

Result = TypeVar("Result")

PROCESSES = {8 << 10: 2, 128 << 10: 1, sys.maxsize: 2}
"""For jobs of up to so many bytes. A job waits only behind others of its own size."""
CPU_SECONDS = 4
"""For one job. The server repeats part of a job that passes, so a compile can take up to twice this."""
WALL_SECONDS = 30
"""For a job on a machine so busy that it gets little of a core."""
START_SECONDS = 120
MEMORY_BYTES = 768 << 20
STACK_BYTES = 4 << 20
"""Less than a thread has in the server, so that whatever recursion passes here passes there."""

_ADVICE = "Make it smaller, or nest and repeat less."


def size_class(size: int) -> int:
    return next(limit for limit in PROCESSES if size <= limit)


class Workers:
    """A process starts with its first job, and again after it was killed."""

    def __init__(self) -> None:
        self._all: list[_Worker] = []
        self._idle = {limit: queue.LifoQueue[_Worker]() for limit in PROCESSES}
        for limit, count in PROCESSES.items():
            for _ in range(count):
                self._all.append(_Worker())
                self._idle[limit].put(self._all[-1])

    def call(self, function: Callable[..., Result], *arguments: Any, preload: str = "llguidance") -> Result:
        """Run a module-level function in a worker. Importing `preload` is outside the job's limits."""
        job = pickle.dumps((preload, function, arguments))
        idle = self._idle[size_class(len(job))]
        worker = idle.get()
        try:
            return cast(Result, worker.call(job))
        finally:
            idle.put(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.close()


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def call(self, job: bytes) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._kill()
            self._start()
        try:
            self._socket.settimeout(START_SECONDS)
            self._socket.sendall(job)
            self._receive(START_SECONDS)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self._kill()
            raise RuntimeError("The process that compiles constraints did not start.") from error
        try:
            result, failure = self._receive(WALL_SECONDS)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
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
        self._socket, self._replies = ours, ours.makefile("rb")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | quiet,
                start_new_session=True,
            )

    def _receive(self, seconds: float) -> Any:
        self._socket.settimeout(seconds)
        # Reading from the socket frees the GIL between the frames of a large result.
        return pickle.load(self._replies)

    def _kill(self) -> int | None:
        if self._process is None:
            return None
        self._process.kill()
        status = self._process.wait()
        self._replies.close()
        self._socket.close()
        return status


def serve() -> None:
    """The worker's loop. It ends when the server's end of the pipe closes."""
    pipe = socket.socket(fileno=0)
    jobs = pipe.makefile("rb")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    while True:
        try:
            _limit_memory(None)
            preload, function, arguments = pickle.load(jobs)
        except (EOFError, OSError, pickle.UnpicklingError):
            return
        importlib.import_module(preload)
        pipe.sendall(pickle.dumps("started"))
        _limit_memory(MEMORY_BYTES)
        job = threading.Thread(target=_run, args=(pipe, function, arguments))
        job.start()
        job.join()


def _run(pipe: socket.socket, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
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
    pipe.sendall(pickle.dumps(outcome))


def _limit_memory(extra: int | None) -> None:
    """Cap the address space at `extra` bytes beyond its present size, on systems that have /proc."""
    with contextlib.suppress(FileNotFoundError):
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        soft = hard if extra is None or 0 <= hard < size + extra else size + extra
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
