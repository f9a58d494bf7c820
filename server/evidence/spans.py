"""Choosing, for each value of a document, the occurrence in the source that it came from.

Where a value occurs more than once, each occurrence gets a score. It gains from the key's words beside it,
and from standing next to the rest of its array item. It loses where it is part of a date, or of a passage
that another value has.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

import numpy as np
import regex

from formwork.server.evidence.labels import Labels
from formwork.server.evidence.leaves import Path, field_of, item_of
from formwork.server.evidence.occurrences import Match, Occurrence, OccurrenceFinder

MAX_CANDIDATES = 48
"""The most occurrences of a value in the source that are scored. Those nearest to related values are kept."""

# What an occurrence loses. The key's words directly beside it gain 1, and so does the rest of its item.
PARTIAL = 0.8
IN_DATE = 0.8
IN_CODE = 0.4
INSIDE_OTHER = 0.9
SAME_AS_OTHER = 0.3
SAME_AS_OTHER_ITEM = 1.5
IN_ROW = 0.15
"""The score that a passage loses for being in a row of numbers, if its value is outside any array."""
AFTER_LAST_ITEM = 0.3
"""The score that a passage gains if it comes after the previous array item's passages in the source."""
MAX_GAP, LINE_GAP = 400, 40
"""The most characters between the passages of one array item's values, and what a line break counts as."""

_FIGURE_BEFORE = regex.compile(r"(?r)\d[ \t]{1,40}")
_FIGURE_AFTER = re.compile(r"[ \t]{1,40}[\d.,]+(?!\S)")
_CODE_BEFORE = re.compile(r"(?<=[^\W_]{2}[-/])|(?<=[^\W\d_]{3})")
_CODE_AFTER = re.compile(r"[-/][^\W_]|%")


class Wanted(NamedTuple):
    """A value of a reply whose passage in the source is to be found."""

    path: Path
    value: str | Decimal | None
    """The string or number to look for in the source text. None for a null or a boolean."""
    original: str | None = None
    """The model's original text for a value that the server rewrote."""


class Origin(NamedTuple):
    """The passage of the source text that an extracted value came from."""

    start: int
    end: int
    match: Match
    label: float
    """How well the words beside the passage agree with the value's key, from 0 to 1."""


def find_origins(finder: OccurrenceFinder, labels: Labels, values: list[Wanted]) -> list[Origin | None]:
    """Finds the source passage of each value of a JSON answer. `values` are in the answer's order."""
    return _Placement(finder, labels, values).origins()


