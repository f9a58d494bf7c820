"""In each source, brackets mark the passages that the document's values must get, in the source's order."""

import json
import re
from datetime import date
from decimal import Decimal

import pytest
from babel.dates import format_date
from babel.numbers import format_decimal
from hypothesis import given
from hypothesis import strategies as st

from formwork.server.evidence.labels import Labels
from formwork.server.evidence.leaves import leaves
from formwork.server.evidence.occurrences import OccurrenceFinder
from formwork.server.evidence.spans import Wanted, find_origins

LOCALES = st.sampled_from(
    ["en_US", "en_GB", "en_IN", "de", "de_CH", "fr", "es", "it", "pl", "ru", "ja", "ko"]
)


def spans(source, document, descriptions=None, locale=None):
    text = json.dumps(document).encode()
    values = [
        Wanted(leaf.path, json.loads(text[leaf.start : leaf.end], parse_float=Decimal, parse_int=Decimal))
        for leaf in leaves(text, complete=True)
    ]
    finder = OccurrenceFinder(source, locale)
    origins = find_origins(finder, Labels(finder.lowercase, descriptions or {}), values)
    return [origin and origin[:2] for origin in origins]


def marked(source, found):
    for start, end in sorted(filter(None, found), reverse=True):
        source = f"{source[:start]}[{source[start:end]}]{source[end:]}"
    return source


@pytest.mark.parametrize(
    ("expected", "value"),
    [
        ("Total: [12,50] €", 12.5),
        ("Summe [18.900,40]", 18900.4),
        ("Rs.[500] only", 500),
        ("Balance [\u221245.10]", -45.1),
        ("Balance [-$45.10]", -45.1),
        ("Loss [($1,250.00)]", -1250),
        ("Saldo [1.250,00-]", -1250),
        ("about [1,5 Mio]. EUR", 1500000),
        ("約[1.2万]円", 12000),
        ("[١٢٣] كتاب", 123),
        ("for [twenty-one] guests", 21),
        ("[12]kg", 12),
        ("Add [3/4] cup", 0.75),
        ("[1 1/2] hours", 1.5),
        ("[2½] kg", 2.5),
        ("On 1/2/2026", 0.5),
        ("I give it [4] out of 5", 4),
        ("Rated [4]/5", 4),
        ("Signed on [9 October 2025] in Lyon.", "2025-10-09"),
        ("am [3. März 2026] fällig", "2026-03-03"),
        ("Date: [06/02/18] 07:11", "2018-02-06"),
        ("[2026年3月3日]まで", "2026-03-03"),
        ("at [7:30pm] please", "19:30"),
        ("to [OSLO]", "Oslo"),
        ("call [555-123-4567]", "5551234567"),
        ("[서울]에서", "서울"),
    ],
)
def test_a_value_is_found_in_any_written_form(expected, value):
    source = re.sub(r"[][]", "", expected)
    assert marked(source, spans(source, {"x": value})) == expected


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("Total 112.50", 12.5),
        ("Total 12.55", "12.5"),
        ("for twenty-one guests", 1),
        ("Due 6 June 2026", 6),
        ("Signed on 9 October 2025", "2024-10-09"),
        ("It is in stock", "to"),
    ],
)
def test_a_chance_match_is_no_span(source, value):
    assert spans(source, {"x": value}) == [None]


@pytest.mark.parametrize(
    ("expected", "document"),
    [
        ("On 6 June, gate 40: we loaded [40] boxes and [6] barrels.", {"boxes": 40, "barrels": 6}),
        ("Ship to [12 High Street]. We need [12].", {"count": 12, "address": "12 High Street"}),
        ("[Oslo Bakery], in [Oslo]", {"city": "Oslo", "name": "Oslo Bakery"}),
        ("Tea 1 9.00\nSUB-TOTAL 9.00\nTOTAL INCL. TAX [9.00]\nCASH 9.00", {"total": 9}),
        ("Order A-17-3, and [17] more", {"x": 17}),
        (
            "Table 1\n[1] [Tea] [3.00]\n[1] [Bun] [3.00]\nTotal [6.00]",
            {"items": [{"n": 1, "name": name, "price": 3} for name in ("Tea", "Bun")], "total": 6},
        ),
    ],
)
def test_of_several_occurrences_it_is_the_one_that_was_meant(expected, document):
    source = re.sub(r"[][]", "", expected)
    assert marked(source, spans(source, document)) == expected


def test_each_items_values_are_on_its_own_line():
    source = "1 Tea 3.00\n1 Bun 3.00"
    items = [{"n": 1, "name": name, "price": 3} for name in ("Bun", "Tea")]
    assert [start for start, _ in spans(source, items)] == [11, 13, 17, 0, 2, 6]


def test_equal_values_with_no_label_keep_their_order():
    item = {"name": "Bun", "count": 1, "price": 22, "amount": 22}
    assert [start for start, _ in spans("Bun\n22.00 x1 22.00", [item])] == [0, 11, 4, 13]


def test_a_label_goes_to_the_field_that_it_names_best():
    assert spans("SUBTOTAL 25\nDUE 25", {"total": 25, "subtotal": 25}) == [(16, 18), (9, 11)]


def test_a_description_can_name_the_label():
    source = "Bayar 500\nTunai 500"
    assert spans(source, {"cash": 500}, {"cash": "Cash handed over (tunai)"}) == [(16, 19)]


def test_the_locale_gives_the_language_of_numbers_in_words():
    assert spans("für zwölf Gäste", {"x": 12}, locale="de-DE") == [(4, 9)]


@given(st.decimals(-(10**9), 10**9, places=2).filter(bool), LOCALES)
def test_a_number_is_found_as_babel_writes_it(number, locale):
    written = format_decimal(number, locale=locale)
    assert spans(f"Sum: {written} net", {"sum": float(number)}) == [(5, 5 + len(written))]


@given(st.dates(date(1950, 1, 1), date(2049, 1, 1)), st.sampled_from(["short", "medium", "long"]), LOCALES)
def test_a_date_is_found_as_babel_writes_it(day, length, locale):
    written = format_date(day, length, locale)
    ((start, end),) = spans(f"Due: {written} net", {"due": day.isoformat()})
    assert start == 5 and written[: end - 5].rstrip(".") == re.sub(r"\.?(\s[гr]\.)?$", "", written)


@given(
    st.text(max_size=40), st.lists(st.text(max_size=6) | st.integers() | st.floats(-1e30, 1e30), max_size=4)
)
def test_any_span_lies_in_its_source(source, values):
    for start, end in filter(None, spans(source + "".join(map(str, values)), values)):
        assert 0 <= start < end <= len(source + "".join(map(str, values)))
