"""Formwork and llama.cpp in turn, on the same GGUF file, prompts and threads, each from a fresh start."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple
from unittest.mock import patch

import typer

from benchmarks.launch import Launched, launch
from benchmarks.llama_cpp import SETTINGS, instruction_sets, launch_peer
from formwork.server.bench.builtin import builtin_workload
from formwork.server.bench.client import BenchOptions, measure
from formwork.server.bench.report import Report
from formwork.server.bench.workload import Case, load_workload

HEADER = (
    "| Workload | Clients | Ratio | Documents/s | Peer's setting | Valid | F1 | Tokens a document "
    "| Tokens a pass | First token p50, s | Peak, MB | Start, s |\n" + "|---" * 12 + "|"
)
SAME_PROMPTS = {"show_schema": False}
"""Formwork would otherwise add the schema to the prompt, which the peer doesn't."""


class Run(NamedTuple):
    report: Report
    peak_megabytes: float
    start_seconds: float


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
            options = BenchOptions(concurrency=clients, stream=True, extra=SAME_PROMPTS)
            report = asyncio.run(measure(started.url, cases, options))
        return Run(report, started.peak_megabytes(), start_seconds)


def table_row(name: str, ours: Run, setting: str, peers: Run) -> str:
    def both(figure: Callable[[Run], float | None], digits: int) -> str:
        return " / ".join(
            "-" if value is None else f"{value:.{digits}f}" for value in map(figure, (ours, peers))
        )

    our_report, peer_rate = ours.report, peers.report.docs_per_s
    cells = [
        f"`{name}`",
        str(our_report.concurrency),
        f"**{our_report.docs_per_s / peer_rate:.2f}×**" if peer_rate else "-",  # noqa: RUF001
        both(lambda run: run.report.docs_per_s, 3),
        setting,
        f"{our_report.valid} / {peers.report.valid} of {our_report.requests}",
        both(lambda run: run.report.f1, 2),
        both(lambda run: run.report.tokens_per_doc, 0),
        f"{our_report.tokens_per_pass or 0:.1f}",
        both(lambda run: run.report.first_token.p50 if run.report.first_token else None, 1),
        both(lambda run: run.peak_megabytes, 0),
        both(lambda run: run.start_seconds, 1),
    ]
    return f"| {' | '.join(cells)} |"


def main(
    peer: Annotated[Path, typer.Option(exists=True, help="llama-server, compiled for this machine.")],
    gguf: Annotated[Path, typer.Option(exists=True, help="The file that both servers load.")],
    workloads: Annotated[list[Path] | None, typer.Argument(help="By default, the built-in one.")] = None,
    clients: Annotated[list[int], typer.Option()] = [1, 8],  # noqa: B006
    count: Annotated[int, typer.Option(help="Use only this many requests of a workload.")] = 16,
    setting: Annotated[list[str], typer.Option(help="The peer's best of these counts.")] = [*SETTINGS],  # noqa: B006
    busy: Annotated[bool, typer.Option(help="Keep one other process busy beside each server.")] = False,
    first_start: Annotated[bool, typer.Option(help="Also time a start with empty caches.")] = True,
    threads: int = len(os.sched_getaffinity(0)),
) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    named = {path.stem: load_workload(path) for path in workloads or []} or {
        "built-in": builtin_workload(count)
    }
    ours = partial(launch, "serve", str(gguf))
    print(f"{gguf.name}; pairs are Formwork / peer.\nPeer: {instruction_sets(peer, gguf)}")
    with empty_caches() if first_start else nullcontext():
        if first_start:
            before = time.perf_counter()
            with ours() as server:
                seconds = time.perf_counter() - before
                print(f"First start: {seconds:.1f} s, {server.peak_megabytes():.0f} MB at peak")
        print(f"\n{HEADER}")
        for concurrency in clients:
            for name, workload in named.items():
                serve = partial(run, cases=workload[:count], clients=concurrency, busy=busy)
                our_run = serve(ours())
                peers = {each: serve(launch_peer(peer, gguf, each, concurrency, threads)) for each in setting}
                best = max(peers, key=lambda each: peers[each].report.docs_per_s)
                print(table_row(name, our_run, best, peers[best]), flush=True)
                rates = (f"{each} {result.report.docs_per_s:.3f}" for each, result in peers.items())
                print(f"The peer's documents/s by setting: {', '.join(rates)}", file=sys.stderr)


@contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, XDG_CACHE_HOME=folder):
        yield


if __name__ == "__main__":
    typer.run(main)
