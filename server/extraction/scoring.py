"""Scoring records against labels.

The unit is a value that is not null. A list's items count whole and in any order.
"""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, zip_longest
from pathlib import PurePath
from typing import Any

from formwork.server.extraction.documents import Document
from formwork.server.extraction.labelled import Labelled
from formwork.server.extraction.records import ExtractionError, Keys, Record, RecordId, evidence_under


@dataclass
class Counts:
    right: int = 0
    wrong: int = 0
    """The label has another value."""
    invented: int = 0
    """The label has no value, or fewer items."""
    missed: int = 0
    """The record has no value, or fewer items."""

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


@dataclass(frozen=True)
class Miss:
    id: RecordId
    field: str
    given: str | None
    """As JSON, like `expected`. None if there is no value."""
    expected: str | None
    confidence: float


@dataclass(frozen=True)
class Threshold:
    confidence: float
    precision: float
    passing: int
    """How many of the given values have that confidence or more."""


class Scorer:
    def __init__(self, labels: Iterable[Labelled]) -> None:
        """A label belongs to the document with its id or file name, or without an id, with its text."""
        self._labels: dict[tuple[str, str | None], Labelled] = {}
        for label in labels:
            if label.id is None and label.text is None:
                raise ExtractionError(f"{label.place} has neither an id nor a text")
            key = ("text", label.text) if label.id is None else ("id", str(label.id))
            if (first := self._labels.setdefault(key, label)).expected != label.expected:
                raise ExtractionError(f"{label.place} and {first.place} label one document differently")
        records = [label.expected for label in self._labels.values() if isinstance(label.expected, dict)]
        self.labelled_keys = {key for record in records for key in record}
        self._unused = set(self._labels)
        self._confidences: list[tuple[float, bool]] = []
        self.documents = 0
        self.texts: set[str | None] = set()
        """Those of the documents that were scored, where they are rows of a table."""
        self.fields: dict[str, Counts] = defaultdict(Counts)
        self.misses: list[Miss] = []

    @property
    def total(self) -> Counts:
        return sum(self.fields.values(), Counts())

    @property
    def unused_labels(self) -> list[Labelled]:
        return [label for key, label in self._labels.items() if key in self._unused]

    def add(self, document: Document, record: Record) -> None:
        """A document that failed has missed all its values."""
        names = [str(document.id), PurePath(str(document.id)).name]
        keys = [*(("id", name) for name in names), ("text", document.text)]
        if (key := next((key for key in keys if key in self._labels), None)) is None:
            return
        self._unused.discard(key)
        self.documents += 1
        self.texts.add(document.text)
        given, expected = defaultdict(list), defaultdict(list)
        for field, place, value in _values(record.value):
            # A field that no label has is not scored.
            if not field or field[0] in self.labelled_keys:
                given[field].append((value, _confidence(record, place)))
        for field, _, value in _values(self._labels[key].expected):
            expected[field].append(value)
        for field in expected | given:
            self._score(record, field, given[field], expected[field])

    def threshold(self, precision: float) -> Threshold | None:
        """The lowest confidence from which on the values have that precision, if there is one."""
        best, right, passing = None, 0, 0
        for confidence, tied in groupby(sorted(self._confidences, reverse=True), key=lambda pair: pair[0]):
            outcomes = [is_right for _, is_right in tied]
            right, passing = right + sum(outcomes), passing + len(outcomes)
            if right / passing >= precision:
                best = Threshold(confidence, right / passing, passing)
        return best

    def _score(
        self, record: Record, field: Keys, given: list[tuple[str, float]], expected: list[str]
    ) -> None:
        name = ".".join(map(str, field)) or "value"
        counts, extra = self.fields[name], []
        for value, confidence in given:
            self._confidences.append((confidence, value in expected))
            if value in expected:
                expected.remove(value)
                counts.right += 1
            else:
                extra.append((value, confidence))
        for said, wanted in zip_longest(extra, expected):
            counts.wrong += bool(said and wanted)
            counts.invented += wanted is None
            counts.missed += said is None
            # For a value that was missed, the confidence is that of the null in its place.
            miss = said or (None, 0.0 if given else _confidence(record, field))
            self.misses.append(Miss(record.id, name, miss[0], wanted, miss[1]))


def _values(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Keys, str]]:
    """Each value's field, its own place, and its JSON in a form in which equal values are equal text."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _values(member, (*keys, key))
    elif isinstance(value, list):
        yield from ((keys, (*keys, index), _comparable(item)) for index, item in enumerate(value))
    elif value is not None and value != "":
        yield keys, keys, _comparable(value)


def _comparable(value: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(member) for key, member in value.items() if member is not None}
        if isinstance(value, list):
            return [plain(item) for item in value]
        if isinstance(value, float) and value.is_integer():
            return int(value)
        return " ".join(value.split()) if isinstance(value, str) else value

    return unicodedata.normalize("NFC", json.dumps(plain(value), sort_keys=True, ensure_ascii=False))


def _confidence(record: Record, keys: Keys) -> float:
    """Rounded as a table has it, so that a threshold can be applied to the table."""
    return min((round(item.confidence, 4) for item in evidence_under(record, keys)), default=0.0)
