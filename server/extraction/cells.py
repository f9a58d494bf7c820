"""Reading cells as a spreadsheet saved them, with numbers and dates in its user's locale."""

import datetime
import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from formwork.grammar.readings.dates import read_date
from formwork.grammar.readings.locales import parse_locale
from formwork.grammar.readings.numbers import read_number
from formwork.server.documents.sheets import NumberCell, UnsavedFormula
from formwork.server.extraction.records import ExtractionError
from formwork.server.extraction.schema import Column
from formwork.server.extraction.tables import UNSAVED
from formwork.server.jsontext import NotJson, parse

_CONVENTIONS = ("en-US", "en-GB", "de-DE", "fr-FR")
"""The locales that are tried on a table's cells. They cover each decimal mark and order of day and month."""
_TRUE = "true wahr vrai verdadero verdadeiro vero waar sant sand sann tosi prawda pravda igaz истина"
_FALSE = "false falsch faux falso onwaar falskt falsk usann epätosi fałsz nepravda hamis ложь"
_BOOLEANS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)
"""The words for true and false that spreadsheets write to CSV, in their users' languages."""
_SHORT_YEARS = range(1969, 2030)
"""The years that spreadsheets and POSIX alike mean by two digits. They differ on 30 to 68."""
_LAST_MARK = re.compile(r"[^0-9.,]*+([0-9.,'\s]*)([.,])([0-9]+)[^0-9.,]*")

Readings = Callable[[str, str | None], list[Any]]


@dataclass(frozen=True)
class BadCell:
    reason: str


def check_locale(tag: str | None) -> None:
    try:
        if tag:
            parse_locale(tag)
    except ValueError as error:
        raise ExtractionError(f"the locale {error}") from None


def decimal_mark(confidences: Iterable[str], numbers: Iterable[str]) -> str | None:
    """Detects the decimal mark of a table's numbers, or returns None if they show none, as 1.234 doesn't.

    The confidence columns are tried first, since no one types them.
    """
    for cells in (confidences, numbers):
        texts = (cell for cell in cells if not isinstance(cell, NumberCell))
        if len(marks := set(map(_mark_of, texts)) - {None}) == 1:
            return marks.pop()
    return None


def _mark_of(text: str) -> str | None:
    if not (found := _LAST_MARK.fullmatch(text[:100])):
        return None
    before, last, after = found.groups()
    if last in before:
        return "," if last == "." else "."
    return None if len(after) == 3 and re.fullmatch(r"[1-9][0-9]{0,2}", before.strip()) else last


def is_boolean(text: str) -> bool:
    return text.lower() in _BOOLEANS


def spells(text: str, value: Any, mark: str) -> bool:
    """Whether a cell of a CSV file with that decimal mark can mean only this boolean, number or ISO date."""
    if isinstance(value, bool):
        return _BOOLEANS.get(text.lower()) is value
    if isinstance(value, int | float):
        # A spreadsheet saves 15 digits.
        readings = _numbers(text, "de-DE" if mark == "," else "en-US")
        return [f"{each:.15g}" for each in readings] == [f"{value:.15g}"]
    is_date = isinstance(value, str) and re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", value)
    return bool(is_date) and {date for each in _CONVENTIONS for date in _dates(text, each)} == {value}


def may_respell(text: str, written: str) -> bool:
    """Whether a cell and a passage mean the same number or date, as after a spreadsheet reformats it."""
    return any(set(read(text, None)) & set(read(written, None)) for read in (read_number, read_date))


