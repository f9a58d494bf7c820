"""Finds what a request shares with earlier ones, without tokenizing it, to pick a replica for it."""

import json
import re
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from formwork.server.prompts.billing import BILLING_HEADER
from formwork.server.tenants import end_user

SHARED_FIELDS = ("cache_salt", "model", "instructions", "system")
"""The request fields that start the prompt prefix that all users of one API key share in the cache."""
PRIVATE_FIELDS = ("state", "messages", "input", "prompt")
CONSTRAINT_FIELDS = (
    *("response_format", "text", "tools", "structured_outputs", "output_config", "output_format"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("regex", "ebnf", "grammar", "json_schema"),
)
PREFIX_STEP = 128
"""The block size, in characters, in which the cluster's router compares prompts' prefixes."""
LONGEST_PREFIX = 512 * PREFIX_STEP
COMPILE_WORTH = 1024
"""The router's score for a replica that has a request's grammar compiled, in characters of cached prompt."""

STORED_ID = re.compile(r"[a-z]+_([a-z0-9]+)_[0-9a-f]+")


@dataclass(frozen=True)
class Affinity:
    owner: str | None = None
    """The replica that stores an earlier response which the request names."""
    keys: dict[int, int] = field(default_factory=dict)
    """Hashes of a request's grammar and prompt prefixes, each with the work that a cache hit saves."""


def find_owner(body: dict[str, Any]) -> str | None:
    """Returns the replica that holds a stored response which the request names. Its name is in the id."""
    items = body.get("input")
    references = [body.get("previous_response_id")] + [
        item.get("id")
        for item in (items if isinstance(items, list) else ())
        if isinstance(item, dict) and item.get("type") in (None, "item_reference") and "role" not in item
    ]
    for reference in references:
        if isinstance(reference, str) and (match := STORED_ID.fullmatch(reference)):
            return match[1]
    return None


def cache_keys(body: dict[str, Any], tenant: str = "") -> dict[int, int]:
    """Hashes a request's grammar and prompt prefixes, to find a replica that has them cached.

    Tenants and users get separate hashes, or the choice of a replica would confirm a guess at a prompt.
    """
    keys = {}
    if constraint := _serialized(body, CONSTRAINT_FIELDS):
        keys[hash((tenant, constraint))] = COMPILE_WORTH + len(constraint)
    turns: Any = body.get("messages") or body.get("input")
    system = list(takewhile(_is_system, turns)) if isinstance(turns, list) else []
    if system:
        body = body | {"messages": turns[len(system) :], "input": None}
    shared = _serialized(body, SHARED_FIELDS) + "".join(
        json.dumps(each, ensure_ascii=False) for each in system
    )
    prompt = (
        BILLING_HEADER.sub("", shared[:LONGEST_PREFIX]) + end_user(body) + _serialized(body, PRIVATE_FIELDS)
    )
    prompt = prompt[:LONGEST_PREFIX]
    key = hash(tenant)
    for end in range(PREFIX_STEP, len(prompt) + 1, PREFIX_STEP):
        # Chained, so that a key stands for the whole prefix.
        key = hash((key, prompt[end - PREFIX_STEP : end]))
        keys[key] = PREFIX_STEP
    return keys


def _is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")


def _serialized(body: dict[str, Any], names: tuple[str, ...]) -> str:
    return "".join(json.dumps(body[name], ensure_ascii=False) for name in names if body.get(name))
