"""Finding every place where a source has a value: as it stands, or as a number or a date in another form."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from formwork.grammar.readings.numbers import read_number
from formwork.server.evidence.written_dates import WrittenDates
from formwork.server.evidence.written_numbers import WrittenNumbers

MIN_CHARACTERS = 4
"""The shortest text that is searched for inside words or under other punctuation. Less matches by chance."""
MIN_DIGITS = 7
"""The fewest digits that are matched whatever their punctuation, as a telephone or account number is."""


class Match(Enum):
    """How a passage of the source compares with a value."""

    VERBATIM = "verbatim"
    """A match in which the source has the value's own text, apart from whitespace, or the same number."""
    CONVERTED = "converted"
    """A match in which the source has the value in another form: case, punctuation, date order or words."""
    PARTIAL = "partial"
    """A match in which the value is only part of a longer word or number in the source, or lacks its sign."""


class Occurrence(NamedTuple):
    start: int
    end: int
    match: Match


class _Reduced:
    """A text reduced to the matches of a pattern, for searching. Hits map back to the original offsets."""

    def __init__(self, text: str, pattern: str, joiner: str) -> None:
        self._pattern, self._joiner = re.compile(pattern), joiner
        self._text = self.reduce(text)
        self._starts, self._shifts, length = [], [], 0
        for part in self._pattern.finditer(text):
            self._starts.append(length)
            self._shifts.append(part.start() - length)
            length += len(part[0]) + len(joiner)

    def reduce(self, text: str) -> str:
        return self._joiner.join(self._pattern.findall(text))

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        wanted, start = self.reduce(text), -1
        while wanted and (start := self._text.find(wanted, start + 1)) >= 0:
            yield self._original(start), self._original(start + len(wanted) - 1) + 1

    def _original(self, offset: int) -> int:
        return offset + self._shifts[bisect_right(self._starts, offset) - 1]


def lowercase(text: str) -> str:
    """The text in lower case, with each character at its old offset."""
    return text.replace("İ", "i").lower().replace("ς", "\N{GREEK SMALL LETTER SIGMA}")


class OccurrenceFinder:
    """Finds values in one source. Offsets count code points, and each index is built when first needed."""

    def __init__(self, source: str, locale: str | None) -> None:
        self.source = source
        self.lowercase = lowercase(source)
        self.dates = WrittenDates(source, locale)
        self._numbers = WrittenNumbers(self.lowercase, locale)
        self._found: dict[str | Decimal, list[Occurrence]] = {}

    def find(self, value: str | Decimal) -> list[Occurrence]:
        """Returns a value's occurrences in the source text, in order. Only the closest matches count."""
        if value not in self._found:
            found = self._of_text(value) if isinstance(value, str) else self._of_number(value)
            self._found[value] = sorted(set(found), key=lambda each: each[:2])
        return self._found[value]

    @cached_property
    def _words(self) -> _Reduced:
        return _Reduced(self.source, r"\S+", " ")

    @cached_property
    def _lowercase_words(self) -> _Reduced:
        return _Reduced(self.lowercase, r"\S+", " ")

    @cached_property
    def _letters(self) -> _Reduced:
        return _Reduced(self.lowercase, r"[^\W_]+", "")

    def _of_number(self, number: Decimal) -> list[Occurrence]:
        found = [
            Occurrence(start, end, Match.VERBATIM if is_whole else Match.PARTIAL)
            for start, end, is_whole in self._numbers.in_digits(number)
        ]
        others = self._numbers.in_words(number) + self._numbers.as_fraction(number)
        return found + [Occurrence(*span, Match.CONVERTED) for span in others]

    def _of_text(self, text: str) -> list[Occurrence]:
        verbatim = list(self._words.find(text))
        if whole := self._whole(verbatim):
            return [Occurrence(*span, Match.VERBATIM) for span in whole]
        for spans in self._other_forms(text):
            if spans:
                return [Occurrence(*span, Match.CONVERTED) for span in spans]
        is_short = len(text) < MIN_CHARACTERS
        return [
            Occurrence(*span, Match.PARTIAL)
            for span in verbatim
            if not any(self._cuts_digits(edge) or (is_short and self._cuts_word(edge)) for edge in span)
        ]

    def _other_forms(self, text: str) -> Iterator[list[tuple[int, int]]]:
        yield self._whole(list(self._lowercase_words.find(lowercase(text))))
        if any(map(str.isdigit, text)):
            yield self.dates.find(text)
            found = (each for number in read_number(text) for each in self._of_number(number))
            yield [(start, end) for start, end, match in found if match is not Match.PARTIAL]
        letters = self._letters.reduce(text)
        if len(letters) >= (MIN_DIGITS if letters.isdigit() else MIN_CHARACTERS):
            yield self._whole(list(self._letters.find(lowercase(text))))

    def _whole(self, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [
            span
            for span in spans
            if not any(self._cuts_word(edge) or self._cuts_number(edge) for edge in span)
        ]

    def _cuts_word(self, offset: int) -> bool:
        """Whether an offset falls inside a word.

        Only scripts with case count, as others don't space their words.
        """
        pair = self.source[max(offset - 1, 0) : offset + 1]
        return len(pair) == 2 and all(each.isupper() or each.islower() for each in pair)

    def _cuts_digits(self, offset: int) -> bool:
        return 0 < offset < len(self.source) and self.source[offset - 1 : offset + 1].isdigit()

    def _cuts_number(self, offset: int) -> bool:
        return _IN_NUMBER.match(self.source, offset) is not None


_IN_NUMBER = re.compile(r"(?<=\d)[.,]?\d|(?<=\d[.,])\d")
