"""The soak's command: python -m benchmarks.soak [--tuned DIR].

It exits with 1 on a fault, an unfilled store, or growing memory.
"""

from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from benchmarks.launch import MODEL, Launched
from benchmarks.soak.run import Soak
from benchmarks.soak.server import Census, soak_server, take_census
from benchmarks.soak.stores import FILLERS, NEVER_FULL
from benchmarks.soak.tuned import ADAPTER

ROUND_REQUESTS = 64
FLAT = 0.01
"""How much resident memory may grow once the stores are full."""


def fill_stores(soak: Soak, server: Launched) -> None:
    """Fills the server's bounded stores. Each filler goes on until a batch adds nothing."""
    for filler in FILLERS:
        most, share = -1.0, 0.0
        while most < share < 1:
            soak.fill(filler)
            most, share = share, fmean(map(take_census(server).share, filler.stores))


def measure(label: str, soak: Soak, server: Launched) -> Census:
    census = take_census(server)
    print(
        f"{label:10}{soak.report.outcomes.total():9}{census.server_megabytes:11.1f}"
        f"{census.worker_megabytes:12.1f}{census.malloc_bytes / 2**20:11.1f}{census.python_blocks:15}",
        flush=True,
    )
    return census


def report_stores(rounds: list[Census]) -> bool:
    """Prints how full the server's bounded stores were. True if all that can fill did in every round."""
    print(f"{'Store':36}{'least held':>12}{'most held':>12}{'bound':>12}")
    passed = True
    for name, (_, bound) in rounds[-1].stores.items():
        held = [census.stores.get(name, (0, bound))[0] for census in rounds]
        is_full = all(census.is_full(name) for census in rounds)
        verdict = "full" if is_full else NEVER_FULL.get(name, "NOT FULL")
        print(f"{name:36}{min(held):12.0f}{max(held):12.0f}{bound:12.0f}  {verdict}")
        passed &= is_full or name in NEVER_FULL
    return passed


def report_growth(first: Census, last: Census) -> bool:
    """Whether memory stayed flat, in the server and in its workers."""
    own = last.server_megabytes / first.server_megabytes - 1
    workers = last.worker_megabytes / first.worker_megabytes - 1
    print(f"Resident memory since the first round: server {own:+.2%}, workers {workers:+.2%}")
    print("Objects that became more:", dict((Counter(last.objects) - Counter(first.objects)).most_common(8)))
    return max(own, workers) <= FLAT


def main(
    rounds: Annotated[int, typer.Option(min=2)] = 6,
    seed: int = 0,
    model: str = MODEL,
    tuned: Annotated[Path | None, typer.Option(help="A folder that `formwork tune` wrote for MODEL.")] = None,
) -> None:
    flags = [f"--lora={ADAPTER}={tuned.resolve()}"] if tuned else []
    with soak_server(model, *flags) as server:
        soak = Soak(server, seed, tuned)
        print(f"{'After':10} requests  server MB  workers MB  malloc MB  Python blocks")
        measure("start", soak, server)
        soak.overload(ROUND_REQUESTS)
        measure("warming", soak, server)
        fill_stores(soak, server)
        measure("filling", soak, server)
        censuses = []
        for number in range(1, rounds + 1):
            soak.overload(ROUND_REQUESTS)
            for filler in FILLERS:
                soak.fill(filler)
            censuses.append(measure(f"round {number}", soak, server))
        preemptions = server.metric("num_preemptions_total")

    for (kind, outcome), count in sorted(soak.report.outcomes.items()):
        print(f"{kind:24}{outcome:18}{count:5}")
    print(f"{soak.report.overloaded} retried 429s, {preemptions:.0f} preemptions")
    for fault in soak.report.faults:
        print("FAULT", fault)
    if not all([report_stores(censuses), report_growth(censuses[0], censuses[-1]), not soak.report.faults]):
        raise typer.Exit(1)


typer.run(main)
