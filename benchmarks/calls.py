"""Right tool calls and replies a second: Formwork, the same model unconstrained, and llama.cpp.

A workload line has `name`, `messages`, `tools` and `expected`. Each expected call has a `name`, the
acceptable values of each of its `arguments`, and the names of those that are `optional`.
"""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

from benchmarks.launch import launch
from benchmarks.llama_cpp import SETTINGS, instruction_sets, launch_peer
from formwork.engine.options import DEFAULT_MODEL

Json = dict[str, Any]
Ask = Callable[[httpx.Client, Json], list[Json]]
"""A function that asks a server for a row's calls, each with its `name` and its `arguments`."""
CONTENDERS = ("formwork", "unconstrained", "llama.cpp")
GREEDY = {"temperature": 0, "max_tokens": 256}
WARM_UP = {"messages": [{"role": "user", "content": "What time is it?"}], "max_tokens": 4}
_JSON = json.JSONDecoder(strict=False)


def ask_with_tools(client: httpx.Client, row: Json) -> list[Json]:
    body = GREEDY | {"messages": row["messages"], "tools": row["tools"]}
    response = client.post("/v1/chat/completions", json=body)
    if not response.is_success:
        print(f"{row['name']}: {response.status_code} {response.text[:200]}", file=sys.stderr)
        # An error is never right, even where no call is expected.
        return [{"name": None, "arguments": response.text}]
    calls = response.json()["choices"][0]["message"].get("tool_calls") or []
    return [with_object(call["function"]) for call in calls]


def ask_unconstrained(client: httpx.Client, row: Json) -> list[Json]:
    """Asks for a row's tool calls with no mask. Any JSON object with a name and arguments counts."""
    body = {"messages": row["messages"], "tools": row["tools"]}
    prompt = client.post("/tokenize", json=body).raise_for_status().json()["tokens"]
    reply = client.post("/v1/completions", json=GREEDY | {"prompt": prompt}).raise_for_status().json()
    found = _objects(reply["choices"][0]["text"])
    return [with_object(each) for each in found if {"name", "arguments"} <= each.keys()]


def _objects(text: str) -> Iterator[Json]:
    end = 0
    while (start := text.find("{", end)) >= 0:
        end = start + 1
        with suppress(ValueError):
            value, end = _JSON.raw_decode(text, start)
            yield value


def with_object(call: Json) -> Json:
    """The call with its arguments parsed, if they are JSON text."""
    arguments = call["arguments"]
    with suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    return {"name": call["name"], "arguments": arguments}


def is_right(calls: list[Json], expected: list[Json]) -> bool:
    """Whether the calls are the expected ones, in any order, with none missing and none extra."""
    return len(calls) == len(expected) and any(
        all(map(_is_acceptable, order, expected)) for order in permutations(calls)
    )


def _is_acceptable(call: Json, wanted: Json) -> bool:
    given, options = call["arguments"], wanted["arguments"]
    if call["name"] != wanted["name"] or not isinstance(given, dict):
        return False
    if any(key not in given and key not in wanted["optional"] for key in options):
        return False
    return all(_plain(value) in _plain(options.get(key, [])) for key, value in given.items())


def _plain(value: Any) -> Any:
    """Normalizes a value for comparison: strings lose their case, spaces and punctuation."""
    match value:
        case str():
            return "".join(character for character in value.lower() if character.isalnum())
        case list():
            return [_plain(item) for item in value]
        case dict():
            return {key: _plain(item) for key, item in value.items()}
    return value


def run(url: str, ask: Ask, rows: list[Json], clients: int) -> tuple[list[list[Json]], float]:
    """Sends every row to a server, and returns each row's tool calls and the total seconds."""
    with httpx.Client(base_url=url, timeout=3600, trust_env=False) as client:
        client.post("/v1/chat/completions", json=WARM_UP).raise_for_status()
        started = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(partial(ask, client), rows)), time.perf_counter() - started


def kind_of(row: Json) -> str:
    if len(row["expected"]) != 1:
        return "Several calls" if row["expected"] else "No call"
    return "One call" if len(row["tools"]) == 1 else "A choice of tools"


def main(
    workload: Annotated[Path, typer.Argument(exists=True)],
    peer: Annotated[Path | None, typer.Option(exists=True, help="llama-server, built here.")] = None,
    gguf: Annotated[Path | None, typer.Option(exists=True, help="The model, for the peer.")] = None,
    model: Annotated[str, typer.Option(help="What Formwork serves. It may be that file.")] = DEFAULT_MODEL,
    contender: Annotated[list[str], typer.Option(help="Run only these.")] = [*CONTENDERS],  # noqa: B006
    count: Annotated[int | None, typer.Option(help="Use only this many rows.")] = None,
    clients: int = 8,
    setting: Annotated[str, typer.Option(help=f"The peer's: {', '.join(SETTINGS)}.")] = "kv-unified",
    threads: int = len(os.sched_getaffinity(0)),
    replies: Annotated[Path | None, typer.Option(help="Append each reply's calls to this file.")] = None,
) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if unknown := set(contender) - set(CONTENDERS):
        raise typer.BadParameter(f"{min(unknown)} is not one of {', '.join(CONTENDERS)}.")
    servers = dict.fromkeys(contender, partial(launch, "serve", model))
    if "llama.cpp" in servers:
        if not (peer and gguf):
            raise typer.BadParameter("llama.cpp needs --peer and --gguf.")
        print(f"Peer: {instruction_sets(peer, gguf)}\n")
        servers["llama.cpp"] = partial(launch_peer, peer, gguf, setting, clients, threads)
    rows = [json.loads(line) for line in workload.read_text().splitlines()][:count]
    totals = dict(sorted(Counter(map(kind_of, rows)).items()))
    kinds = " | ".join(f"{kind}, of {total}" for kind, total in totals.items())
    print(f"| | Right, of {len(rows)} | {kinds} | Replies/s |\n" + "|---" * (len(totals) + 3) + "|")
    for name, start in servers.items():
        with start() as server:
            ask = ask_unconstrained if name == "unconstrained" else ask_with_tools
            made, seconds = run(server.url, ask, rows, clients)
        pairs = list(zip(rows, made, strict=True))
        right = Counter(kind_of(row) for row, calls in pairs if is_right(calls, row["expected"]))
        counts = " | ".join(str(right[kind]) for kind in totals)
        print(f"| {name} | {right.total()} | {counts} | {len(rows) / seconds:.2f} |", flush=True)
        if replies:
            with replies.open("a") as file:
                for row, calls in pairs:
                    print(json.dumps({"by": name, "name": row["name"], "calls": calls}), file=file)


if __name__ == "__main__":
    typer.run(main)
