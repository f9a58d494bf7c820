"""Formwork and its peers in turn, on the same GGUF file, prompts and threads, each from a fresh start."""

import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple
from unittest.mock import patch

import typer

import formwork.engine
import formwork.grammar
import formwork.server
from benchmarks.launch import Launched, NotStarted, launch
from benchmarks.llama_cpp import (
    COMMON_FLAGS,
    CONTEXT_FOR_EACH_CLIENT,
    SETTINGS,
    Peer,
    identify,
    instruction_sets,
    launch_peer,
)
from benchmarks.runs import Journal, Run, run
from formwork.server.bench.builtin import builtin_workload
from formwork.server.bench.report import CUT_OFF, Report
from formwork.server.bench.workload import BenchError, Case, load_workload

HEADER = (
    "| Workload | Clients | Ratio | Documents/s | Peers' settings | Valid | F1 | Tokens a document "
    "| Tokens a pass | First token p50, s | Peak, MB | Start, s |\n" + "|---" * 12 + "|"
)
RESUMED = "†"


class Row(NamedTuple):
    workload: str
    clients: int
    cases: list[Case]

    @property
    def name(self) -> str:
        return f"{self.workload}/{self.clients}"


@dataclass(frozen=True)
class Bench:
    """The configuration that all runs of the benchmark share."""

    gguf: Path
    threads: int
    context: int
    busy: bool
    journal: Journal

    def run_formwork(self, row: Row) -> Run:
        server = partial(launch, "serve", str(self.gguf))
        return self._once(row, "Formwork", _source_digest(), server)

    def run_peer(self, row: Row, binary: Path, setting: str) -> Run:
        flags = f"{identify(binary).flags(setting, row.clients)} {COMMON_FLAGS} {self.context}"
        server = partial(launch_peer, binary, self.gguf, setting, row.clients, self.threads, self.context)
        return self._once(row, setting, f"{_stamp(binary)} {flags}", server)

    def best_setting(self, row: Row, binary: Path, settings: list[str], trial_count: int) -> str:
        if len(settings) == 1:
            return settings[0]
        trial, ranks = row._replace(cases=row.cases[: max(trial_count, row.clients)]), {}
        for setting in settings:
            try:
                ranks[setting] = trial_rank(self.run_peer(trial, binary, setting).report)
            except (NotStarted, BenchError) as error:
                print(f"{row.name}, {setting} is left out: {error}", file=sys.stderr)
        if not ranks:
            raise SystemExit(f"{binary} ran at none of its settings.")
        return max(ranks, key=ranks.__getitem__)

    def _once(
        self, row: Row, label: str, version: str, server: Callable[[], AbstractContextManager[Launched]]
    ) -> Run:
        conditions = {
            "row": row.name,
            "server": label,
            "version": version,
            "gguf": _stamp(self.gguf),
            "cases": _digest(case.model_dump_json().encode() for case in row.cases),
            "threads": self.threads,
            "busy": self.busy,
        }
        result = self.journal.once(conditions, lambda: run(server(), row.cases, row.clients, self.busy))
        report = result.report
        print(
            f"{row.name}, {label}{RESUMED * result.is_resumed}: {report.valid} valid of {report.requests} in "
            f"{report.seconds:.1f} s, {report.tokens_per_s or 0:.1f} tokens/s",
            *(f"{count} {reason}" for reason, count in report.failures.items()),
            sep=", ",
            file=sys.stderr,
        )
        return result


def trial_rank(report: Report) -> tuple[int, float]:
    """Ranks a peer's setting by its trial: the fewest broken replies, then the most tokens a second.

    Settings round differently, so on a few documents it is luck which replies are short, or are cut off.
    """
    broken = sum(count for reason, count in report.failures.items() if reason != CUT_OFF)
    return -broken, report.tokens_per_s or 0


def settings_to_try(peer: Peer, row: Row, chosen: list[str]) -> list[str]:
    """Returns the peer's settings to try: those chosen for this row, or for all rows, or else all."""
    usable = [setting for setting in peer.settings if peer.flags(setting, row.clients) is not None]
    for_row = [setting for setting in usable if f"{row.name}={setting}" in chosen]
    return for_row or [setting for setting in usable if setting in chosen] or usable


def table_row(row: Row, ours: Run, peers: dict[str, Run]) -> str:
    """Formats a row of the results table. `peers` has each peer's run, by its setting."""
    runs = [ours, *peers.values()]

    def each(figure: Callable[[Run], float | None], digits: int) -> str:
        return " / ".join("-" if value is None else f"{value:.{digits}f}" for value in map(figure, runs))

    fastest = max(run.report.docs_per_s for run in peers.values())
    mark = RESUMED * any(run.is_resumed for run in runs)
    cells = [
        f"`{row.workload}`",
        str(row.clients),
        f"**{ours.report.docs_per_s / fastest:.2f}×**{mark}" if fastest else "-",  # noqa: RUF001
        each(lambda run: run.report.docs_per_s, 3),
        " / ".join(peers),
        f"{each(lambda run: run.report.valid, 0)} of {ours.report.requests}",
        each(lambda run: run.report.f1, 2),
        each(lambda run: run.report.tokens_per_doc, 0),
        f"{ours.report.tokens_per_pass or 0:.1f}",
        each(lambda run: run.report.first_token.p50 if run.report.first_token else None, 1),
        each(lambda run: run.peak_megabytes, 0),
        each(lambda run: run.start_seconds, 1),
    ]
    return f"| {' | '.join(cells)} |"


