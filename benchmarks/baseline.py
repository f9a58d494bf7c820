"""This checkout beside another installed version: its speed, and whether greedy replies are the same.

python -m benchmarks.baseline path/to/another/formwork WORKLOAD.jsonl ... [--count 16] [--extra JSON]
"""

import asyncio
import json
import secrets
import statistics
import time
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.launch import MODEL, launch
from formwork.server.bench.workload import Case, load_workload
from formwork.server.clientside import CHAT, http_client, strict_format

CLIENTS = (1, 16)
ROUNDS = 7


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


def main(
    baseline: Path,
    workloads: list[Path],
    model: str = MODEL,
    count: int = 16,
    extra: Annotated[str, typer.Option(help="JSON merged into every request.")] = "{}",
) -> None:
    print("| Workload | Clients | Speed against the baseline | Same replies |\n|---|---|---|---|")
    with launch("serve", model) as ours, launch("serve", model, program=baseline) as theirs:
        for path, clients in product(workloads, CLIENTS):
            cases = load_workload(path)[:count]
            ratio, same = compare([ours.url, theirs.url], cases, clients, json.loads(extra))
            print(f"| `{path.stem}` | {clients} | {ratio:.2f} | {same} of {len(cases)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
