"""Schemas against a real server.

    python -m benchmarks.schema_serving sample FILE   replies at temperature 1, validated independently
    python -m benchmarks.schema_serving hostile       constraints built to hang or crash a server

FILE is as for `benchmarks.conformance`. Without --url, a server is started for the run.
"""

import argparse
import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import jsonschema_rs

from benchmarks.conformance import Case, read_cases
from benchmarks.launch import MODEL, launch

MAX_TOKENS = 160
PATIENCE_SECONDS = 10


def _chain(length: int, link: Callable[[dict[str, str]], Any]) -> str:
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return json.dumps({"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "integer"}}})


def _record(names: list[str], required: bool) -> str:
    properties = {name: {"type": "integer"} for name in names}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return json.dumps(schema | {"required": names if required else []})


def _nested_counts(depth: int) -> str:
    return '{"type":"array","minItems":1,"maxItems":1000,"items":' * depth + '{"type":"null"}' + "}" * depth


HOSTILE: dict[str, Callable[[], str]] = {
    "nesting 30,000 deep": lambda: '{"items":' * 30_000 + "{}" + "}" * 30_000,
    "15,000 chained references": lambda: _chain(15_000, lambda ref: ref),
    "15,000 references through items": lambda: _chain(15_000, lambda ref: {"type": "array", "items": ref}),
    "unions that double 45 times": lambda: _chain(45, lambda ref: {"anyOf": [ref, ref]}),
    "unequal unions that double 45 times": lambda: _chain(
        45, lambda ref: {"anyOf": [ref | {"minimum": 1}, ref | {"maximum": 9}]}
    ),
    "3,000 optional keys": lambda: _record([f"key{n}" for n in range(3_000)], required=False),
    "5,000 required keys": lambda: _record([f"key{n}" for n in range(5_000)], required=True),
    "30,000 enum values": lambda: json.dumps({"enum": [f"value {n}" for n in range(30_000)]}),
    "maxItems of 100,000": lambda: '{"type":"array","items":{"type":"integer"},"maxItems":100000}',
    "nested counted arrays": lambda: _nested_counts(6),
    "nested counted repeats": lambda: '{"type":"string","pattern":"^((a{1,100}){1,100}){1,100}$"}',
}

AMBIGUOUS = {
    "a grammar with every bracketing": "root ::= text\ntext ::= text text | [a-zA-Z ,.]",
    "a grammar with nested repeats": "root ::= (([a-z ]*)+ [a-z]?)* tail\ntail ::= [a-z ] tail tail | [.]",
}


def ask(client: httpx.Client, schema: str, max_tokens: int, seed: int = 0) -> httpx.Response:
    """Asks a server for a reply under a schema, spliced in as text since some nest too deeply."""
    body = {
        "model": "any",
        "messages": [{"role": "user", "content": "Reply with one short example in JSON."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "case", "schema": "SCHEMA"}},
        "temperature": 1,
        "max_tokens": max_tokens,
        "seed": seed,
    }
    content = json.dumps(body).replace('"SCHEMA"', schema)
    return client.post("/v1/chat/completions", content=content, headers={"content-type": "application/json"})


def ask_at_length(client: httpx.Client, grammar: str) -> httpx.Response:
    """Asks for a long reply under a grammar. An ambiguous one's masks grow slower with every token."""
    body = {
        "messages": [{"role": "user", "content": "Tell a story."}],
        "structured_outputs": {"grammar": grammar},
        "temperature": 0,
        "min_tokens": MAX_TOKENS,
        "max_tokens": MAX_TOKENS,
    }
    return client.post("/v1/chat/completions", json=body)


def outcome_of(client: httpx.Client, case: Case, seed: int) -> tuple[str, str]:
    response = ask(client, json.dumps(case["schema"]), MAX_TOKENS, seed)
    if response.is_error:
        return f"status {response.status_code}", response.text
    choice = response.json()["choices"][0]
    text = choice["message"]["content"]
    if choice["finish_reason"] != "stop":
        return "cut off", text
    # Null is the only value for which `nullable`, which no validator knows, makes a difference.
    schema = json.loads(json.dumps(case["schema"]), object_hook=_with_null)
    try:
        is_valid = jsonschema_rs.is_valid(schema, json.loads(text), validate_formats=True)
    except json.JSONDecodeError:
        is_valid = False
    return "valid" if is_valid else "invalid stop", text


def _with_null(schema: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema


def sample(client: httpx.Client, path: Path, seeds: int) -> bool:
    jobs = [
        (case, seed) for case in read_cases(path) if case.get("expect") != "refuse" for seed in range(seeds)
    ]
    with ThreadPoolExecutor(16) as threads:
        results = list(threads.map(lambda job: outcome_of(client, *job), jobs))
    for (case, _), (outcome, text) in zip(jobs, results, strict=True):
        if outcome != "valid":
            print(f"{case['name']}: {outcome}: {text[:200]!r}")
    counts = Counter(outcome for outcome, _ in results)
    print(f"{counts['valid'] / len(jobs):.1%} of {len(jobs)} replies valid: {dict(counts)}")
    return not counts["invalid stop"]


def hostile(client: httpx.Client) -> bool:
    """Sends a server each pathological constraint, while a stream of small requests goes on beside it."""

    def timed(send: Callable[[], httpx.Response]) -> tuple[httpx.Response, float]:
        started = time.perf_counter()
        return send(), time.perf_counter() - started

    small = partial(ask, client, _record(["count"], required=True), 8)
    requests = {name: partial(ask, client, make(), 8) for name, make in HOSTILE.items()}
    requests |= {name: partial(ask_at_length, client, grammar) for name, grammar in AMBIGUOUS.items()}
    timed(small)
    passed = True
    for name, send in requests.items():
        with ThreadPoolExecutor(1) as thread:
            job = thread.submit(timed, send)
            beside = [timed(small)]
            while not job.done():
                beside.append(timed(small))
        response, seconds = job.result()
        said = response.json()["error"]["message"][:90] if response.is_error else "served"
        slowest = max(seconds for _, seconds in beside)
        print(f"{name}: {response.status_code} in {seconds:.1f} s, slowest beside it {slowest:.2f} s: {said}")
        passed &= response.status_code in (200, 400, 422) and seconds < PATIENCE_SECONDS
        passed &= all(other.is_success for other, _ in beside)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["sample", "hostile"])
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--url")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seeds", type=int, default=3, help="replies for each schema")
    options = parser.parse_args()
    if options.mode == "sample" and options.file is None:
        parser.error("sample needs a FILE")
    with ExitStack() as stack:
        url = options.url or stack.enter_context(launch("serve", options.model)).url
        client = stack.enter_context(httpx.Client(base_url=url, timeout=300))
        passed = sample(client, options.file, options.seeds) if options.mode == "sample" else hostile(client)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