def main(
    peer: Annotated[list[Path], typer.Option(exists=True, help="Each peer's llama-server, compiled here.")],
    gguf: Annotated[Path, typer.Option(exists=True, help="The file that all servers load.")],
    workloads: Annotated[list[Path] | None, typer.Argument(help="By default, the built-in one.")] = None,
    clients: Annotated[list[int], typer.Option(min=1)] = [1, 8],  # noqa: B006
    count: Annotated[int, typer.Option(min=1, help="Use only this many requests of a workload.")] = 16,
    setting: Annotated[
        list[str],
        typer.Option(help=f"Try only these: NAME, or WORKLOAD/CLIENTS=NAME. Names: {', '.join(SETTINGS)}."),
    ] = [],  # noqa: B006
    trial_count: Annotated[int, typer.Option(min=1, help="Requests that a setting is tried on.")] = 3,
    results: Annotated[
        Path | None, typer.Option(help="Keep each run in this file, and resume from it.")
    ] = None,
    context: Annotated[int, typer.Option(help="A peer's tokens for each client.")] = CONTEXT_FOR_EACH_CLIENT,
    busy: Annotated[bool, typer.Option(help="Keep one other process busy beside each server.")] = False,
    first_start: Annotated[bool, typer.Option(help="Also time a start with empty caches.")] = True,
    threads: Annotated[int | None, typer.Option(min=1, help="By default, every core.")] = None,
) -> None:
    if sys.platform != "linux":
        raise SystemExit("This benchmark reads each server's peak memory from /proc, so it needs Linux.")
    try:
        named = {path.stem: load_workload(path) for path in workloads or []}
    except (BenchError, OSError) as error:
        raise typer.BadParameter(str(error)) from None
    named = named or {"built-in": builtin_workload(count)}
    rows = [Row(name, each, cases[:count]) for each in clients for name, cases in named.items()]
    binaries = {identify(binary).name: binary for binary in peer}
    if len(binaries) < len(peer):
        raise typer.BadParameter("Two of the peers are the same program.")
    _check_settings(setting, rows, list(map(identify, peer)))
    bench = Bench(gguf, threads or len(os.sched_getaffinity(0)), context, busy, Journal(results))
    os.environ["OMP_NUM_THREADS"] = str(bench.threads)

    print(f"{gguf.name}, threads: {bench.threads}. Figures are Formwork / {' / '.join(binaries)}.")
    print(f"The ratio is to the faster peer. {RESUMED} marks one with a run from before this one.")
    for name, binary in binaries.items():
        print(f"{name}: {instruction_sets(binary, gguf)}")
    with empty_caches() if first_start else nullcontext():
        # Also when it is not timed, so that no row has a first start.
        before = time.perf_counter()
        with launch("serve", str(gguf)) as server:
            if first_start:
                seconds = time.perf_counter() - before
                print(f"First start: {seconds:.1f} s, {server.peak_megabytes():.0f} MB at peak")
        print(f"\n{HEADER}", flush=True)
        for row in rows:
            # Trials come first, so that the runs which are compared follow each other.
            best = {
                bench.best_setting(
                    row, each, settings_to_try(identify(each), row, setting), trial_count
                ): each
                for each in peer
            }
            ours = bench.run_formwork(row)
            peers = {name: bench.run_peer(row, binary, name) for name, binary in best.items()}
            print(table_row(row, ours, peers), flush=True)


def _check_settings(chosen: list[str], rows: list[Row], peers: list[Peer]) -> None:
    names = [setting for peer in peers for setting in peer.settings]
    by_row = {
        f"{row.name}={setting}"
        for row in rows
        for peer in peers
        for setting in settings_to_try(peer, row, [])
    }
    if unknown := set(chosen) - {*names, *by_row}:
        raise typer.BadParameter(
            f"{min(unknown)} is no setting of these peers, or none for that row. "
            f"Theirs are {', '.join(names)}. "
            f"The rows are {', '.join(row.name for row in rows)}. The fork drafts for one client only."
        )


def _source_digest() -> str:
    folders = [Path(package.__path__[0]) for package in (formwork.engine, formwork.grammar, formwork.server)]
    files = sorted(
        path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".c", ".h")
    )
    return _digest(path.read_bytes() for path in files)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _stamp(path: Path) -> str:
    return f"{path.resolve()} {path.stat().st_size} {path.stat().st_mtime_ns}"


@contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, XDG_CACHE_HOME=folder):
        yield


if __name__ == "__main__":
    typer.run(main)
