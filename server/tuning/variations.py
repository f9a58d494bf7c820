"""More training rows from the same labels.

A model that sees the same few rows again and again learns them by heart. With a value swapped, in text and
record, for another row's, it has to learn to copy. And with some of the lines left out that hold no value,
there is time for more rows.
"""

import copy
import random
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from formwork.server.tuning.rows import Row

SWAPPED_SHARE = 0.5
SHORTENED_SHARE = 0.7
_KEPT_SHARE = 0.25
"""The share of the lines without a value that stay, so that the model still has to choose among lines."""


class _Slot(NamedTuple):
    """A string of a record that stands once in its text."""

    keys: tuple[str | int, ...]
    kind: Hashable
    """The string's field, and the enum values beside it, such as an entity's type."""
    start: int
    end: int


class Variations:
    """Makes altered copies of training rows, whose records are still right for their texts."""

    def __init__(self, rows: Sequence[Row], schema: Any) -> None:
        self._options = set(_options(schema))
        self._values: dict[Hashable, list[str]] = defaultdict(list)
        for row in rows:
            for slot in self._slots(row):
                self._values[slot.kind].append(row.text[slot.start : slot.end])

    def vary(self, row: Row, chance: random.Random) -> Row:
        """The row with some of its values swapped for other rows' values of the same field."""
        text, record = row.text, copy.deepcopy(row.record)
        for slot in sorted(self._slots(row), key=lambda slot: -slot.start):
            if chance.random() < SWAPPED_SHARE:
                value, holder = chance.choice(self._values[slot.kind]), record
                for key in slot.keys[:-1]:
                    holder = holder[key]
                holder[slot.keys[-1]] = value
                text = text[: slot.start] + value + text[slot.end :]
        return Row(row.place, text, record)

    def shorten(self, row: Row, chance: random.Random) -> Row:
        """The row with fewer lines. It stays whole unless its text shows where every value comes from."""
        values, lines = list(_scalars(row.record)), row.text.split("\n")
        if not values or any(map(self._is_choice, values)) or chance.random() >= SHORTENED_SHARE:
            return row
        letters = [_letters(line) for line in lines]
        line_of = [number for number, each in enumerate(letters) for _ in each]
        text, needed = "".join(letters), set[int]()
        for value in (_letters(str(value)) for value in values):
            if not (value and value in text):
                return row
            for found in re.finditer(f"(?={value})", text):
                # The line before a value often names it.
                needed.update(range(line_of[found.start()] - 1, line_of[found.start() + len(value) - 1] + 1))
        kept = (
            line for number, line in enumerate(lines) if number in needed or chance.random() < _KEPT_SHARE
        )
        return Row(row.place, "\n".join(kept), row.record)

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


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text)


def _scalars(value: Any) -> Iterator[Any]:
    """A record's values that are not null."""
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _scalars(member)
    elif value is not None:
        yield value


def _options(node: Any) -> Iterator[str]:
    """Every string that the schema lists as an option."""
    if isinstance(node, dict):
        listed = node["enum"] if isinstance(node.get("enum"), list) else [node.get("const")]
        yield from (option for option in listed if isinstance(option, str))
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _options(child)
