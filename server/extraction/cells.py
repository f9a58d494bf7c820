"""Reading a column of labels as a spreadsheet saved it, with numbers and dates in its user's locale."""

import datetime
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from formwork.grammar.readings.dates import read_date
from formwork.grammar.readings.locales import parse_locale
from formwork.grammar.readings.numbers import read_number
from formwork.server.extraction.records import ExtractionError
from formwork.server.extraction.schema import Column
from formwork.server.jsontext import NotJson, parse

_CONVENTIONS = ("en-US", "en-GB", "de-DE", "fr-FR")
"""Between them, these have each decimal mark, and each order of day and month."""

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


def read_column(column: Column, cells: Sequence[str], locale: str | None) -> list[Any]:
    """Each cell's value, None for an empty one, or a `BadCell`."""
    texts = {cell for cell in cells if cell}
    if column.is_date:
        values = _in_one_locale(texts, _dates, locale, column.name, "a date, such as 2026-03-14")
    elif column.textual:
        values = {text: text for text in texts}
    else:
        values = {text: _json(column.name, text) for text in texts}
        if column.is_number and (locale or any(isinstance(value, BadCell) for value in values.values())):
            values = _in_one_locale(texts, _numbers, locale, column.name, "a number, such as 1234.5")
    return [values.get(cell) for cell in cells]


def _in_one_locale(
    texts: set[str], read: Readings, locale: str | None, name: str, kind: str
) -> dict[str, Any]:
    """A column is saved in one locale, so 14/03/2026 settles what 01/02/2026 beside it means."""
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
        return BadCell(f"{name} is {_quoted(text)}, which may be {either}: write it so, or give --locale")

    return {text: settled(text, values) for text, values in options.items()}


def _dates(text: str, locale: str | None) -> list[str]:
    whole = (each for each in read_date(text, locale) if each.clock in (None, datetime.time()))
    dates = (datetime.date(each.year, each.month, each.day) for each in whole if each.year and each.day)
    if locale in _CONVENTIONS and (first := re.match(r"([0-9]{1,2})[./-][0-9]", text)):
        # `read_date` takes another order where the locale's gives no date.
        dates = (each for each in dates if int(first[1]) == (each.month if locale == "en-US" else each.day))
    return list(dict.fromkeys(date.isoformat() for date in dates))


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


def _json(name: str, text: str) -> Any:
    # A spreadsheet writes TRUE and FALSE.
    with suppress(NotJson):
        return parse(text.lower() if text.lower() in ("true", "false") else text)
    return BadCell(f'{name} must be JSON, such as 1234.5, true or ["a"], but it is {_quoted(text)}')


def _quoted(text: str) -> str:
    return json.dumps(text[:60], ensure_ascii=False)
