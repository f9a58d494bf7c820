"""How long a short request takes beside each kind of heavy one, and what the two take together.

python -m benchmarks.fairness [--baseline path/to/another/formwork]
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import typer

from benchmarks.launch import MODEL, launch

Body = dict[str, Any]

HEAD_START_SECONDS = 1.0


def completion(prompt: str | list[int], tokens: int, **fields: Any) -> Body:
    body = {"prompt": prompt, "min_tokens": tokens, "max_tokens": tokens, "seed": 0}
    return body | {"cache_salt": secrets.token_hex()} | fields


def short() -> Body:
    return completion("The capital of France is", 3)


def short_with_new_regex() -> Body:
    return short() | {"structured_outputs": {"regex": f"[a-z ]+|{secrets.token_hex()}"}}


def large_schema() -> Body:
    name = secrets.token_hex(4)
    properties = {f"{name}{n}": {"type": "string", "pattern": f"^[a-z]+{n}$"} for n in range(4000)}
    schema = {"type": "object", "properties": properties}
    return completion("Fill in the form.", 1, structured_outputs={"json": schema})


SCENARIOS: dict[str, tuple[Callable[[], list[Body]], Callable[[], Body]]] = {
    "a prompt of 6,000 tokens": (lambda: [completion(list(range(1000, 7000)), 1)], short),
    "64 choices of 64 tokens": (lambda: [completion("Once upon a time", 64, n=64)], short),
    "4 schemas of 4,000 patterns": (lambda: [large_schema() for _ in range(4)], short_with_new_regex),
}


async def seconds_for(client: httpx.AsyncClient, body: Body, may_be_refused: bool = False) -> float:
    started = time.perf_counter()
    response = await client.post("/v1/completions", json=body)
    if not (may_be_refused and response.status_code == 400):
        response.raise_for_status()
    return time.perf_counter() - started


async def report(name: str, url: str) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        for scenario, (heavy, light) in SCENARIOS.items():
            await seconds_for(client, light())
            alone, bodies = await seconds_for(client, light()), heavy()
            started = time.perf_counter()
            # A schema this large may be refused, once it has been worked on for as long as is allowed.
            running = asyncio.gather(*(seconds_for(client, body, len(bodies) > 1) for body in bodies))
            await asyncio.sleep(HEAD_START_SECONDS)
            beside = await seconds_for(client, light())
            slowest = max(await running)
            both = time.perf_counter() - started
            cells = (
                f"{alone:.2f}",
                f"{beside:.2f}",
                f"{slowest:.1f}",
                f"{beside / slowest:.1%}",
                f"{both:.1f}",
            )
            print("|", " | ".join((name, scenario, *cells)), "|", flush=True)


def main(model: str = MODEL, baseline: Path | None = None) -> None:
    print("| Server | Heavy | Short alone, s | Short beside it, s | Heavy, s | Share | Both, s |")
    print("|---" * 7 + "|")
    with launch("serve", model) as server:
        asyncio.run(report("this", server.url))
    if baseline:
        with launch("serve", model, program=baseline) as server:
            asyncio.run(report("baseline", server.url))


if __name__ == "__main__":
    typer.run(main)
