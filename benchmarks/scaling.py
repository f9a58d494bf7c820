"""How cost grows with the prompt and with the clients, and how long a long prompt stalls a stream."""

import asyncio
import time
from itertools import pairwise

import httpx
import typer

from benchmarks.launch import MODEL, launch
from formwork.server.bench.builtin import builtin_workload
from formwork.server.bench.client import BenchOptions, measure

ROUTE = "/v1/completions"
PROMPT_TOKENS = (200, 2000)
CLIENTS = (16, 160)


def fresh_prompt(tokens: int) -> dict[str, object]:
    return {"prompt": list(range(1000, 1000 + tokens)), "max_tokens": 1, "cache_salt": str(time.time())}


async def prompt_seconds(client: httpx.AsyncClient, tokens: int) -> float:
    started = time.perf_counter()
    (await client.post(ROUTE, json=fresh_prompt(tokens))).raise_for_status()
    return time.perf_counter() - started


async def longest_stall(client: httpx.AsyncClient, tokens: int) -> float:
    """The longest wait between a stream's events while a prompt of `tokens` is computed beside it."""
    body = {"prompt": "Once upon a time", "min_tokens": 1000, "max_tokens": 1000, "stream": True, "seed": 0}
    arrivals, prompt = [], None
    async with client.stream("POST", ROUTE, json=body) as response:
        async for _ in response.raise_for_status().aiter_bytes():
            arrivals.append(time.perf_counter())
            prompt = prompt or asyncio.create_task(prompt_seconds(client, tokens))
            if prompt.done():
                prompt.result()
                break
    return max(later - earlier for earlier, later in pairwise(arrivals))


async def report(url: str) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        await prompt_seconds(client, 16)
        for tokens in PROMPT_TOKENS:
            seconds = await prompt_seconds(client, tokens)
            print(f"a prompt of {tokens} tokens: {seconds:.2f} s, {seconds / tokens * 1000:.2f} ms a token")
        stall = await longest_stall(client, PROMPT_TOKENS[-1])
        print(f"longest stall of a stream beside the longer prompt: {stall:.2f} s")
    cases = builtin_workload(CLIENTS[-1])
    for clients in CLIENTS:
        options = BenchOptions(concurrency=clients, extra={"cache_salt": str(clients)})
        result = await measure(url, cases, options)
        print(f"{clients} clients: {result.docs_per_s:.2f} documents/s, {result.valid} of {len(cases)} valid")


def main(model: str = MODEL) -> None:
    with launch("serve", model) as server:
        asyncio.run(report(server.url))


if __name__ == "__main__":
    typer.run(main)
