"""Runs the real command for as long as a benchmark needs it, and reads its metrics."""

import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMWORK = Path(sys.executable).with_name("formwork")
START_SECONDS = 280
STOP_SECONDS = 60
PORTS = range(20000, 32768)
"""The ports for test servers: between Ray's worker ports and the ephemeral ones."""


class NotStarted(RuntimeError):
    """A server ended, or was not healthy in time."""


@dataclass(frozen=True)
class Launched:
    url: str
    process: psutil.Popen

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def resident_megabytes(self) -> float:
        total = 0
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total / 2**20

    def peak_megabytes(self) -> float:
        """Returns the sum of the server's processes' peak resident memory, mapped files included."""
        pages = (Path(f"/proc/{process.pid}/status").read_text() for process in self.family())
        return sum(int(page.partition("VmHWM:")[2].split()[0]) for page in pages) * 1024 / 1e6

    def samples(self) -> list[Sample]:
        page = httpx.get(f"{self.url}/metrics", timeout=30).raise_for_status().text
        return [sample for family in text_string_to_metric_families(page) for sample in family.samples]

    def metric(self, name: str) -> float:
        """Returns one of the server's metrics, summed over its labels."""
        values = [sample.value for sample in self.samples() if sample.name == f"formwork_{name}"]
        if not values:
            raise KeyError(name)
        return sum(values)


def free_port() -> int:
    while True:
        port = secrets.choice(PORTS)
        # Without SO_REUSEADDR: not every server can bind a port whose connections still linger.
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


@contextmanager
def launch(*arguments: str, cwd: Path | None = None, program: Path = FORMWORK) -> Iterator[Launched]:
    """Starts `formwork ARGUMENTS` on a free loopback port, and yields it once it is healthy."""
    port = free_port()
    command = [program, *arguments, f"--port={port}", "--log-level=warning"]
    server = Launched(f"http://127.0.0.1:{port}", psutil.Popen(command, cwd=cwd, stdin=subprocess.DEVNULL))
    with running(server):
        yield server


@contextmanager
def running(server: Launched) -> Iterator[Launched]:
    """Waits until a started server is healthy. Afterwards, ends it and its workers."""
    try:
        _wait_until_healthy(server)
        yield server
    finally:
        if server.process.poll() is None:
            family = server.family()
            server.process.terminate()
            for survivor in psutil.wait_procs(family, STOP_SECONDS)[1]:
                survivor.kill()


def _wait_until_healthy(server: Launched) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{server.url}/health").is_success:
                return
        time.sleep(0.1)
    raise NotStarted("The server did not start.")
