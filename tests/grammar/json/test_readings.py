"""What a value in the model's own form is taken to mean."""

import pytest

from formwork.grammar.json.repair.dates import Shape, read_moment
from formwork.grammar.json.repair.enums import matching_options
from formwork.grammar.json.repair.numbers import read_number


@pytest.mark.parametrize(
    ("text", "shape", "readings"),
    [
        ("3 March 2026", Shape.DATE, ["2026-03-03"]),
        ("Tuesday, July 7th, 2026", Shape.DATE, ["2026-07-07"]),
        ("14.02.2026", Shape.DATE, ["2026-02-14"]),
        ("2026/3/4", Shape.DATE, ["2026-03-04"]),
        ("03/04/2026", Shape.DATE, ["2026-03-04", "2026-04-03"]),
        ("March 2026", Shape.DATE, ["2026-03-"]),
        ("3 March", Shape.DATE, [f"{year}-03-03" for year in range(1900, 2100)]),
        ("30 February 1492", Shape.DATE, ["1492"]),
        ("next week", Shape.DATE, ["19", "20"]),
        ("3 March 2026 3pm UTC+2", Shape.DATE_TIME, ["2026-03-03T15:00:00+02:00"]),
        ("3 March 2026", Shape.DATE_TIME, ["2026-03-03"]),
        ("3.30pm", Shape.CLOCK, ["15:30"]),
        ("12:05 AM UTC", Shape.TIME, ["00:05:00Z"]),
        ("9:15 CST", Shape.TIME, ["09:15:00+", "09:15:00-", "09:15:00Z"]),
        ("teatime", Shape.TIME, []),
        ("9" * 30, Shape.TIME, []),
    ],
)
def test_dates_and_times(text, shape, readings):
    assert read_moment(text, shape) == readings


@pytest.mark.parametrize(
    ("text", "source", "readings"),
    [
        ("$1,234.50", "", ["1234.50"]),
        ("1.234,5 €", "", ["1234.5"]),
        ("-$12,00", "", ["-12"]),
        ("1 234 567", "", ["1234567"]),
        ("12,34,567", "", ["1234567"]),
        ("1'000", "", ["1000"]),
        ("007", "", ["7"]),
        ("0,125", "", ["0.125"]),
        ("1,234", "", ["1234"]),
        ("1,234", "It cost 3,50", ["1.234", "1234"]),
        ("1,2,3", "", []),
        ("3 to 5", "", []),
        ("$1.5 million", "", []),
        (".5", "", []),
        ("forty", "", []),
    ],
)
def test_numbers(text, source, readings):
    assert read_number(text, source) == readings


@pytest.mark.parametrize(
    ("text", "options", "matches"),
    [
        ("In Progress", ["done", "in_progress"], ["in_progress"]),
        ("CAFE", ["café", "bar"], ["café"]),
        ("Paid by credit cards", ["card", "creditCard", "cash"], ["creditCard"]),
        ("Very negative", ["positive", "negative"], ["negative"]),
        ("card", ["credit card", "debit card", "cash"], ["credit card", "debit card"]),
        ("not urgent", ["urgent", "low"], []),
        ("isn't urgent", ["urgent", "low"], []),
        ("started", ["not_started", "done"], []),
        ("happy", ["positive", "negative"], []),
    ],
)
def test_listed_strings(text, options, matches):
    assert matching_options(text, options) == matches