class _Placement:
    def __init__(self, finder: OccurrenceFinder, labels: Labels, values: list[Wanted]) -> None:
        self._finder = finder
        self._labels = labels
        self._values = values
        self._candidates = [self._occurrences(each) for each in values]
        self._chosen: dict[int, Occurrence] = {}
        self._cover = np.zeros(len(finder.source), np.int32)
        """For each character of the source text, how many values' passages cover it."""
        self._takers: dict[tuple[int, int], Counter[Path]] = defaultdict(Counter)
        """For each passage of the source text, the fields whose values have been assigned to it."""
        self._items: dict[Path, list[int]] = defaultdict(list)
        """The indexes of the values in each array item, by its path.

        Values outside any array have the empty path.
        """
        for index, each in enumerate(values):
            if self._candidates[index]:
                self._items[item_of(each.path)].append(index)

    def origins(self) -> list[Origin | None]:
        for index, candidates in enumerate(self._candidates):
            if len(candidates) == 1:
                self._take(index, candidates[0], 1)
        # The second round lets an early value give way to what later ones have taken.
        for _ in range(2):
            self._place_all()
        for members in self._items.values():
            self._order_equals(members)
        return [self._origin(index) for index in range(len(self._values))]

    def _occurrences(self, wanted: Wanted) -> list[Occurrence]:
        if wanted.value is None:
            return []
        if (found := self._finder.find(wanted.value)) or not wanted.original:
            return found
        written = self._finder.find(wanted.original)
        return [each._replace(match=Match.CONVERTED) for each in written if each.match is not Match.PARTIAL]

    def _place_all(self) -> None:
        previous_end = 0
        for item, members in self._items.items():
            # The rarest value of an item shows best where the item stands.
            for index in sorted(members, key=lambda index: len(self._candidates[index])):
                if len(self._candidates[index]) > 1:
                    self._place(index, members if item else [], previous_end if item else 0)
            if item:
                previous_end = max(self._chosen[index].end for index in members)

    def _place(self, index: int, item: list[int], previous_end: int) -> None:
        if index in self._chosen:
            self._take(index, self._chosen[index], -1)
        others = [self._chosen[other] for other in item[:MAX_CANDIDATES] if other in self._chosen]
        candidates = self._candidates[index]
        middle = bisect_left(candidates, (others[0].start if others else previous_end,))
        first = max(min(middle - MAX_CANDIDATES // 2, len(candidates) - MAX_CANDIDATES), 0)

        def score(each: Occurrence) -> float:
            follows = each.start >= previous_end
            company = (
                self._closeness(each, others) + AFTER_LAST_ITEM * follows if item else -self._in_row(each)
            )
            return self._own_score(index, each) + company

        self._take(index, max(candidates[first : first + MAX_CANDIDATES], key=score), 1)

    def _order_equals(self, members: list[int]) -> None:
        """Gives equal values of an array item their passages in order, unless nearby words say otherwise."""
        equals = defaultdict(list)
        for index in members:
            equals[self._values[index].value].append(index)
        for group in (group for group in equals.values() if len(group) > 1):
            chosen = [self._chosen[index] for index in group]
            ordered = sorted(chosen, key=lambda each: each.start)
            if sum(map(self._label, group, ordered)) >= sum(map(self._label, group, chosen)):
                self._chosen.update(zip(group, ordered, strict=True))

    def _label(self, index: int, occurrence: Occurrence) -> float:
        return self._labels.agreement(self._values[index].path, occurrence.start, occurrence.end)

    def _take(self, index: int, occurrence: Occurrence, count: int) -> None:
        """Assigns a passage of the source text to a value (`count` 1), or undoes that (`count` -1)."""
        start, end, _ = self._chosen[index] = occurrence
        self._cover[start:end] += count
        self._takers[start, end] += Counter({field_of(self._values[index].path): count})
        if count < 0:
            del self._chosen[index]

    def _own_score(self, index: int, occurrence: Occurrence) -> float:
        start, end, match = occurrence
        source, path = self._finder.source, self._values[index].path
        is_figure = source[start].isdigit()
        takers, label = self._takers[start, end], self._label(index, occurrence)
        # `SUBTOTAL` resembles `total`, but is no label of it where there is a subtotal.
        if label and any(self._labels.agreement(other, start, end) > label for other in islice(takers, 4)):
            label = 0.0
        return (
            label
            - PARTIAL * (match is Match.PARTIAL)
            - IN_DATE * self._finder.dates.covers(start, end)
            - IN_CODE
            * bool(is_figure and (_CODE_BEFORE.match(source, start) or _CODE_AFTER.match(source, end)))
            - INSIDE_OTHER * self._is_inside_other(start, end)
            - SAME_AS_OTHER * bool(takers)
            - SAME_AS_OTHER_ITEM * (field_of(path) in takers)
        )

    def _in_row(self, occurrence: Occurrence) -> float:
        source = self._finder.source
        beside = _FIGURE_BEFORE.match(source, 0, occurrence.start) or _FIGURE_AFTER.match(
            source, occurrence.end
        )
        return IN_ROW * bool(beside)

    def _is_inside_other(self, start: int, end: int) -> bool:
        return int(self._cover[start:end].min()) > self._takers[start, end].total()

    def _closeness(self, occurrence: Occurrence, others: Iterable[Occurrence]) -> float:
        """Scores how near a passage is to those of the other values of its array item, from 0 (far) to 1."""
        best = 0.0
        for other in others:
            first, last = min(occurrence.end, other.end), max(occurrence.start, other.start)
            if first <= last < first + MAX_GAP:
                gap = last - first + LINE_GAP * self._finder.source.count("\n", first, last)
                best = max(best, 1 / (1 + gap / LINE_GAP))
        return best

    def _origin(self, index: int) -> Origin | None:
        if (chosen := self._chosen.get(index)) is None:
            return None
        start, end, match = chosen
        label = self._label(index, chosen)
        # One or two digits of a date, or of another value, equal a number by chance.
        is_short = isinstance(self._values[index].value, Decimal) and end - start <= 2
        if (
            is_short
            and not label
            and (self._is_inside_other(start, end) or self._finder.dates.covers(start, end))
        ):
            return None
        return Origin(start, end, match, label)
