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
from statistics import fmean
from typing import Any, NamedTuple

from formwork.server.tuning.rows import Row

SWAPPED_SHARE = 0.5
SHORTENED_SHARE = 0.7
_KEPT_SHARE = 0.25
"""The share of the lines without a labelled value that a shortened training text keeps, as distractors."""
_COPIED_SHARE = 0.8
"""The share of a field's labels that must occur in their texts for the field to count as copied from them."""

Field = tuple[str, ...]


class _Slot(NamedTuple):
    """A string value that occurs exactly once in its training text, and so can be swapped for another."""

    keys: tuple[str | int, ...]
    kind: Hashable
    """The group within which training strings are swapped: the field, and the enum values beside it."""
    start: int
    end: int


class Variations:
    """Makes altered copies of training rows, whose records are still right for their texts.

    A value that is not copied from its text, such as a count or a date in another form, could depend on any
    part of it. A row that has one is never altered.
    """

    def __init__(self, rows: Sequence[Row], schema: Any) -> None:
        self._options = set(_options(schema))
        self._values: dict[Hashable, list[str]] = defaultdict(list)
        found: dict[Field, list[bool]] = defaultdict(list)
        for row in rows:
            for slot in self._slots(row):
                self._values[slot.kind].append(row.text[slot.start : slot.end])
            for field, value in _scalars(row.record):
                found[field].append(bool(_places(value, row.text)))
        self._copied_fields = {field for field, each in found.items() if fmean(each) >= _COPIED_SHARE}

    def vary(self, row: Row, chance: random.Random) -> Row:
        """Augments a training row: swaps some values, in text and record, for those of other rows."""
        text, record = row.text, copy.deepcopy(row.record)
        for slot in sorted(self._slots(row), key=lambda slot: -slot.start):
            if chance.random() < SWAPPED_SHARE:
                value, holder = chance.choice(self._values[slot.kind]), record
                for key in slot.keys[:-1]:
                    holder = holder[key]
                holder[slot.keys[-1]] = value
                text = text[: slot.start] + value + text[slot.end :]
        varied = Row(row.place, text, record)
        return varied if self._is_copied(row) and self._is_copied(varied) else row

    def shorten(self, row: Row, chance: random.Random) -> Row:
        """Augments a training row by dropping lines that hold no labelled value.

        A row with an enum's value or a boolean stays whole, since any line could decide that.
        """
        values = [value for _, value in _scalars(row.record)]
        may_shorten = values and self._is_copied(row) and not any(map(self._is_choice, values))
        if not may_shorten or chance.random() >= SHORTENED_SHARE:
            return row
        needed = set[int]()
        for place in (place for value in values for place in _places(value, row.text)):
            first, last = (row.text.count("\n", 0, offset) for offset in place)
            # The line before a value often names it.
            needed.update(range(first - 1, last + 1))
        lines = enumerate(row.text.split("\n"))
        kept = (line for number, line in lines if number in needed or chance.random() < _KEPT_SHARE)
        return Row(row.place, "\n".join(kept), row.record)

    def _is_copied(self, row: Row) -> bool:
        return all(
            self._is_choice(value) or (field in self._copied_fields and _places(value, row.text))
            for field, value in _scalars(row.record)
        )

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
        """Yields each non-enum string of a record, with its path and the enums and booleans around it."""
        if not keys or isinstance(keys[-1], int):
            choices += tuple(each for each in _scalars(value, in_lists=False) if self._is_choice(each[1]))
        if isinstance(value, dict | list):
            for key, member in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self._strings(member, (*keys, key), choices)
        elif isinstance(value, str) and value and not self._is_choice(value):
            yield keys, value, choices

    def _is_choice(self, value: Any) -> bool:
        return isinstance(value, bool) or (isinstance(value, str) and value in self._options)


def _places(value: Any, text: str) -> list[tuple[int, int]]:
    """Finds a value's letters and digits in a text, under any punctuation, but not inside a longer number."""
    letters = re.sub(r"\W", "", str(value))
    before, after = r"(?<!\d)" * letters[:1].isdigit(), r"(?!\d)" * letters[-1:].isdigit()
    pattern = before + r"\W*".join(letters) + "0*" * isinstance(value, float) + after
    return [each.span() for each in re.finditer(pattern, text)] if letters else []


def _scalars(value: Any, field: Field = (), in_lists: bool = True) -> Iterator[tuple[Field, Any]]:
    """Yields each of a record's values that is not null or empty, with its field."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _scalars(member, (*field, key), in_lists)
    elif isinstance(value, list):
        for item in value if in_lists else ():
            yield from _scalars(item, field)
    elif value not in (None, ""):
        yield field, value


def _options(node: Any) -> Iterator[str]:
    """Yields every string that a schema lists in an `enum` or a `const`."""
    if isinstance(node, dict):
        listed = node["enum"] if isinstance(node.get("enum"), list) else [node.get("const")]
        yield from (option for option in listed if isinstance(option, str))
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _options(child)
