"""The soak's small server, and the census that it gives."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.launch import Launched, free_port, running

MAX_RUNNING = 16
"""The soak server's `--max-running`: as many as a grammar keeps matchers for."""
MAX_WAITING = 8
PLACES = MAX_RUNNING + MAX_WAITING
KV_CACHE_TOKENS = 384
KEYS = ("first-key", "second-key", "third-key")
FULL = 0.9
"""The share of its bound at which a store counts as full. xgrammar's levels off at about 95%."""


@dataclass(frozen=True)
class Census:
    stores: dict[str, tuple[float, float]]
    """What each of the server's bounded stores holds, and its bound."""
    objects: dict[str, int]
    """The number of Python objects made since start-up, by type."""
    python_blocks: int
    malloc_bytes: int
    server_megabytes: float
    worker_megabytes: float

    def share(self, store: str) -> float:
        held, bound = self.stores.get(store, (0, 1))
        return held / bound

    def is_full(self, store: str) -> bool:
        return self.share(store) >= FULL


@contextmanager
def soak_server(model: str, *flags: str) -> Iterator[Launched]:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.soak.census", "serve", model, f"--port={port}"]
    command += [f"--max-running={MAX_RUNNING}", f"--max-waiting={MAX_WAITING}"]
    command += [f"--kv-cache-tokens={KV_CACHE_TOKENS}", "--log-level=warning"]
    command += [*(f"--api-key={key}" for key in KEYS), *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        psutil.Popen(command, cwd=Path(__file__).parents[2], bufsize=0, **pipes) as process,
        running(Launched(f"http://127.0.0.1:{port}", process)) as server,
    ):
        take_census(server)
        yield server


def take_census(server: Launched) -> Census:
    """Asks the soak's server, which must be idle, for a census of its memory."""
    own = server.process.memory_info().rss / 2**20
    workers = server.resident_megabytes() - own
    server.process.stdin.write(b"\n")
    counts = json.loads(server.process.stdout.readline())
    return Census(**counts, server_megabytes=own, worker_megabytes=workers)
