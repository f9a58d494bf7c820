"""How many values are right: by default, with quotes, with no constraint, and from llama.cpp.

python -m benchmarks.accuracy SET.jsonl[:ROWS] ... [--model MODEL] [--way default --way quotes --way free]
python -m benchmarks.accuracy SET.jsonl[:ROWS] ... --peer llama-server --gguf model.gguf

Nothing here is timed, so it may share the machine.
"""

import asyncio
import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from benchmarks.launch import launch
from benchmarks.llama_cpp import launch_peer
from formwork.engine.options import DEFAULT_MODEL
from formwork.server.bench.workload import Case, load_workload
from formwork.server.clientside import CHAT, http_client, strict_format
from formwork.server.extraction.counts import Counts, count_values

CLIENTS = 8
Json = dict[str, Any]


def request_for(case: Case, way: str) -> Json:
    body: Json = {"messages": case.messages, "temperature": 0, "max_tokens": 256}
    if way == "free":
        system, *rest = case.messages
        asked = (
            f"{system['content']}\n\nAnswer in JSON that follows this schema.\n{json.dumps(case.json_schema)}"
        )
        return body | {"messages": [system | {"content": asked}, *rest]}
    body["response_format"] = strict_format("record", case.json_schema)
    return body if way == "peer" else body | {"structured_outputs": {"quote": way == "quotes"}}


async def choices_for(url: str, bodies: list[Json]) -> list[Json]:
    slots = asyncio.Semaphore(CLIENTS)
    async with http_client(url, None, 3600) as client:

        async def ask(body: Json) -> Json:
            async with slots:
                response = await client.post(CHAT, json=body)
            return response.raise_for_status().json()["choices"][0]

        # The first goes alone, so that any server has the shared prefix for the rest.
        return [await ask(bodies[0]), *await asyncio.gather(*map(ask, bodies[1:]))]


def document_in(choice: Json) -> Any:
    """Parses the first JSON object in a reply's text, or returns None if there is none."""
    text = choice["message"]["content"] or ""
    with suppress(ValueError):
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    return None


def report(name: str, way: str, cases: list[Case], choices: list[Json]) -> None:
    counts = sum(map(count_values, map(document_in, choices), (case.expected for case in cases)), Counts())
    print(f"| `{name}` | {len(cases)} | {way} | {counts.f1 or 0:.2f} |", flush=True)


def main(
    sets: list[str],
    model: str = DEFAULT_MODEL,
    way: Annotated[list[str] | None, typer.Option(help="default, quotes or free. Repeatable.")] = None,
    peer: Path | None = None,
    gguf: Path | None = None,
) -> None:
    print("| Set | Rows | Way | F1 |\n|---|---|---|---|")
    if peer and gguf:
        running, ways = launch_peer(peer, gguf, "kv-unified", CLIENTS, torch.get_num_threads()), ["peer"]
    else:
        running, ways = launch("serve", model), way or ["default", "quotes", "free"]
    with running as server:
        for each in ways:
            for path, _, rows in (entry.partition(":") for entry in sets):
                cases = load_workload(Path(path))[: int(rows) if rows else None]
                choices = asyncio.run(choices_for(server.url, [request_for(case, each) for case in cases]))
                report(Path(path).stem, each, cases, choices)


if __name__ == "__main__":
    typer.run(main)
