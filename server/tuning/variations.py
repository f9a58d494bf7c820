"""More training rows from the same labels: a value is swapped, in text and record, for another row's.

A model that sees the same few rows again and again learns them by heart. With the values swapped, it
has to learn to copy them from the text.
"""

import copy
import random
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from formwork.server.tuning.rows import Row

SWAPPED_SHARE = 0.5


class _Slot(NamedTuple):
    """A string of a record that stands once in its text."""

    keys: tuple[str | int, ...]
    kind: Hashable
    """Its field, and the choices beside it, such as an entity's type."""
    start: int
    end: int


class Variations:
    def __init__(self, rows: Sequence[Row], schema: Any) -> None:
        self._options = set(_options(schema))
        self._values: dict[Hashable, list[str]] = defaultdict(list)
        for row in rows:
            for slot in self._slots(row):
                self._values[slot.kind].append(row.text[slot.start : slot.end])

    def vary(self, row: Row, chance: random.Random) -> Row:
        text, record = row.text, copy.deepcopy(row.record)
        for slot in sorted(self._slots(row), key=lambda slot: -slot.start):
            if chance.random() < SWAPPED_SHARE:
                value, holder = chance.choice(self._values[slot.kind]), record
                for key in slot.keys[:-1]:
                    holder = holder[key]
                holder[slot.keys[-1]] = value
                text = text[: slot.start] + value + text[slot.end :]
        return Row(row.place, text, record)

    def _slots(self, row: Row) -> list[_Slot]:
        found, taken = [], []
        for keys, value, choices in self._strings(row.record, (), ()):
            places = [each.span() for each in re.finditer(rf"(?<!\w){re.escape(value)}(?!\w)", row.text)]
            taken += places
            if len(places) == 1 and keys:
                found.append(
                    _Slot(keys, (tuple(key for key in keys if isinstance(key, str)), choices), *places[0])
                )
        return [
            slot for slot in found if sum(start < slot.end and slot.start < end for start, end in taken) == 1
        ]

    def _strings(
        self, value: Any, keys: tuple[Any, ...], choices: tuple[Any, ...]
    ) -> Iterator[tuple[Any, str, Any]]:
        if isinstance(value, dict):
            own = tuple((key, each) for key, each in value.items() if self._is_choice(each))
            for key, member in value.items():
                yield from self._strings(member, (*keys, key), choices + own)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield from self._strings(item, (*keys, index), choices)
        elif isinstance(value, str) and value and not self._is_choice(value):
            yield keys, value, choices

    def _is_choice(self, value: Any) -> bool:
        return isinstance(value, bool) or (isinstance(value, str) and value in self._options)


def _options(node: Any) -> Iterator[str]:
    """Every string that the schema lists as an option."""
    if isinstance(node, dict):
        listed = node["enum"] if isinstance(node.get("enum"), list) else [node.get("const")]
        yield from (option for option in listed if isinstance(option, str))
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _options(child)
