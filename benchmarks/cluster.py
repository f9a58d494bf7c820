"""python -m benchmarks.cluster: cache hits with and without routing, and the loss of a replica under load.

It starts two Ray nodes on this machine, with one replica on each. Exits 1 if a request fails that
was not on the lost replica.
"""

import asyncio
import itertools
import random
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx
import psutil
import typer
from ray.cluster_utils import Cluster

from benchmarks.launch import MODEL, Launched, launch
from formwork.server.cluster.connection import LOCAL_NODE, loopback_only

CLIENTS = 6
TENANTS = 16
REQUESTS = 8 * TENANTS
KV_CACHE_TOKENS = 2048
"""Each replica's KV cache: room for the prompts of most tenants, but not of all."""
RECOVERY_SECONDS = 200
WORDS = "harbour crate tide ledger ferry cargo permit anchor signal customs berth pilot".split()  # noqa: SIM905

Body = dict[str, Any]


@dataclass(frozen=True)
class Result:
    sent: float
    replica: str | None
    succeeded: bool


def workload() -> Iterator[Body]:
    """Yields random requests from tenants that each have their own instructions and schema."""
    rng = random.Random(0)
    rules = [" ".join(rng.choices(WORDS, k=80)) for _ in range(TENANTS)]
    for number in itertools.count():
        tenant = rng.randrange(TENANTS)
        fields = {f"{word}_{tenant}": {"type": "boolean"} for word in WORDS[:3]}
        yield {
            "messages": [
                {"role": "system", "content": rules[tenant]},
                {"role": "user", "content": f"Case {number}."},
            ],
            "structured_outputs": {
                "json": {"type": "object", "properties": fields, "required": list(fields)}
            },
            "show_schema": False,
            "max_tokens": 48,
            "seed": number,
            "stream": True,
        }


async def send(server: Launched, bodies: Iterable[Body]) -> list[Result]:
    results = []
    shared = iter(bodies)

    async def client(http: httpx.AsyncClient) -> None:
        for body in shared:
            sent = time.monotonic()
            reply = await http.post(f"{server.url}/v1/chat/completions", json=body)
            succeeded = reply.is_success and '"error"' not in reply.text and "[DONE]" in reply.text
            results.append(Result(sent, reply.headers.get("x-formwork-replica"), succeeded))

    async with httpx.AsyncClient(timeout=120) as http:
        await asyncio.gather(*(client(http) for _ in range(CLIENTS)))
    return results


def replicas(server: Launched) -> set[str]:
    return {
        sample.labels["replica"] for sample in server.samples() if sample.name == "formwork_engine_healthy"
    }


def measure_hits(server: Launched, label: str) -> bool:
    results = asyncio.run(send(server, itertools.islice(workload(), REQUESTS)))
    prefix = server.metric("prefix_cache_hits_total") / server.metric("prefix_cache_queries_total")
    grammar = server.metric("grammar_cache_hits_total") / REQUESTS
    shares = [sum(result.replica == name for result in results) for name in replicas(server)]
    print(f"{label}: prefix cache hits {prefix:.0%}, grammar cache hits {grammar:.0%}, requests {shares}")
    return all(result.succeeded for result in results)


async def lose_a_replica(server: Launched, victim: psutil.Process) -> bool:
    before = replicas(server)
    done = asyncio.Event()
    load = asyncio.create_task(send(server, itertools.takewhile(lambda _: not done.is_set(), workload())))
    await asyncio.sleep(5)
    victim.kill()
    killed = time.monotonic()
    while not (after := await asyncio.to_thread(replicas, server)) - before:
        if time.monotonic() - killed > RECOVERY_SECONDS:
            raise TimeoutError("The replica did not come back.")
        await asyncio.sleep(1)
    recovery = time.monotonic() - killed
    await asyncio.sleep(5)
    done.set()
    results = await load

    (lost,), (new,) = before - after, after - before
    failed = [result for result in results if not result.succeeded]
    # A request that fails before its first byte names no replica.
    others = [result for result in failed if result.replica not in (lost, None) or result.sent > killed]
    served = sum(result.replica == new for result in results)
    print(f"Killed a replica under load: {len(failed)} of {len(results)} requests failed")
    print(f"  {len(others)} of them were on the other replica or were sent after the kill")
    print(f"  its replacement was up after {recovery:.0f} s and served {served} requests")
    return not others and served > 0


@contextmanager
def two_nodes() -> Iterator[tuple[str, psutil.Process]]:
    """Starts a Ray cluster of two nodes. Yields its address, and the second node's parent process."""
    with loopback_only():
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, **LOCAL_NODE)
            second = cluster.add_node(num_cpus=1, **LOCAL_NODE)
            yield cluster.address, psutil.Process(second.all_processes["raylet"][0].process.pid)
        finally:
            cluster.shutdown()


def main(model: str = MODEL) -> None:
    with two_nodes() as (address, second_node):
        command = ["cluster", model, f"--address={address}", "--replicas=2", "--device=cpu"]
        command.append(f"--kv-cache-tokens={KV_CACHE_TOKENS}")
        with launch(*command, "--no-affinity") as server:
            passed = measure_hits(server, "By load alone")
        with launch(*command) as server:
            passed &= measure_hits(server, "With affinity")
            workers = second_node.children(recursive=True)
            (victim,) = (worker for worker in workers if "formwork:Replica" in " ".join(worker.cmdline()))
            passed &= asyncio.run(lose_a_replica(server, victim))
    raise typer.Exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)
