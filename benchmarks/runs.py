"""One server's run of a workload, and the file that keeps runs so that a benchmark can be resumed."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from benchmarks.launch import Launched
from formwork.server.bench.client import BenchOptions, measure
from formwork.server.bench.report import Report
from formwork.server.bench.workload import Case

SAME_PROMPTS = {"show_schema": False}
"""The request fields that keep Formwork from adding the schema to the prompt, as the peers don't."""


@dataclass(frozen=True)
class Run:
    report: Report
    peak_megabytes: float
    start_seconds: float
    is_resumed: bool = False


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def run(server: AbstractContextManager[Launched], cases: list[Case], clients: int, busy: bool) -> Run:
    before = time.perf_counter()
    with server as started:
        start_seconds = time.perf_counter() - before
        with busy_process() if busy else nullcontext():
            # The fork closes a connection after a stream, and would lose a request that is already on it.
            options = BenchOptions(concurrency=clients, stream=True, keep_alive=False, extra=SAME_PROMPTS)
            report = asyncio.run(measure(started.url, cases, options))
        return Run(report, started.peak_megabytes(), start_seconds)


_LINE = TypeAdapter(tuple[dict[str, Any], Run])


class Journal:
    """Makes each run once. With a `path`, a run is a line there as soon as it ends."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._runs: dict[str, Run] = {}
        for number, line in enumerate(path.read_bytes().splitlines() if path and path.exists() else [], 1):
            try:
                conditions, result = _LINE.validate_json(line)
            except ValidationError:
                raise SystemExit(
                    f"{path}, line {number} is not a run. Delete it, or name another file."
                ) from None
            self._runs[json.dumps(conditions)] = replace(result, is_resumed=True)
        if path:
            path.touch()

    def once(self, conditions: dict[str, Any], make: Callable[[], Run]) -> Run:
        """Makes a run unless the journal has it. `conditions` are all that its result depends on."""
        key = json.dumps(conditions)
        if key not in self._runs:
            self._runs[key] = make()
            if self._path:
                with self._path.open("ab") as file:
                    file.write(_LINE.dump_json((conditions, self._runs[key])) + b"\n")
        return self._runs[key]
