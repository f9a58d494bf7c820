"""Dates and times as people write them, put in the form of RFC 3339."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from enum import Enum

from dateutil import parser

YEARS = range(1900, 2100)
"""Those that the model may choose from, where it wrote none."""
_DEFAULTS = datetime(2000, 1, 1, 0), datetime(2004, 3, 3, 1)
"""A field that differs between the parses with these two was not in the text."""


class Shape(Enum):
    """Each has an example of its form."""

    DATE = "2026-03-14"
    DATE_TIME = "2026-03-14T14:30:00Z"
    TIME = "14:30:00Z"
    LOCAL_TIME = "14:30:00"
    CLOCK = "14:30"

    @property
    def has_date(self) -> bool:
        return self in (Shape.DATE, Shape.DATE_TIME)


def shape_of(admits: Callable[[str], bool]) -> Shape | None:
    """The form that a string must have, whether by a format or by a pattern."""
    for shape in Shape:
        if admits(shape.value) and not admits(shape.value[:-1]) and not admits("x" + shape.value[1:]):
            return shape
    return None


def read_moment(text: str, shape: Shape) -> list[str]:
    """Every reading of the text in this form. One stops short where the text leaves the rest open."""
    if not shape.has_date:
        text = re.sub(r"(?<=\d)\.(?=\d\d\b|\d\d[ap])", ":", text, count=1, flags=re.IGNORECASE)
    # dateutil reads the sign in `UTC+3` as POSIX does, the other way round.
    parses = list(_parses(re.sub(r"(?:UTC|GMT)(?=[+-]\d)", "", text)))
    if not shape.has_date:
        return sorted(
            {time for first, second in parses if first.hour == second.hour for time in _times(first, shape)}
        )
    readings = set()
    for first, second in parses:
        if first.month != second.month:
            continue
        days = [f"{first:%d}" if first.day == second.day else ""]
        if days[0] and shape is Shape.DATE_TIME and first.hour == second.hour:
            days = [f"{days[0]}T{time}" for time in _times(first, shape)]
        years = [first.year] if first.year == second.year else YEARS
        readings |= {f"{year:04}-{first:%m}-{day}" for year in years for day in days}
    # Left to the mask alone, a day would become the start of the year again.
    return sorted(readings or re.findall(r"\b[12]\d{3}\b", text) or ["19", "20"])


def _parses(text: str) -> Iterator[tuple[datetime, datetime]]:
    """In each order of day, month and year that the text could have."""
    orders = [(False, False), (True, False)]
    if re.match(r"\s*\d{4}", text):
        orders = [(False, True)]
    elif re.match(r"\s*\d\d\W\d\d?\W\d\d?\b", text):
        orders.append((False, True))
    for day_first, year_first in orders:
        with suppress(ValueError, ArithmeticError):
            first, second = (
                parser.parse(text, default=default, dayfirst=day_first, yearfirst=year_first, tzinfos=_offset)
                for default in _DEFAULTS
            )
            first.utcoffset()  # Raises for an offset of a day or more.
            yield first, second


def _offset(name: str | None, seconds: int | None) -> int | None:
    """dateutil gives None for a zone that only has a name. `CST` and `IST` have several meanings."""
    return seconds


def _times(moment: datetime, shape: Shape) -> list[str]:
    if shape is Shape.CLOCK:
        return [f"{moment:%H:%M}"]
    if shape is Shape.LOCAL_TIME:
        return [f"{moment:%H:%M:%S}"]
    time = moment.timetz().isoformat().replace("+00:00", "Z")
    return [time] if moment.tzinfo else [time + zone for zone in "Z+-"]
