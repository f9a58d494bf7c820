"""Parses dates and times of day, in figures or with the month's name."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time, timedelta, timezone
from typing import NamedTuple

import regex

from formwork.grammar.readings.locales import Words, known_words, normalized, parse_locale, word_key

MAX_CHARACTERS = 80
CENTURIES = (1900, 2000)
"""The centuries that a two-digit year may belong to. A date is parsed once for each."""
_LEAP_YEAR = 2000

_CLOCK = regex.compile(
    r"(?P<hour>[0-9]{1,2})"
    r"(?:[:.h](?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2})(?:\.(?P<fraction>[0-9]{1,6}))?)?)?"
    r"(?: ?(?P<half>[ap])\.? ?m\.?)?"
    r"(?: ?(?P<utc>z|utc|gmt))?"
    r"(?: ?(?P<sign>[-+])(?P<hours>[0-9]{1,2})(?::?(?P<minutes>[0-5][0-9]))?)?"
)
_BEFORE_CLOCK = re.compile(r"(?:,? at |,? |(?<=[0-9])t)(?=[0-9])")

_NAME = r"\p{L}[\p{L}\p{M}]*+\.?"
_DAY = r"(?P<d>[0-9]{1,2})(?:st|nd|rd|th|er|º|\.)?"
_MONTH = rf"(?P<name>{_NAME})"
_YEAR = r"(?:(?P<y>[0-9]{4})|'(?P<y>[0-9]{2}))(?: ?[гр]\.?| r\.)?"  # noqa: RUF001 (Russian and Ukrainian)
_GAP = r"(?:,? (?:of |del? )?|[-/,])?"
_WEEKDAY = regex.compile(r"(?P<name>\p{L}[-\p{L}\p{M}]*+)\.?,? (?P<rest>.+)")
_WORDED = [
    regex.compile(form)
    for form in (
        rf"(?:the )?{_DAY}{_GAP}{_MONTH}(?:{_GAP}{_YEAR})?",
        rf"{_DAY}(?P<gap>[-/ ]?){_MONTH}(?P=gap)(?P<y>[0-9]{{2}})",
        rf"{_MONTH}{_GAP}{_DAY}(?:(?:,? |[-/,]){_YEAR}|, (?P<y>[0-9]{{2}}))?",
        rf"{_MONTH}{_GAP}{_YEAR}",
        rf"(?P<y>[0-9]{{4}})\.?{_GAP}{_MONTH}(?:{_GAP}{_DAY})?",
        r"(?:(?P<y>[0-9]{4}) ?[年년] ?)?(?P<m>[0-9]{1,2}) ?[月월] ?(?P<d>[0-9]{1,2}) ?[日일号]",
        r"(?P<y>[0-9]{4}) ?[年년] ?(?P<m>[0-9]{1,2}) ?[月월]",
        r"(?P<y>[0-9]{4})(?P<m>[0-9]{2})(?P<d>[0-9]{2})",
        r"(?P<y>[0-9]{4})[-/](?P<m>[0-9]{1,2})|(?P<m>[0-9]{1,2})/(?P<y>[0-9]{4})",
    )
]
# Two figures need a slash or two dots, since `3-5` is a range and `3.5` a number.
_FIGURES = regex.compile(
    r"(?P<n>[0-9]{1,4})(?P<gap>[-/]|\. ?)(?P<n>[0-9]{1,2})(?P=gap)(?P<n>[0-9]{1,4})\.?"
    r"|(?P<n>[0-9]{1,2})(?:/(?P<n>[0-9]{1,2})|\. ?(?P<n>[0-9]{1,2})\.)"
)


class Moment(NamedTuple):
    """A parsed date, with None for each part that its text does not give."""

    year: int | None
    month: int
    day: int | None
    clock: time | None = None
    """The time of day. It has a zone only if the text gives an offset, or UTC."""


def read_time(text: str) -> list[time]:
    """Parses a text that is one time of day, as a list of one or none. Zone names like CST don't parse."""
    found = _CLOCK.fullmatch(normalized(text).casefold()) if len(text) <= MAX_CHARACTERS else None
    if not found or not (found["minute"] or found["half"]):
        return []
    hour, minute, second, hours, minutes = (
        int(found[part] or 0) for part in ("hour", "minute", "second", "hours", "minutes")
    )
    # `9:00-11:00` is a range.
    if found["sign"] == "-" and not (found["utc"] or found["second"]):
        return []
    if found["half"]:
        if not 1 <= hour <= 12:
            return []
        hour = hour % 12 + 12 * (found["half"] == "p")
    offset = timedelta(hours=hours, minutes=minutes) * (-1 if found["sign"] == "-" else 1)
    with suppress(ValueError):
        zone = timezone(offset) if found["utc"] or found["sign"] else None
        return [time(hour, minute, second, int((found["fraction"] or "").ljust(6, "0")), zone)]
    return []


def read_date(text: str, locale: str | None = None) -> list[Moment]:
    """Parses a date, with an optional weekday and time, in every possible way. `03/04/26` has six.

    A locale settles the order of day, month and year, where several are possible. A range has no reading.
    """
    if len(text) > MAX_CHARACTERS:
        return []
    text = normalized(text).casefold()
    found = list(_dates(text, locale))
    for cut in _BEFORE_CLOCK.finditer(text):
        for clock in read_time(text[cut.end() :]):
            found += [each._replace(clock=clock) for each in _dates(text[: cut.start()], locale) if each.day]
    return list(dict.fromkeys(found))


def _dates(text: str, locale: str | None) -> Iterator[Moment]:
    yield from _plain_dates(text, locale)
    if (found := _WEEKDAY.fullmatch(text)) and (weekdays := known_words(locale).weekdays.get(found["name"])):
        # Without a year, the weekday says something that no reading holds.
        for each in _plain_dates(found["rest"], locale):
            if each.year and each.day and date(each.year, each.month, each.day).weekday() in weekdays:
                yield each


def _plain_dates(text: str, locale: str | None) -> Iterator[Moment]:
    if found := _FIGURES.fullmatch(text):
        yield from _from_figures(found.captures("n"), locale)
    for form in _WORDED:
        if found := form.fullmatch(text):
            parts = found.groupdict()
            for month in _months(parts, known_words(locale)):
                yield from _existing(parts.get("y"), month, parts.get("d"))


def _months(parts: dict[str, str], words: Words) -> list[int]:
    return [int(parts["m"])] if "m" in parts else sorted(words.months.get(word_key(parts["name"]), ()))


def _from_figures(figures: list[str], locale: str | None) -> list[Moment]:
    by_order = {}
    for order in ("dmy", "mdy", "ymd"):
        parts = dict(zip(order if len(figures) == 3 else order.replace("y", ""), figures, strict=True))
        if len(parts["d"]) <= 2 and len(parts["m"]) <= 2:
            by_order[order] = list(_existing(parts.get("y"), int(parts["m"]), parts["d"]))
    usual = by_order.get(_order_in(locale)) if locale else None
    return usual or [each for readings in by_order.values() for each in readings]


def _order_in(locale: str) -> str:
    pattern = parse_locale(locale).date_formats["short"].pattern.lower()
    return "".join(sorted("dmy", key=pattern.find))


def _existing(year: str | None, month: int, day: str | None) -> Iterator[Moment]:
    years: list[int | None] = [None]
    if year:
        years = (
            [int(year)] if len(year) == 4 else [start + int(year) for start in CENTURIES if len(year) == 2]
        )
    for each in years:
        with suppress(ValueError):
            date(_LEAP_YEAR if each is None else each, month, int(day or 1))
            yield Moment(each, month, int(day) if day else None)
