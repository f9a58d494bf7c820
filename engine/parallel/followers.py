"""Starts and watches the processes of the tensor-parallel ranks after rank 0. When one ends, all do."""

import os
import pickle
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from formwork.engine.parallel import follower
from formwork.engine.parallel.follower import Assignment, Failure
from formwork.grammar.interpreter import start_process

NOTICE_SECONDS = 2
"""How long to wait after a collective fails, to see which tensor-parallel process has died."""


class RankFailed(Exception):
    pass


class Followers:
    def __init__(self, assignments: Sequence[Assignment], threads: int) -> None:
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._failure: str | None = None
        self._listeners: list[Callable[[str], None]] = []
        self._answers = SimpleQueue[Any]()
        started = [_start(threads) for _ in assignments]
        self._processes, self._pipes = zip(*started, strict=True)
        for assignment, (process, pipe) in zip(assignments, started, strict=True):
            pipe.send(assignment)
            watched = (assignment.rank.number, process, pipe)
            threading.Thread(target=self._watch, args=watched, name="formwork-rank", daemon=True).start()

    def on_failure(self, listener: Callable[[str], None]) -> None:
        """Registers a listener for a rank's failure.

        Listeners are called from another thread, the latest first.
        """
        with self._lock:
            self._listeners.append(listener)
        if self._failure:
            listener(self._failure)

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for pipe in self._pipes:
            pipe.send_bytes(data)

    def answers(self) -> list[Any]:
        """Waits for the next answer of each follower rank, and returns them in no order."""
        answers: list[Any] = []
        while len(answers) < len(self._processes):
            answers.append(self._answers.get())
            if self._failure:
                raise RankFailed(self._failure)
        return answers

    def cause_of_error(self) -> str | None:
        """Returns the failure of another tensor-parallel rank that caused an error on rank 0, if any."""
        self._ended.wait(NOTICE_SECONDS)
        return self._failure

    def fail(self, reason: str) -> None:
        with self._lock:
            if self._failure or self._ended.is_set():
                return
            self._failure = reason
            listeners = self._listeners[::-1]
        self._answers.put(None)
        for listener in listeners:
            listener(reason)
        self.close()

    def close(self) -> None:
        self._ended.set()
        for process in self._processes:
            process.kill()  # A follower has nothing to save.
        for process in self._processes:
            process.wait()

    def _watch(self, number: int, process: subprocess.Popen[bytes], pipe: Connection) -> None:
        message = None
        with suppress(EOFError, OSError):
            while not isinstance(message := pipe.recv(), Failure):
                self._answers.put(message)
        reason, refused = message if isinstance(message, Failure) else (_describe(process.wait()), False)
        self.fail(reason if refused else f"Tensor-parallel rank {number} died ({reason}).")


def _describe(status: int) -> str:
    return (signal.strsignal(-status) if status < 0 else None) or f"exit status {status}"


def _start(threads: int) -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    with theirs:
        process = start_process(follower.main, stdin=theirs.fileno(), env=environment)
    return process, ours
