"""Precision, recall and F1 of records against labels, for `extract`, `tune` and `bench`.

The unit is a value that is neither null nor empty. A list's items count whole and in any order.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from formwork.server.extraction.records import Keys, comparable


@dataclass
class Counts:
    right: int = 0
    wrong: int = 0
    """How many extracted values differ from the labelled value of their field."""
    invented: int = 0
    """How many extracted values have no counterpart in the labelled record, extra list items included."""
    missed: int = 0
    """How many labelled values the record lacks, missing list items included."""

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def given(self) -> int:
        return self.right + self.wrong + self.invented

    @property
    def expected(self) -> int:
        return self.right + self.wrong + self.missed

    @property
    def precision(self) -> float | None:
        return self.right / self.given if self.given else None

    @property
    def recall(self) -> float | None:
        return self.right / self.expected if self.expected else None

    @property
    def f1(self) -> float | None:
        return 2 * self.right / (self.given + self.expected) if self.given + self.expected else None


def count_values(given: Any, expected: Any) -> Counts:
    """Compares one record with its label."""
    said, wanted = (
        Counter((field, text) for field, _, text in values_of(record)) for record in (given, expected)
    )
    extra, lacking = (
        Counter(field for field, _ in each.elements()) for each in (said - wanted, wanted - said)
    )
    wrong, invented, missed = extra & lacking, extra - lacking, lacking - extra
    return Counts((said & wanted).total(), wrong.total(), invented.total(), missed.total())


def values_of(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Keys, str]]:
    """Yields a record's values and whole list items, each as its field, its path and canonical JSON."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from values_of(member, (*keys, key))
    elif isinstance(value, list):
        yield from ((keys, (*keys, index), comparable(item)) for index, item in enumerate(value))
    elif value is not None and value != "":
        yield keys, keys, comparable(value)
