"""Picks the labelled examples that are nearest to a document, to show the model as earlier turns."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from formwork.server.extraction.labelled import Labelled
from formwork.server.extraction.records import ExtractionError
from formwork.server.extraction.schema import RecordSchema

DEFAULT_SHOTS = 8
DEFAULT_CHARACTERS = 2500
"""The default most characters of the few-shot examples picked for a document, which are not cached."""
SHARED_CHARACTERS = 8000
"""A set of examples of up to this many characters is shown whole, as a prefix that is computed once."""
_GRAM = 4
_COMPARED_CHARACTERS = 4000


@dataclass(frozen=True)
class Example:
    text: str
    answer: str

    @property
    def size(self) -> int:
        return len(self.text) + len(self.answer)


class Examples:
    def __init__(self, rows: Iterable[Labelled], schema: RecordSchema, shots: int | None = None) -> None:
        """Indexes labelled rows as examples.

        `shots` is how many to show: by default, as many as are cheap.
        """
        self.all = [_example(row, schema) for row in rows]
        if not self.all:
            raise ExtractionError("the examples have no rows")
        self.shots = shots
        self._size = sum(example.size for example in self.all)

    def shown_for(self, text: str, characters: int) -> list[Example]:
        """Picks the few-shot examples for a document that fit in `characters`.

        The most similar comes last.
        """
        all_wanted = len(self.all) <= self.shots if self.shots else self._size <= SHARED_CHARACTERS
        if all_wanted and self._size <= characters:
            return self.all
        shown: list[Example] = []
        used = 0
        for example in self.nearest(text, self.shots or DEFAULT_SHOTS):
            limit = min(characters, DEFAULT_CHARACTERS) if shown and not self.shots else characters
            if used + example.size <= limit:
                shown.append(example)
                used += example.size
        return shown[::-1]

    def nearest(self, text: str, count: int) -> list[Example]:
        """Returns the examples most like a text by BM25, the nearest first. Ties keep the file's order."""
        scores = self._index.get_scores(_terms(text))
        return [self.all[index] for index in np.argsort(-scores, kind="stable")[:count]]

    @cached_property
    def _index(self) -> Any:
        import bm25s

        index = bm25s.BM25()
        index.index([_terms(example.text) for example in self.all], show_progress=False)
        return index


def _terms(text: str) -> list[str]:
    """Splits a text into character n-grams for BM25, which match across inflections, typos and scripts."""
    words = " ".join(re.findall(r"\w+", text[:_COMPARED_CHARACTERS].casefold()))
    padded = f" {words} "
    return [padded[start : start + _GRAM] for start in range(max(len(padded) - _GRAM + 1, 1))]


def _example(row: Labelled, schema: RecordSchema) -> Example:
    if not (row.text and row.text.strip()):
        raise ExtractionError(f"{row.place} has no text")
    # People write null, or leave a cell empty, for an optional field that the schema wants absent.
    expected = schema.as_written(row.expected, drop_nulls=not schema.validator.is_valid(row.expected))
    # An answer that the constraint forbids would teach the model what it can't write.
    if objection := schema.objection(expected):
        raise ExtractionError(f"{row.place} does not follow the schema: {objection}")
    return Example(row.text, json.dumps(expected, ensure_ascii=False))
