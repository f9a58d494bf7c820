"""The requests of a soak, each with what makes its answer right."""

import json
import random
import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jsonschema_rs

from benchmarks.soak.server import KEYS

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
DECISIONS = "/v1/systemone"
CHECK = "/v1/grammar/check"
TOWNS = ("Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Quito", "Accra", "Porto")
TOWN = {
    "type": "object",
    "properties": {"town": {"enum": list(TOWNS)}, "coastal": {"type": "boolean"}},
    "required": ["town", "coastal"],
    "additionalProperties": False,
}
# No mask can enforce uniqueItems, so this one is checked as it closes and may be rolled back.
ROUTE = {"type": "array", "items": {"enum": list(TOWNS)}, "minItems": 2, "maxItems": 3, "uniqueItems": True}


@dataclass(frozen=True)
class Case:
    kind: str
    route: str
    body: dict[str, Any] | bytes
    is_right: Callable[[str], object] | None = None
    """A soak request's test of each choice's text, or else of the body. None demands a refusal."""
    is_evidence_right: Callable[[Any, list[Any]], bool] | None = None
    """Judges the evidence, given the parsed reply. By default each value must quote a message."""
    refusals: tuple[int, ...] = (400, 413)
    """The statuses that are right when a refusal is demanded."""
    key: str = KEYS[0]
    may_be_cut: bool = False
    """Whether a soak request's reply may end at the token limit, and is then not judged."""
    leave_after: float | None = None
    method: str = "POST"
    then: "Callable[[Any, str], list[Case]] | None" = None
    """Makes the requests that follow this one, given its reply and its API key."""


def word(rng: random.Random) -> str:
    """Returns a random word, which no earlier request is likely to have had."""
    return "".join(rng.choices(string.ascii_lowercase, k=6))


def chat(text: str, **fields: Any) -> dict[str, Any]:
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    return {"model": "soak", "messages": messages, "max_tokens": 40, **fields}


def canary(town: str) -> dict[str, Any]:
    """A greedy request. If load changes its answer, sequences have touched each other's state."""
    return chat(f"Where is {town}?", temperature=0, max_tokens=8)


def conforms(schema: dict[str, Any]) -> Callable[[str], bool]:
    return lambda text: jsonschema_rs.is_valid(schema, json.loads(text))


def _document(kind: str, text: str, schema: dict[str, Any], **fields: Any) -> Case:
    body = chat(text, structured_outputs={"json": schema}, show_schema=False, **fields)
    return Case(kind, CHAT, body, conforms(schema), may_be_cut="on_length" not in fields)


