"""Formwork and llama.cpp in turn, on the same weights and threads, each from a fresh start."""

import asyncio
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.launch import MODEL, Launched, launch
from benchmarks.llama_cpp import SETTINGS, instruction_sets, launch_peer
from formwork.server.bench.builtin import builtin_workload
from formwork.server.bench.client import BenchOptions, measure
from formwork.server.bench.report import Report
from formwork.server.bench.workload import Case, load_workload

HEADER = (
    "| workload | clients | ratio | documents/s | peer's setting | valid | field accuracy | tokens a pass "
    "| first token p50, ms | latency p99, s |\n" + "|---" * 10 + "|"
)


def run(server: AbstractContextManager[Launched], cases: list[Case], clients: int) -> Report:
    with server as started:
        return asyncio.run(measure(started.url, cases, BenchOptions(concurrency=clients, stream=True)))


def table_row(name: str, ours: Report, setting: str, peers: Report) -> str:
    def both(*figures: float | None, digits: int = 2) -> str:
        return " / ".join("-" if figure is None else f"{figure:.{digits}f}" for figure in figures)

    reports = (ours, peers)
    cells = [
        f"`{name}`",
        str(ours.concurrency),
        f"**{ours.docs_per_s / peers.docs_per_s:.2f}x**",
        both(*(report.docs_per_s for report in reports)),
        setting,
        f"{ours.valid} / {peers.valid} of {ours.requests}",
        both(*(report.field_accuracy for report in reports)),
        both(ours.tokens_per_pass, digits=1),
        both(*(each.first_token.p50 * 1000 if each.first_token else None for each in reports), digits=0),
        both(*(each.latency.p99 if each.latency else None for each in reports), digits=1),
    ]
    return f"| {' | '.join(cells)} |"


def main(
    peer: Annotated[Path, typer.Option(exists=True, help="llama-server, compiled for this machine.")],
    gguf: Annotated[Path, typer.Option(exists=True, help="The model's weights for the peer.")],
    workloads: Annotated[list[Path] | None, typer.Argument(help="By default, the built-in one.")] = None,
    model: str = MODEL,
    int8: Annotated[bool, typer.Option(help="Run Formwork with --quantize int8.")] = False,
    clients: Annotated[list[int], typer.Option()] = [1, 16],  # noqa: B006
    count: Annotated[int | None, typer.Option(help="Use only this many requests of a workload.")] = None,
    setting: Annotated[list[str], typer.Option(help="The peer's best of these counts.")] = [*SETTINGS],  # noqa: B006
    threads: int = len(os.sched_getaffinity(0)),
) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    flags = ["--quantize=int8"] if int8 else []
    named = {path.stem: load_workload(path) for path in workloads or []} or {"built-in": builtin_workload()}
    print(f"{model} against {gguf.name}; pairs are Formwork / peer.\nPeer: {instruction_sets(peer, gguf)}\n")
    print(HEADER)
    for concurrency in clients:
        for name, workload in named.items():
            cases = workload[:count]
            ours = run(launch("serve", model, *flags), cases, concurrency)
            peers = {
                each: run(launch_peer(peer, gguf, each, concurrency, threads), cases, concurrency)
                for each in setting
            }
            best = max(peers, key=lambda each: peers[each].docs_per_s)
            print(table_row(name, ours, best, peers[best]), flush=True)


if __name__ == "__main__":
    typer.run(main)
