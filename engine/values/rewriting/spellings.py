"""Converts dates, times, numbers and enum strings from a model's wording to a schema's format."""

import unicodedata
from collections.abc import Callable, Iterable
from datetime import time
from decimal import Decimal
from enum import Enum
from typing import NamedTuple

import regex

from formwork.grammar.readings.dates import CENTURIES, Moment, read_date, read_time
from formwork.grammar.readings.locales import normalized
from formwork.grammar.readings.numbers import read_number

YEARS = range(min(CENTURIES), max(CENTURIES) + 100)
"""The years that the model may choose from, for a date that it wrote without one."""

# A hyphen beside a digit may be a sign or a range, so it stays.
_WORD_GAP = regex.compile(r"[\s_]+|(?<=\p{L})-(?=\p{L})|(?<=\p{Ll})(?=\p{Lu})")
_YEAR = regex.compile(r"(?<![0-9])[12][0-9]{3}(?![0-9])")


class Shape(Enum):
    """The kind of value, such as a date or a time, that a string's format or pattern stands for."""

    DATE = "2026-03-14"
    DATE_TIME = "2026-03-14T14:30:00Z"
    TIME = "14:30:00Z"
    LOCAL_TIME = "14:30:00"
    CLOCK = "14:30"
    DECIMAL = "-1.5"

    @property
    def is_time(self) -> bool:
        return self in (Shape.TIME, Shape.LOCAL_TIME, Shape.CLOCK)


class Spellings(NamedTuple):
    texts: list[str]
    is_whole: bool
    """Whether the texts that a value was converted to are complete, apart from a time's zone.

    If not, they are only prefixes, which the model completes.
    """


def shape_of(admits: Callable[[str], bool]) -> Shape | None:
    for shape in Shape:
        if shape is Shape.DECIMAL:
            fits = admits("1") and not any(map(admits, ("1,5", "1.5.5", "1-5", "1x")))
        else:
            fits = not admits(shape.value[:-1]) and not admits("x" + shape.value[1:])
        if fits and admits(shape.value):
            return shape
    return None


def spell(text: str, shape: Shape, locale: str | None) -> Spellings:
    if shape is Shape.DECIMAL:
        return Spellings([f"{number:f}" for number in read_number(text, locale)], True)
    if shape.is_time:
        clocks = read_time(text)
        texts = [each for clock in clocks for each in _times(clock, shape)]
        return Spellings(texts, all(_holds(shape, clock) for clock in clocks))
    if moments := read_date(text, locale):
        has_clock = shape is Shape.DATE_TIME
        is_whole = all(each.year and each.day and (each.clock is not None) == has_clock for each in moments)
        return Spellings(sorted({text for each in moments for text in _dates(each, shape)}), is_whole)
    # Left to the mask alone, the model's day would become the start of a year.
    years = _YEAR.findall(normalized(text)) or [str(century // 100) for century in CENTURIES]
    return Spellings(sorted(set(years)), False)


def json_number(number: Decimal) -> str:
    """Writes a number as JSON. A whole one has no fraction, so that an integer's mask takes it."""
    return str(int(number)) if number == number.to_integral_value() else f"{number:f}"


def same_words(text: str, options: Iterable[str]) -> list[str]:
    """Returns the options that differ from a text only in case, and in the separators between words."""
    options, words = list(options), _words(text)
    return [text] if text in options else [option for option in options if _words(option) == words]


def _words(text: str) -> list[str]:
    return [word.lower() for word in _WORD_GAP.split(unicodedata.normalize("NFC", text)) if word]


def _dates(moment: Moment, shape: Shape) -> list[str]:
    """Formats a date as a schema requires.

    Where a part such as the day is unknown, the text stops before it.
    """
    days = [f"{moment.day:02}" if moment.day else ""]
    if moment.clock is not None and shape is Shape.DATE_TIME:
        days = [f"{days[0]}T{each}" for each in _times(moment.clock, shape)]
    years = [moment.year] if moment.year else YEARS
    return [f"{year:04}-{moment.month:02}-{day}" for year in years for day in days]


def _times(clock: time, shape: Shape) -> list[str]:
    if shape is Shape.CLOCK:
        return [f"{clock:%H:%M}"]
    if shape is Shape.LOCAL_TIME:
        return [f"{clock:%H:%M:%S}"]
    text = clock.isoformat().replace("+00:00", "Z")
    return [text] if clock.tzinfo else [text + zone for zone in "Z+-"]


def _holds(shape: Shape, clock: time) -> bool:
    """Whether a date or time format can hold all parts of a time."""
    lost = clock.tzinfo or clock.microsecond or (shape is Shape.CLOCK and clock.second)
    return shape is Shape.TIME or not lost
