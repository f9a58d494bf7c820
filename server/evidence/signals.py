"""The features of an extracted value from which its confidence is computed."""

from collections import Counter, defaultdict
from typing import Literal, NamedTuple

from formwork.grammar.protocols import Intervention
from formwork.server.evidence.beliefs import Likelihood
from formwork.server.evidence.leaves import Path, item_of, key_of
from formwork.server.evidence.occurrences import Match
from formwork.server.evidence.spans import Origin

Kind = Literal["text", "number", "choice", "null", "fixed"]
"""The kind of a value, as confidence treats it.

A choice is an enum's value or a boolean. A value is fixed where the model had no say in it.
"""
Presence = Literal["present", "altered", "partial", "absent"]
"""Whether the source has a value. A string is `altered` if it is there in a form that no schema asks for."""

MAX_RIVALS = 16
"""How many later values' source passages each value's passage is checked against for overlap."""


class Observed(NamedTuple):
    """A value of a reply, with what was observed while the model wrote it."""

    path: Path
    text: bytes
    kind: Kind
    likelihood: Likelihood
    shares: dict[bytes, float] | None
    intervention: Intervention | None


class Signals(NamedTuple):
    """The facts about a value from which its confidence is computed."""

    kind: Kind
    probability: float
    null: float
    intervention: str | None
    presence: Presence | None
    """Whether the source text has the value.

    None where it needn't: for an enum, a boolean or beside an image.
    """
    label: float
    """How well the words beside the value's passage name its field, from 0 to 1."""
    claim: float
    """A value's share of the probability of all values that quote overlapping passages.

    1 if no other does.
    """
    item_misses: float
    """The share of the other strings and numbers in a value's array item that the source text lacks."""


def signals_of(
    values: list[Observed], origins: list[Origin | None], formatted: set[str], has_images: bool
) -> list[Signals]:
    """Computes the signals of all values of one document.

    `formatted` has the keys with a format or pattern.
    """
    copied = [
        origin if value.kind in ("text", "number") else None
        for value, origin in zip(values, origins, strict=True)
    ]
    presences = [
        _presence(value, origin, formatted, has_images) for value, origin in zip(values, copied, strict=True)
    ]
    items = [item_of(value.path) for value in values]
    sizes = Counter(item for item, presence in zip(items, presences, strict=True) if item and presence)
    misses = Counter(
        item for item, presence in zip(items, presences, strict=True) if item and _is_miss(presence)
    )
    claims = _claims(values, copied)
    return [
        Signals(
            value.kind,
            *value.likelihood,
            value.intervention.kind if value.intervention else None,
            presence,
            origin.label if origin else 0.0,
            claims.get(index, 1.0),
            (misses[item] - _is_miss(presence)) / max(sizes[item] - bool(presence), 1) if item else 0.0,
        )
        for index, (value, origin, presence, item) in enumerate(
            zip(values, copied, presences, items, strict=True)
        )
    ]


def _presence(
    value: Observed, origin: Origin | None, formatted: set[str], has_images: bool
) -> Presence | None:
    if origin is None:
        return "absent" if value.kind in ("text", "number") and not has_images else None
    if origin.match is Match.PARTIAL:
        return "partial"
    is_plain = value.kind == "text" and key_of(value.path) not in formatted
    return "altered" if is_plain and origin.match is Match.CONVERTED else "present"


def _is_miss(presence: Presence | None) -> bool:
    return presence not in (None, "present")


def _claims(values: list[Observed], origins: list[Origin | None]) -> dict[int, float]:
    weights = [value.likelihood.probability + 0.01 for value in values]
    passages = sorted((origin.start, origin.end, index) for index, origin in enumerate(origins) if origin)
    contested: dict[int, float] = defaultdict(float)
    for place, (_, end, index) in enumerate(passages, 1):
        for start, _, other in passages[place : place + MAX_RIVALS]:
            if start >= end:
                break
            contested[index] += weights[other]
            contested[other] += weights[index]
    return {index: weights[index] / (weights[index] + others) for index, others in contested.items()}
