"""A process that runs untrusted work under limits of time and memory, and can be killed."""

import contextlib
import importlib
import os
import pickle
import resource
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from formwork.grammar.interpreter import start_process

START_SECONDS = 120
STACK_BYTES = 4 << 20
"""The stack size of a worker's job. It is less than a server thread's, so what passes here passes there."""


@dataclass(frozen=True)
class Limits:
    """The time and memory that one job in a worker process may use."""

    cpu_seconds: float
    wall_seconds: float
    memory_bytes: int


class JobKilled(Exception):
    """Raised when a worker process's job runs out of time, memory or stack, or crashes."""

    def __init__(self, timed_out: bool) -> None:
        self.timed_out = timed_out


def pack(function: Callable[..., Any], arguments: tuple[Any, ...], preload: str, limits: Limits) -> bytes:
    """Serializes a call to a module-level function as a job. Importing `preload` is outside its limits."""
    return pickle.dumps((preload, limits, function, arguments))


class Worker:
    """A worker process that runs one job at a time. It starts with its first job, and again after a kill."""

    def __init__(self, purpose: str) -> None:
        """Creates an idle worker. `purpose` completes "The process that ..." in error messages."""
        self._purpose = purpose
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def call(self, job: bytes) -> Any:
        """Runs a job from `pack` in the worker process, and returns its result.

        Raises what the job raised, or `JobKilled`.
        """
        if self._process is None or self._process.poll() is not None:
            self._kill()
            self._start()
        try:
            self._socket.settimeout(START_SECONDS)
            self._socket.sendall(job)
            wall_seconds = self._receive(START_SECONDS)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self._kill()
            raise RuntimeError(f"The process that {self._purpose} did not start.") from error
        try:
            result, failure = self._receive(wall_seconds)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            status = self._kill()
            raise JobKilled(isinstance(error, TimeoutError) or status == -signal.SIGPROF) from None
        if failure:
            raise failure
        return result

    def interrupt(self) -> None:
        """Kills the worker process from another thread. The `call` that waits for it then fails."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        self._closed = True
        self._kill()

    def _start(self) -> None:
        if self._closed:
            raise RuntimeError(f"The process that {self._purpose} is closed.")
        ours, theirs = socket.socketpair()
        quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        self._socket, self._replies = ours, ours.makefile("rb")
        with theirs:
            self._process = start_process(
                serve, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=os.environ | quiet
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
    """The main loop of a worker process. It runs jobs until the server's end of the pipe closes."""
    pipe = socket.socket(fileno=0)
    jobs = pipe.makefile("rb")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    while True:
        try:
            _limit_memory(None)
            preload, limits, function, arguments = pickle.load(jobs)
        except (EOFError, OSError, pickle.UnpicklingError):
            return
        importlib.import_module(preload)
        pipe.sendall(pickle.dumps(limits.wall_seconds))
        _limit_memory(limits.memory_bytes)
        job = threading.Thread(target=_run, args=(pipe, function, arguments, limits.cpu_seconds))
        job.start()
        job.join()


def _run(
    pipe: socket.socket, function: Callable[..., Any], arguments: tuple[Any, ...], seconds: float
) -> None:
    # The timer's signal has no handler, so it ends the process even in the middle of native code.
    signal.setitimer(signal.ITIMER_PROF, seconds)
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
