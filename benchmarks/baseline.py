"""This checkout beside another installed version: its start, its speed, and whether greedy replies agree.

python -m benchmarks.baseline path/to/another/formwork [WORKLOAD.jsonl ...] [--count 16] [--extra JSON]
"""

import asyncio
import json
import secrets
import statistics
import time
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.launch import FORMWORK, MODEL, launch
from formwork.server.bench.workload import Case, load_workload
from formwork.server.clientside import CHAT, http_client, strict_format

CLIENTS = (1, 16)
ROUNDS = 7
FIRST_CASE = Case(
    messages=[{"role": "user", "content": "Name the capital of France as JSON."}],
    schema={
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
)


async def replies(url: str, cases: list[Case], clients: int, extra: dict[str, Any]) -> list[str]:
    slots = asyncio.Semaphore(clients)
    async with http_client(url, None, 600) as client:

        async def ask(case: Case) -> str:
            body = {"messages": case.messages, "temperature": 0, "max_tokens": 64}
            if case.json_schema is not None:
                body |= {"max_tokens": 256, "response_format": strict_format("record", case.json_schema)}
            async with slots:
                response = await client.post(CHAT, json=body | extra)
            return response.raise_for_status().json()["choices"][0]["message"]["content"]

        return await asyncio.gather(*map(ask, cases))


def compare(urls: list[str], cases: list[Case], clients: int, extra: dict[str, Any]) -> tuple[float, int]:
    """The first server's speed over the second's, and how many of their replies are the same.

    They take turns, since a shared machine's speed drifts by more than two versions differ.
    """
    ratios, seconds, texts = [], {}, {}
    for number in range(ROUNDS):
        fields = extra | {"cache_salt": secrets.token_hex()}
        for url in reversed(urls) if number % 2 else urls:
            started = time.perf_counter()
            texts[url] = asyncio.run(replies(url, cases, clients, fields))
            seconds[url] = time.perf_counter() - started
        ratios.append(seconds[urls[1]] / seconds[urls[0]])
    return statistics.median(ratios), sum(map(str.__eq__, *texts.values()))


def time_start(program: Path, model: str) -> tuple[float, float]:
    """The seconds from the command to its first reply under a schema, and the peak memory by then, in MB."""
    started = time.perf_counter()
    with launch("serve", model, program=program) as server:
        asyncio.run(replies(server.url, [FIRST_CASE], 1, {"max_tokens": 8}))
        return time.perf_counter() - started, server.peak_megabytes()


def report_starts(baseline: Path, model: str, count: int) -> None:
    """Medians of starts that take turns, after one of each that fills the caches."""
    _, *rounds = ([time_start(each, model) for each in (FORMWORK, baseline)] for _ in range(1 + count))
    ours, theirs = np.median(rounds, axis=0)
    print("| A second start | This checkout | The baseline | Ratio |\n|---|---|---|---|")
    print(f"| Seconds to the first reply | {ours[0]:.1f} | {theirs[0]:.1f} | {ours[0] / theirs[0]:.2f} |")
    print(f"| Peak, MB | {ours[1]:,.0f} | {theirs[1]:,.0f} | {ours[1] / theirs[1]:.2f} |\n", flush=True)


def main(
    baseline: Path,
    workloads: Annotated[list[Path] | None, typer.Argument()] = None,
    model: str = MODEL,
    count: int = 16,
    starts: Annotated[int, typer.Option(help="How many second starts of each are timed.")] = 3,
    extra: Annotated[str, typer.Option(help="JSON merged into every request.")] = "{}",
) -> None:
    if starts:
        report_starts(baseline, model, starts)
    if not workloads:
        return
    print("| Workload | Clients | Speed against the baseline | Same replies |\n|---|---|---|---|")
    with launch("serve", model) as ours, launch("serve", model, program=baseline) as theirs:
        for path, clients in product(workloads, CLIENTS):
            cases = load_workload(path)[:count]
            ratio, same = compare([ours.url, theirs.url], cases, clients, json.loads(extra))
            print(f"| `{path.stem}` | {clients} | {ratio:.2f} | {same} of {len(cases)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