def closed_object(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _quote(rng: random.Random) -> Case:
    source, key = f"{word(rng)} left {rng.choice(TOWNS)}.", word(rng)
    schema = closed_object({key: {"type": "string", "x-quote": True}}, [key])
    case = _document("quote with evidence", source, schema, evidence=True, max_tokens=60)
    return replace(case, is_right=lambda text: conforms(schema)(text) and json.loads(text)[key] in source)


def _key_order(rng: random.Random, text: str) -> Case:
    order, keys = rng.choice(["auto", "declared", "any"]), rng.sample(TOWNS, 3)
    schema = closed_object({key: {"type": "boolean"} for key in keys}, keys[1:])
    in_order = {"declared": keys, "auto": keys[1:], "any": []}[order]

    def is_right(reply: str) -> bool:
        places = [keys.index(key) for key in json.loads(reply) if key in in_order]
        return conforms(schema)(reply) and places == sorted(places)

    body = chat(text, structured_outputs={"json": schema, "key_order": order})
    return Case("key order", CHAT, body, is_right, may_be_cut=True)


def _grammar(kind: str, template: str, text: str, name: str) -> Case:
    body = chat(text, structured_outputs={"grammar": template.format(name)})
    return Case(kind, CHAT, body, re.compile(f"{name}=[0-9]").fullmatch)


def _decision(text: str, options: list[str]) -> Case:
    def is_right(reply: str) -> bool:
        answer = json.loads(reply)["answers"]["town"]
        return answer["choice"] in options and abs(sum(answer["probabilities"].values()) - 1) < 0.01

    question = {"type": "choice", "instructions": "Which town?", "criteria": dict.fromkeys(options)}
    return Case("decision", DECISIONS, {"state": text, "questions": {"town": question}}, is_right)


def _stored_response(body: dict[str, Any]) -> Case:
    def then(reply: Any, key: str) -> list[Case]:
        kind, path = "stored response", f"{RESPONSES}/{reply['id']}"
        following = {"input": "Why?", "min_tokens": 2, "max_output_tokens": 2}
        other_key = KEYS[KEYS.index(key) - 1]
        own = [
            Case(kind, RESPONSES, following | {"previous_response_id": reply["id"]}, len, may_be_cut=True),
            Case(kind, path, b"", lambda text: json.loads(text) == reply, method="GET"),
            Case(kind, path, b"", lambda text: json.loads(text)["deleted"], method="DELETE"),
        ]
        hidden = Case("another key's response", path, b"", method="GET", key=other_key, refusals=(404,))
        return [hidden, *(replace(case, key=key) for case in own)]

    return Case("responses", RESPONSES, body, conforms(TOWN), may_be_cut=True, then=then)


def generation_cases(rng: random.Random, canaries: Mapping[str, str]) -> list[Case]:
    """One valid request for each kind of constraint and each route."""
    town, number, name = rng.choice(TOWNS), rng.randrange(10**6), word(rng)
    text = f"{name}: describe {town}."
    novel = closed_object({name: {"type": "string", "pattern": f"^{name}[a-z ]+$"}}, [name])
    plain = closed_object(
        {name: {"enum": [f"{name} {each}" for each in TOWNS]}, "why": {"type": "string"}}, [name]
    )
    tool = {"type": "function", "function": {"name": name, "parameters": TOWN}}
    call = chat(text, tools=[tool], tool_choice="required", parallel_tool_calls=False, max_tokens=60)
    form = {"type": "json_schema", "schema": TOWN}
    response = {"input": text, "instructions": "Be brief.", "text": {"format": form | {"name": "town"}}}
    message = {"messages": [{"role": "user", "content": text}], "system": "Be brief.", "max_tokens": 40}
    message |= {"model": "soak", "output_config": {"format": form}}
    completion = {"prompt": text, "n": 2, "min_tokens": 6, "max_tokens": 6}
    # The long ones may outgrow the cache, and preempt requests of other kinds.
    length = rng.choice([8, 80])
    code = r"[A-Z]{2}-[0-9]{3}"
    cases = [
        Case("canary", CHAT, canary(town), lambda reply: reply.startswith(canaries[town])),
        Case("free", CHAT, chat(text, min_tokens=length, max_tokens=length), len),
        _document("schema", text, TOWN),
        _document("new pattern", text, novel, max_tokens=24, on_length="close"),
        _document("new enum", text, plain, max_tokens=24, temperature=0),
        _document("checked on close", text, ROUTE),
        _quote(rng),
        _key_order(rng, text),
        Case("regex", CHAT, chat(text, structured_outputs={"regex": code}), re.compile(code).fullmatch),
        Case("choice", CHAT, chat(text, structured_outputs={"choice": TOWNS}), TOWNS.__contains__),
        _grammar("Lark", 'start: "{}=" /[0-9]/', text, name),
        _grammar("EBNF", 'root ::= "{}=" [0-9]', text, name),
        Case("tool", CHAT, call, conforms(TOWN), may_be_cut=True),
        _stored_response(response | {"max_output_tokens": 40}),
        Case("messages", MESSAGES, message, conforms(TOWN), may_be_cut=True),
        Case("completions", COMPLETIONS, completion, len),
    ]
    return [*(_varied(case, number, rng) for case in cases), _decision(text, rng.sample(TOWNS, 2))]


def _varied(case: Case, seed: int, rng: random.Random) -> Case:
    assert isinstance(case.body, dict)
    return replace(case, body={**case.body, "seed": seed, "stream": rng.random() < 0.5})


def crowd(cache_tokens: int) -> Case:
    """Makes a request whose choices outgrow the cache together, so that one must be preempted."""
    choices = 8
    length = cache_tokens // choices
    return Case("crowd", CHAT, chat("Tell a story.", n=choices, min_tokens=length, max_tokens=length), len)


def leaving(rng: random.Random) -> Case:
    """Makes a request whose client leaves early, while it is compiling, queued or running."""
    pattern = f"{rng.randrange(10**6)}[a-z ]{{400}}"
    constraint = rng.choice([{}, {"structured_outputs": {"regex": pattern}}])
    body = chat("Tell a story.", min_tokens=100, max_tokens=100, stream=rng.random() < 0.5, **constraint)
    return Case("leaving", CHAT, body, len, leave_after=rng.choice([0.01, 0.1, 1, 3]))


def malformed(rng: random.Random) -> Case:
    bodies: list[dict[str, Any] | bytes] = [
        b"",
        b'{"messages": [{"role": "user", "content": "cut',
        b'{"messages": "\xff\xfe"}',
        b"[" * 5000 + b"]" * 5000,
        {"model": "soak"},
        chat("Hi", temperature="warm"),
        chat("Hi", max_tokens=-2),
        chat("Hi", n=10**6),
        chat("Hi", logit_bias={"99999999": 1}),
        chat("word " * 9000, stream=True),
        chat("Hi", structured_outputs={"json": {"type": "thing"}}, stream=True),
        chat("Hi", structured_outputs={"json": {"$ref": "#/$defs/missing"}}),
        chat("Hi", structured_outputs={"regex": "(unclosed"}),
        chat("Hi", structured_outputs={"grammar": "root ::= missing"}),
        chat("Hi", structured_outputs={"choice": ["a"], "regex": "b"}),
    ]
    return Case("malformed", CHAT, rng.choice(bodies))
