"""This checkout beside another installed version: its speed, and whether greedy replies are the same.

python -m benchmarks.baseline path/to/another/formwork WORKLOAD.jsonl ... [--count 16] [--extra JSON]
"""

import asyncio
import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from benchmarks.launch import MODEL, Launched, free_port, launch, running
from formwork.server.bench.workload import Case, load_workload
from formwork.server.clientside import CHAT, http_client, strict_format

CLIENTS = (1, 16)


def servers(model: str, baseline: Path | None) -> Iterator[tuple[str, Launched]]:
    """This checkout's server, and then the baseline's. Only one runs at a time."""
    with launch("serve", model) as server:
        yield "this", server
    if baseline:
        port = free_port()
        command = [baseline, "serve", model, f"--port={port}", "--log-level=warning"]
        process = psutil.Popen(command, stdin=subprocess.DEVNULL)
        with running(Launched(f"http://127.0.0.1:{port}", process)) as server:
            yield "baseline", server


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


def main(
    baseline: Path,
    workloads: list[Path],
    model: str = MODEL,
    count: int = 16,
    extra: Annotated[str, typer.Option(help="JSON merged into every request.")] = "{}",
) -> None:
    runs: dict[tuple[str, int], list[tuple[float, list[str]]]] = {}
    for _, server in servers(model, baseline):
        for path in workloads:
            cases = load_workload(path)[:count]
            asyncio.run(replies(server.url, cases[:1], 1, {"cache_salt": "warm-up"}))
            for clients in CLIENTS:
                started = time.perf_counter()
                fields = json.loads(extra) | {"cache_salt": str(clients)}
                texts = asyncio.run(replies(server.url, cases, clients, fields))
                runs.setdefault((path.stem, clients), []).append((time.perf_counter() - started, texts))
    print("| Workload | Clients | Speed against the baseline | Same replies |\n|---|---|---|---|")
    for (name, clients), ((ours, our_texts), (theirs, their_texts)) in runs.items():
        same = sum(map(str.__eq__, our_texts, their_texts))
        print(f"| `{name}` | {clients} | {theirs / ours:.2f} | {same} of {len(our_texts)} |")


if __name__ == "__main__":
    typer.run(main)