def read_column(
    column: Column, cells: Sequence[str], locale: str | None, mark: str | None = None
) -> list[Any]:
    """Parses the cells of a table's column. Each gives a value, None if it is empty, or a `BadCell`.

    `mark` is the decimal mark.
    """
    texts = {cell for cell in cells if cell and not (column.is_number and isinstance(cell, NumberCell))}
    if column.is_date:
        values = _in_one_locale(texts, _dates, locale, column.name, "a date, such as 2026-03-14")
    elif column.textual:
        values = {text: text for text in texts}
    else:
        values = {text: _json(column.name, text) for text in texts}
        plain = {text: value for text, value in values.items() if not isinstance(value, BadCell)}
        if column.is_number and not (mark == "." and len(plain) == len(texts)):
            read = _integers if column.is_integer else _numbers
            spelled = "de-DE" if mark == "," else locale
            values = _in_one_locale(texts, read, spelled, column.name, "a number, such as 1234.5")
            values |= {
                text: value
                for text, value in plain.items()
                if mark == "." or not isinstance(value, int | float)
            }

    def value_of(cell: str) -> Any:
        if isinstance(cell, UnsavedFormula):
            return BadCell(f"{column.name} {UNSAVED}")
        return parse(str(cell)) if column.is_number and isinstance(cell, NumberCell) else values.get(cell)

    return [value_of(cell) for cell in cells]


def _in_one_locale(
    texts: set[str], read: Readings, locale: str | None, name: str, kind: str
) -> dict[str, Any]:
    """Parses a column's texts in one locale, so that 14/03/2026 settles what 01/02/2026 beside it means."""
    options = {text: (locale and read(text, locale)) or read(text, None) for text in texts}
    if any(len(each) > 1 for each in options.values()) and not locale:
        tried = [{text: read(text, each) for text in texts if options[text]} for each in _CONVENTIONS]
        if fitting := [readings for readings in tried if all(readings.values())]:
            for text in fitting[0]:
                options[text] = list(dict.fromkeys(value for readings in fitting for value in readings[text]))

    def settled(text: str, values: list[Any]) -> Any:
        if len(values) == 1:
            return values[0]
        if not values:
            return BadCell(f"{name} must be {kind}, but it is {_quoted(text)}")
        either = " or ".join(map(str, values))
        remedy = "write it so" if locale else "write it so, or give --locale"
        return BadCell(f"{name} is {_quoted(text)}, which may be {either}: {remedy}")

    return {text: settled(text, values) for text, values in options.items()}


def _dates(text: str, locale: str | None) -> list[str]:
    whole = (each for each in read_date(text, locale) if each.clock in (None, datetime.time()))
    dates = (datetime.date(each.year, each.month, each.day) for each in whole if each.year and each.day)
    if locale in _CONVENTIONS and (first := re.match(r"([0-9]{1,2})[./-][0-9]", text)):
        # `read_date` takes another order where the locale's gives no date.
        dates = (each for each in dates if int(first[1]) == (each.month if locale == "en-US" else each.day))
    found = list(dict.fromkeys(dates))
    usual = {(each.year % 100, each.month, each.day) for each in found if each.year in _SHORT_YEARS}
    return [
        each.isoformat()
        for each in found
        if each.year in _SHORT_YEARS or (each.year % 100, each.month, each.day) not in usual
    ]


def _numbers(text: str, locale: str | None) -> list[int | float]:
    numbers = read_number(text, locale)
    if locale in _CONVENTIONS:
        # `read_number` takes the other decimal mark where the locale's can't be meant.
        mark = "." if locale.startswith("en") else ","
        whole, _, fraction = re.sub(f"[^0-9{mark}]", "", text).partition(mark)
        numbers = [
            each for each in numbers if mark not in fraction and abs(each) == Decimal(f"0{whole}.{fraction}")
        ]
    return [int(each) if each == each.to_integral_value() else float(each) for each in numbers]


def _integers(text: str, locale: str | None) -> list[int | float]:
    """Returns the numbers that an integer column's cell can mean, whole ones if any: 1,200 is not 1.2."""
    numbers = _numbers(text, locale)
    return [each for each in numbers if isinstance(each, int)] or numbers


def _json(name: str, text: str) -> Any:
    if is_boolean(text):
        return _BOOLEANS[text.lower()]
    with suppress(NotJson):
        return parse(text)
    return BadCell(f'{name} must be JSON, such as 1234.5, true or ["a"], but it is {_quoted(text)}')


def _quoted(text: str) -> str:
    return json.dumps(text[:60], ensure_ascii=False)
