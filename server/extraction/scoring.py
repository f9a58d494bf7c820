"""Scores a run's records against labels, by field, with each miss and each value's confidence."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from formwork.server.extraction.certification import Outcome
from formwork.server.extraction.counts import Counts, values_of
from formwork.server.extraction.documents import Document
from formwork.server.extraction.labelled import LabelIndex, Labelled
from formwork.server.extraction.records import Keys, Record, RecordId, evidence_under


@dataclass(frozen=True)
class Miss:
    id: RecordId
    field: str
    given: str | None
    """The extracted value that did not match its label, as JSON. None if nothing was extracted."""
    expected: str | None
    confidence: float


class Scorer:
    def __init__(self, labels: Iterable[Labelled]) -> None:
        self.labels = LabelIndex(labels)
        records = [label.expected for label in self.labels.all if isinstance(label.expected, dict)]
        self.labelled_keys = {key for record in records for key in record}
        self.outcomes: list[Outcome] = []
        self.right_documents = 0
        """How many documents have every value right, and lack none."""
        self.documents = 0
        self.texts: set[str | None] = set()
        """The texts of the documents that were scored. A document that is a file has None."""
        self.fields: dict[str, Counts] = defaultdict(Counts)
        self.misses: list[Miss] = []

    @property
    def total(self) -> Counts:
        return sum(self.fields.values(), Counts())

    def documents_passing(self, confidence: float) -> int:
        """Counts the documents that have extracted values, all with at least this confidence."""
        lowest: dict[Any, float] = {}
        for outcome in self.outcomes:
            lowest[outcome.document] = min(lowest.get(outcome.document, 1), outcome.confidence)
        return sum(each >= confidence for each in lowest.values())

    def add(self, document: Document, record: Record) -> None:
        """Scores a document's record against its label. A document that failed has missed all its values."""
        if (label := self.labels.find(document)) is None:
            return
        misses = len(self.misses)
        self.texts.add(document.text)
        given, expected = defaultdict(list), defaultdict(list)
        for field, place, value in values_of(record.value):
            # A field that no label has is not scored.
            if not field or field[0] in self.labelled_keys:
                given[field].append((value, place))
        for field, _, value in values_of(label.expected):
            expected[field].append(value)
        for field in expected | given:
            self._score(record, field, given[field], expected[field])
        self.right_documents += len(self.misses) == misses
        self.documents += 1

    def _score(self, record: Record, field: Keys, given: list[tuple[str, Keys]], expected: list[str]) -> None:
        name = ".".join(map(str, field)) or "value"
        counts, extra = self.fields[name], []
        for value, place in given:
            confidence = _confidence(record, place)
            self.outcomes.append(Outcome(self.documents, confidence, value in expected, place))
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


def _confidence(record: Record, keys: Keys) -> float:
    """Returns the lowest confidence among a record's values at the path `keys`.

    The result is rounded as in the output table, so that a threshold can be applied to that table.
    """
    return min((round(item.confidence, 4) for item in evidence_under(record.evidence, keys)), default=0.0)
