import io

import openpyxl
import pytest

from formwork.server.documents.content import DocumentError
from tests.server.documents.files import TABLE, place_of, read, sample

STOCK = """\
Sheet: Stock
Item | Due | Price | Count | Sum
Oak shelf | 2026-03-14 | 400.01 | 3 | 1200.03
Café table |  | 0.1 | 3 | 0.3

Sheet: Rates
"""


def test_word_gives_its_header_table_and_footnotes():
    content = read("order.docx")
    assert content.text.split("\n\n") == [
        *("Registered number 0451", "Order PO-7731 from Linden Joinery", TABLE),
        *("Delivery is free[1]", "Total due 1,610.51 EUR", "1. Within the county"),
    ]
    assert not content.missing and place_of(content, "400.01") is None


def test_clauses_have_the_numbers_that_word_shows():
    assert read("terms.docx").text.split("\n\n")[1:] == [
        *("3. Payment", "3.a Within 30 days", "3.b By transfer", "(iv) In euros"),
        *("Late payment bears interest.", "4. Delivery", "4.a To the door", "1. Annex"),
    ]


def test_slides_give_their_tables_and_notes_and_count_as_pages():
    content = read("deck.pptx")
    assert content.text == f"Order PO-7731\n\n{TABLE}\n\nNotes: Ask about delivery"
    page, box = place_of(content, "400.01")
    assert page == 2 and box == pytest.approx((2 / 25.4, 5 / 19.05, 22 / 25.4, 11 / 19.05), abs=0.01)


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("stock.xlsx", "19% | Code | 0451"),
        ("stock.xls", "0.19 | Code | 451"),
        ("stock.ods", "0.19 | Code | 451"),
    ],
)
def test_a_workbook_gives_its_visible_sheets_with_the_results_of_formulas(name, rates):
    content = read(name)
    assert (content.text, content.missing) == (f"{STOCK}Tax | {rates}", [])


def test_a_formula_that_was_never_calculated_is_named():
    book = openpyxl.Workbook()
    book.active.append([2, "=A1*2"])
    book.save(data := io.BytesIO())
    (missing,) = read("a.xlsx", data.getvalue()).missing
    assert "1 formula(s) with no saved result" in missing


@pytest.mark.parametrize("name", ["order.docx", "deck.pptx", "stock.xlsx", "order.pdf", "order.msg"])
def test_a_file_is_known_without_its_extension(name):
    assert read("download", sample(name)).text == read(name).text


def test_a_web_page_that_is_named_as_a_workbook_is_read():
    assert TABLE in read("export.xls", sample("order.html")).text


@pytest.mark.parametrize(
    "name", ["order.docx", "deck.pptx", "stock.xlsx", "stock.xls", "order.pdf", "order.msg"]
)
def test_a_file_that_was_cut_short_is_refused(name):
    with pytest.raises(DocumentError, match="can't be read"):
        read(name, sample(name)[:1500])


def test_word_97_is_refused_with_advice():
    with pytest.raises(DocumentError, match=r"\(\.doc\)\. Save it as a PDF"):
        read("letter.doc", sample("stock.xls"))
