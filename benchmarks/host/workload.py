"""The host-overhead benchmark's prompts and scripted replies. The prose is Python's own manual."""

import json
import random
import re
from collections.abc import Iterator
from functools import cache
from pydoc_data.topics import topics
from typing import NamedTuple

_ITEM = {"product": {"type": "string"}, "quantity": {"type": "integer"}}
_FIELDS = {
    "customer_name": {"type": "string"},
    "order_number": {"type": "integer"},
    "items": {
        "type": "array",
        "items": {"type": "object", "properties": _ITEM, "required": [*_ITEM], "additionalProperties": False},
    },
    "shipping": {"enum": ["standard", "express", "overnight"]},
    "gift_wrap": {"type": "boolean"},
    "summary": {"type": "string"},
}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}


class Exchange(NamedTuple):
    prompt: str
    reply: str


@cache
def _words() -> list[str]:
    return re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values()))


def _passage(chance: random.Random, fewest: int, most: int) -> str:
    start = chance.randrange(len(_words()) - most)
    return " ".join(_words()[start : start + chance.randint(fewest, most)])


def conversations(chance: random.Random) -> Iterator[Exchange]:
    while True:
        yield Exchange(_passage(chance, 60, 160), _passage(chance, 60, 160))


def orders(chance: random.Random) -> Iterator[Exchange]:
    """Yields invented orders and their JSON replies. Every value but the summary is in the prompt."""
    while True:
        name, number = _passage(chance, 2, 2).title(), chance.randrange(10**5)
        items = [(_passage(chance, 1, 4), chance.randint(1, 20)) for _ in range(chance.randint(1, 3))]
        shipping, wrapped = chance.choice(["standard", "express", "overnight"]), chance.random() < 0.5
        wanted = " and ".join(f"{product}, quantity {quantity}" for product, quantity in items)
        prompt = (
            f"{_passage(chance, 40, 120)}\nThis is {name}. For order {number} I need {wanted}, "
            f"by {shipping} shipping, {'with' if wrapped else 'without'} gift wrap."
        )
        listed = [dict(zip(_ITEM, item, strict=True)) for item in items]
        values = [name, number, listed, shipping, wrapped, _passage(chance, 10, 30)]
        yield Exchange(prompt, json.dumps(dict(zip(_FIELDS, values, strict=True))))
