import pypdfium2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formwork.server.documents.content import DocumentError
from tests.server.documents.files import HEIGHT, TABLE, WIDTH, drawn, place_of, read, sample, saved
from tests.server.documents.produce import LEFT, RIGHT


@pytest.mark.parametrize("name", ["order.pdf", "order-cairo.pdf", "order-turned.pdf"])
def test_a_table_keeps_its_columns_and_empty_cells(name):
    content = read(name)
    assert content.text.startswith("Registered number 0451\nOrder PO-7731 from Linden Joinery")
    assert TABLE in content.text and content.text.endswith("Total due 1,610.51 EUR")
    assert not content.missing


def test_two_columns_are_read_one_after_the_other():
    assert read("columns.pdf").text.split() == f"Registered number 0451 {LEFT} {RIGHT}".split()


def test_a_filled_form_has_its_values_beside_their_labels():
    assert read("form.pdf").text.endswith("Applicant: Linden Joinery\n\nPaid: [x]\n\nUrgent: [ ]")


def test_a_password_opens_a_file_and_does_no_harm_to_others():
    assert read("order-locked.pdf", password="linden").text == read("order.pdf", password="linden").text
    for password, cause in [(None, "needs a password"), ("wrong", "does not open it")]:
        with pytest.raises(DocumentError, match=cause):
            read("order-locked.pdf", password=password)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.data())
def test_a_table_reads_the_same_in_any_order_of_drawing(data):
    amount = st.from_regex(r"[1-9][0-9]{0,3}\.[0-9]{2}", fullmatch=True)
    rows = data.draw(st.lists(st.tuples(amount, amount | st.just(""), amount), min_size=1, max_size=8))
    rows.insert(0, ("Net", "Tax", "Gross"))
    cells = [
        (cell, 70 + 90 * x, 700 - 14 * y) for y, row in enumerate(rows) for x, cell in enumerate(row) if cell
    ]
    text = read("a.pdf", drawn(*data.draw(st.permutations(cells)))).text
    assert text == "\n".join(" | ".join(row) for row in rows)


def test_cells_that_nearly_touch_do_not_become_one_number():
    # "400.01" is 30.6 points wide.
    text = read("a.pdf", drawn(("400.01", 70, 700), ("3", 103, 700))).text
    assert text.replace("|", "").split() == ["400.01", "3"]


@pytest.mark.parametrize(
    ("second_line", "mended"),
    [
        ("national Trading in March.", "Inter-national Trading"),
        ("national, an international firm.", "International,"),
    ],
)
def test_a_word_is_joined_across_lines_and_loses_its_hyphen_if_the_page_spells_it_so(second_line, mended):
    assert mended in read("a.pdf", drawn(("Supplied by Inter-", 70, 700), (second_line, 70, 688))).text


def test_an_accent_that_is_drawn_over_a_letter_joins_it():
    texts = ("Caf", 70, 700), ("´", 86.4, 700), ("e Nord isn´t shut", 85.6, 700)
    assert read("a.pdf", drawn(*texts)).text == "Café Nord isn´t shut"


def test_a_value_has_its_page_and_box():
    page, (left, top, right, bottom) = place_of(
        read("a.pdf", drawn(("Sum", 70, 600), ("400.01", 300, 600))), "400"
    )
    assert page == 1 and (left * WIDTH, right * WIDTH) == pytest.approx((300, 330.6), abs=0.5)
    assert 188 < top * HEIGHT < 194 and 200 < bottom * HEIGHT < 204
    assert place_of(read("order.pdf"), "1,610.51").page == 2


def test_a_box_turns_with_its_page():
    left, top, right, bottom = place_of(read("order.pdf"), "400.01").box
    turned = place_of(read("order-turned.pdf"), "400.01").box
    assert turned == pytest.approx((1 - bottom, left, 1 - top, right), abs=0.001)


def test_attachments_are_read_but_for_an_invoice_s_copy_of_itself():
    document = pypdfium2.PdfDocument(sample("form.pdf"))
    for name, data in {
        "factur-x.xml": b"<rsm:CrossIndustryInvoice>line items</rsm:CrossIndustryInvoice>",
        "hours.xml": b"<hours>37</hours>",
        "order.docx": sample("order.docx"),
        "sound.bin": b"\0\1",
    }.items():
        document.new_attachment(name).set_data(data)
    content = read("a.pdf", saved(document))
    assert "<hours>37</hours>" in content.text and TABLE in content.text
    assert "factur-x.xml" in content.text and "line items" not in content.text
    assert content.missing == ["Attachment sound.bin: It is of a kind that can't be read (.bin)."]
