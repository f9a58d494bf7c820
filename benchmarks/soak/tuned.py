"""Soak requests for an adapter that `formwork tune` wrote."""

import random
from typing import Any

from benchmarks.soak.cases import CHAT, TOWN, TOWNS, Case, chat, conforms, word

ADAPTER = "tuned"
"""The name that the adapter is served under."""


def _is_calibrated(_: Any, evidence: list[Any]) -> bool:
    return all(0 <= item["confidence"] <= 1 and isinstance(item["review"], bool) for item in evidence)


def tuned_cases(schema: dict[str, Any], rng: random.Random) -> list[Case]:
    """Requests with the adapter's own schema, with no schema, and with another, which must be refused."""
    text = f"{word(rng)} wants a table for two in {rng.choice(TOWNS)}."
    # A description may differ from the tuned schema's, and a new one misses the server's caches.
    described = schema | {"description": word(rng)}
    body = chat(text, model=ADAPTER, structured_outputs={"json": described}, evidence=True, max_tokens=80)
    return [
        Case("tuned", CHAT, body, conforms(schema), may_be_cut=True, is_evidence_right=_is_calibrated),
        Case("plain adapter", CHAT, chat(text, model=ADAPTER, min_tokens=8, max_tokens=8), len),
        Case("not the tuned schema", CHAT, chat(text, model=ADAPTER, structured_outputs={"json": TOWN})),
    ]
