"""The strict parsers, on texts that people write and on what Babel and the standard library format."""

from datetime import UTC, date, time, timedelta, timezone
from decimal import Decimal

import pytest
from babel.dates import format_date
from babel.numbers import format_compact_decimal, format_currency, format_decimal
from hypothesis import given, settings
from hypothesis import strategies as st

from formwork.grammar.readings.dates import Moment, read_date, read_time
from formwork.grammar.readings.locales import parse_locale
from formwork.grammar.readings.numbers import read_number

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
LOCALES = st.sampled_from(
    ["en_US", "en_GB", "en_IN", "de_DE", "de_CH", "fr_FR", "es_ES", "pt_BR", "ru_RU", "ja_JP", "ko_KR", "nl"]
)
AMOUNTS = st.decimals(-(10**9), 10**9, places=2)


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("$1,250.50", "1250.5"),
        ("1.234,5 €", "1234.5"),
        ("-$12,00", "-12"),
        ("($1,250.00)", "-1250"),
        ("1.250,00-", "-1250"),
        ("\u22125,000", "-5000 -5"),
        ("50,- €", "50"),
        ("Rs.500", "500"),
        ("RM 12.50", "12.5"),
        ("12,34,567", "1234567"),
        ("1 234 567", "1234567"),
        ("1'000", "1000"),
        ("007", "7"),
        (".5", "0.5"),
        ("0,125", "0.125"),
        ("1,459", "1.459 1459"),
        ("1.234", "1.234 1234"),
        ("١٢٣", "123"),
        ("1.2万", "12000"),
        ("¥3万", "30000"),
        ("1,5 Mio. Euro", "1500000"),
        ("$1.5 million", "1500000"),
        ("1e3", "1000"),
    ],
)
def test_numbers(text, readings):
    assert read_number(text) == list(map(Decimal, readings.split()))


@pytest.mark.parametrize(
    "text",
    [
        *("50 cents", "50¢", "<5", "~5", "5%", "5 m", "5K", "12kg", "3 to 5", "3-5", "1,2,3", "1/2", "2²"),
        *("(2)", "--5", "5+", "about 5", "forty", "", "12 34", "1,23,4", "$5 each", "100 CR"),
    ],
)
def test_a_number_with_anything_else_has_no_reading(text):
    assert read_number(text) == []


def test_a_locale_settles_only_what_is_open():
    assert read_number("1.234", "de-DE") == read_number("1,234", "en-US") == [1234]
    assert read_number("1,250.50", "de-DE") == [Decimal("1250.5")]
    assert read_date("03/04/2026", "en-GB") == [Moment(2026, 4, 3)]
    assert read_date("03/04/2026", "en-US") == [Moment(2026, 3, 4)]
    assert read_date("25/04/2026", "en-US") == [Moment(2026, 4, 25)]
    assert read_date("3 Mawrth 2026", "cy") == [Moment(2026, 3, 3)]


@pytest.mark.parametrize("tag", ["", "xx-YY", "../en", "de DE"])
def test_an_unknown_locale_is_named(tag):
    with pytest.raises(ValueError, match="not a known locale"):
        parse_locale(tag)


@seeded
@given(AMOUNTS, LOCALES, st.sampled_from(["USD", "EUR", "GBP"]), st.sampled_from(["standard", "accounting"]))
def test_a_formatted_amount_reads_as_itself(amount, locale, currency, style):
    for text in (
        format_decimal(amount, locale=locale),
        format_currency(amount, currency, locale=locale, format_type=style),
    ):
        assert read_number(text, locale) == [amount], text
        assert amount in read_number(text), text


@seeded
@given(st.integers(10, 99), st.integers(3, 10), LOCALES)
def test_a_scale_is_never_dropped(digits, power, locale):
    text = format_compact_decimal(digits * 10**power, format_type="long", locale=locale, fraction_digits=3)
    readings = read_number(text, locale)
    assert not readings or digits * 10**power in readings, text


@seeded
@given(st.dates(date(1900, 1, 1), date(2099, 12, 31)), LOCALES, st.sampled_from(["short", "medium", "long"]))
def test_a_formatted_date_reads_as_itself(day, locale, length):
    text, moment = format_date(day, length, locale), Moment(day.year, day.month, day.day)
    assert moment in read_date(text), text
    assert {(each.month, each.day) for each in read_date(text, locale)} == {(day.month, day.day)}, text


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("Tuesday, July 7th, 2026", [(2026, 7, 7)]),
        ("the 3rd of March 2026", [(2026, 3, 3)]),
        ("03/04/2026", [(2026, 4, 3), (2026, 3, 4)]),
        ("03/15/68", [(1968, 3, 15), (2068, 3, 15)]),
        ("15-MAR-68", [(1968, 3, 15), (2068, 3, 15)]),
        ("March 2026", [(2026, 3, None)]),
        ("3 March", [(None, 3, 3)]),
        ("3 March 2026 at 3pm", [(2026, 3, 3, time(15))]),
        ("2026-03-03T15:00:00Z", [(2026, 3, 3, time(15, tzinfo=UTC))]),
        *((text, []) for text in ("3-5 March 2026", "8-11 October 2027", "October 8-11", "3-5", "Q3 2026")),
        *((text, []) for text in ("30 February 2026", "before 3 March 2026", "Monday, 7 July 2026")),
    ],
)
def test_dates(text, readings):
    assert read_date(text) == [Moment(*reading) for reading in readings]


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("3.30pm", [time(15, 30)]),
        ("12:05 AM UTC", [time(0, 5, tzinfo=UTC)]),
        ("3 p.m. GMT-3", [time(15, tzinfo=timezone(timedelta(hours=-3)))]),
        *((text, []) for text in ("9:00-11:00", "9:15 CST", "13:00 pm", "9", "25:00", "teatime")),
    ],
)
def test_times(text, readings):
    assert read_time(text) == readings
