import argparse
import asyncio
import gc
import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.host.subject import Subject, build
from benchmarks.host.workload import SCHEMA, Exchange, conversations, orders
from formwork.engine.process.worker import COLLECTOR_THRESHOLD

TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
"""The model whose tokenizer is used, which has Llama 3's 128,256 tokens."""
STOP = "<|im_end|>"
WORKLOADS = {"free": (conversations, None), "JSON": (orders, json.dumps(SCHEMA))}


class Encoded(NamedTuple):
    prompt: list[int]
    reply: list[int]
    text: str


class Reading(NamedTuple):
    host_seconds: float
    device_seconds: float
    wall_seconds: float
    tokens: int


def read(subject: Subject) -> Reading:
    device, tokens = subject.device, subject.engine.totals.generation_tokens
    return Reading(time.process_time() - device.own_seconds, device.busy_seconds, time.perf_counter(), tokens)


async def measure(subject: Subject, work: list[Encoded], schema: str | None, clients: int) -> Reading:
    """Measures the engine's CPU overhead while the batch is full, until the last request is sent."""
    pending, ended, readings = iter(work), count(1), []

    async def client() -> None:
        for each in pending:
            stream = await subject.engine.submit(subject.request(each.prompt, schema))
            if "".join([getattr(event, "text", "") async for event in stream]) != each.text:
                sys.exit(f"The engine did not give this reply: {each.text}")
            if next(ended) == clients // 2 + 1:
                readings.append(read(subject))
        readings.append(read(subject))

    for each in work:
        subject.device.expect(each.prompt, each.reply)
    tasks = [asyncio.create_task(client()) for _ in range(clients)]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return Reading._make(after - before for before, after in zip(*readings[:2], strict=True))


def encode(
    exchanges: Iterator[Exchange], tokenizer: Tokenizer, first_tokens: Iterator[int]
) -> Iterator[Encoded]:
    for exchange, first in zip(exchanges, first_tokens, strict=False):
        prompt, reply = (tokenizer.encode(text, add_special_tokens=False).ids for text in exchange)
        yield Encoded([first, *prompt], reply, exchange.reply)


def report(name: str, readings: list[Reading]) -> None:
    micros = [1e6 * each.host_seconds / each.tokens for each in readings]
    rate = statistics.median(each.tokens / each.wall_seconds for each in readings)
    busy = statistics.median(each.device_seconds / each.wall_seconds for each in readings)
    median = statistics.median(micros)
    print(
        f"{name}: {median:.1f} us a token ({min(micros):.1f} to {max(micros):.1f}); "
        f"simulated: {rate:,.0f} tokens a second, device busy {busy:.0%}",
        flush=True,
    )


async def run(arguments: argparse.Namespace) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(arguments.tokenizer, "tokenizer.json"))
    clients, first_tokens = arguments.sequences, count(256)
    if (stop_token := tokenizer.token_to_id(STOP)) is None:
        sys.exit(f"The tokenizer has no {STOP}.")
    subject = build(tokenizer, stop_token, clients)
    async with subject.engine:
        for name in arguments.workloads:
            exchanges, schema = WORKLOADS[name]
            encoded = encode(exchanges(random.Random(0)), tokenizer, first_tokens)
            readings = []
            for _ in range(arguments.rounds):
                work = list(islice(encoded, clients + clients // 2 + arguments.requests))
                # As the engine's process does once it has loaded.
                gc.freeze()
                gc.set_threshold(COLLECTOR_THRESHOLD)
                readings.append(await measure(subject, work, schema, clients))
            report(name, readings)
    gc.unfreeze()


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.host", description="Time the host's share of a token."
    )
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--requests", type=int, default=256, help="that end within each timed round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--tokenizer", default=TOKENIZER, help=f"a Hugging Face id; it must have {STOP}")
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
