import openpyxl
import pytest

from formwork.server.extraction.documents import Document, InputColumns, find_documents
from formwork.server.extraction.labelled import LabelIndex, read_labelled
from formwork.server.extraction.labelled_texts import with_texts
from formwork.server.extraction.records import ExtractionError
from formwork.server.extraction.schema import RecordSchema

SCHEMA = RecordSchema(
    {
        "properties": {
            "date": {"type": "string", "format": "date"},
            "total": {"type": "number"},
            "kind": {"enum": ["bill", "refund"]},
        },
        "required": ["date", "total", "kind"],
    }
)


@pytest.fixture
def labels(tmp_path):
    def read(text, locale=None):
        (path := tmp_path / "labels.csv").write_text(text)
        return read_labelled(path, SCHEMA, InputColumns(), locale)

    return read


@pytest.mark.parametrize(
    "rows",
    [
        "1;2026-03-14;1234.5\n2;2026-02-01;1200",
        "1;14/03/2026;1,234.50\n2;01/02/2026;1,200",
        "1;3/14/2026;$1,234.50\n2;2/1/2026;$1,200.00",
        "1;14.03.2026;1.234,50\n2;01.02.2026;1.200",
        "1;14.03.26;1234,5\n2;01.02.26;1200",
        "1;3/14/26;1234.5\n2;2/1/26;1200",
    ],
)
def test_a_column_is_read_in_the_one_way_that_fits_all_its_cells(labels, rows):
    assert [row.expected for row in labels(f"id;date;total\n{rows}")] == [
        {"date": "2026-03-14", "total": 1234.5},
        {"date": "2026-02-01", "total": 1200},
    ]


def test_what_is_ambiguous_or_breaks_the_schema_is_listed_by_row(labels):
    text = "id;date;total;kind\n1;01/02/2026;5;bill\n2;;five;bill\n3;;;Bill\n4;;;\n"
    with pytest.raises(ExtractionError) as raised:
        labels(text)
    first, second, third = str(raised.value).splitlines()
    assert "line 2" in first and "2026-02-01" in first and "2026-01-02" in first and "--locale" in first
    assert "line 3" in second and "total must be a number" in second
    assert "line 4" in third and "does not follow the schema: kind" in third
    assert labels("id;date\n1;01/02/2026", "en-GB")[0].expected == {"date": "2026-02-01"}
    with pytest.raises(ExtractionError, match=r"1935-02-01 or 2035-02-01: write it so$"):
        labels("id;date\n1;01/02/35", "en-GB")


def test_labels_do_not_shift_with_row_numbers(labels):
    moved = Document(1, "A refund for Bob", numbered=True)
    by_text = LabelIndex(labels("id,text,kind\n1,A bill for Ada,bill\n2,A refund for Bob,refund"))
    assert by_text.find(moved).expected == {"kind": "refund"}
    with pytest.raises(ExtractionError, match="rows were added or moved"):
        LabelIndex(labels("id,kind,kind.source\n1,bill,bill")).find(moved)


def test_a_corrected_output_finds_its_texts_in_files_and_inputs(labels, tmp_path):
    (tmp_path / "a.html").write_text("<p>A <b>bill</b></p>")
    rows = labels("id,kind,error\na.html,bill,\nr7,refund,\nb.pdf,,It has no text.")
    assert [row.text.strip() for row in with_texts(rows, [Document("r7", "Back")], tmp_path)] == [
        "A bill",
        "Back",
    ]
    with pytest.raises(ExtractionError, match="'r7' is no file and none of the inputs"):
        with_texts(rows, [], tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('id,count\n1,"1,200"', {"count": 1200}),
        ("id;count\n1;1.200", {"count": 1200}),
        ("id,net\n1,1.200", {"net": 1.2}),
        ("id;net;tax\n1;1.200;48,6", {"net": 1200, "tax": 48.6}),
        ("id;net;tax\n1;1.200;48.6", {"net": 1.2, "tax": 48.6}),
        ("id,net,tax\n1,1.200,1.000.000", {"net": 1200, "tax": 1_000_000}),
        ("id;net\n1;1.200", None),
    ],
)
def test_a_thousands_mark_is_told_by_the_type_or_the_other_columns_and_never_guessed(
    tmp_path, text, expected
):
    number = {"type": "number"}
    schema = RecordSchema({"properties": {"count": {"type": "integer"}, "net": number, "tax": number}})
    (path := tmp_path / "labels.csv").write_text(text)
    if expected is None:
        with pytest.raises(ExtractionError, match="give --locale"):
            read_labelled(path, schema, InputColumns())
    else:
        assert read_labelled(path, schema, InputColumns())[0].expected == expected


def test_a_workbooks_number_is_not_read_like_the_text_beside_it(tmp_path):
    book = openpyxl.Workbook()
    for row in (["id", "total"], [1, 1.659], [2, "12,50"]):
        book.active.append(row)
    book.save(path := tmp_path / "labels.xlsx")
    assert [row.expected["total"] for row in read_labelled(path, SCHEMA, InputColumns())] == [1.659, 12.5]


def test_an_inputs_formula_without_a_result_is_an_error_and_no_empty_row(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "vendor", "other"], ["=B3"], ["A bill", "=1"], ["A refund", "Ada", "=1"]):
        book.active.append(row)
    book.save(path := tmp_path / "in.xlsx")
    first, second, third = find_documents([str(path)], InputColumns(kept=["vendor"]))
    assert "'text' is a formula" in first.error and "'vendor' is a formula" in second.error
    assert (third.text, third.error) == ("A refund", None)


def test_a_label_is_not_taken_for_another_batchs_document_of_the_same_name(labels, tmp_path):
    (tmp_path / "new").mkdir()
    (tmp_path / "a.txt").write_text("Total: 5")
    (other := tmp_path / "new" / "a.txt").write_text("Total: 9")
    rows = labels("id,total,total.source,total.context\na.txt,5,5,Total: 5")
    assert with_texts(rows, [Document("new/a.txt", path=other)], tmp_path)[0].text == "Total: 5"
    with pytest.raises(ExtractionError, match="has now, which lacks 'Total: 5'"):
        with_texts(rows, [], tmp_path / "new")
    with pytest.raises(ExtractionError, match="written for another text"):
        LabelIndex(rows).find(Document("a.txt", "Total: 9"))

    index = LabelIndex(rows)
    assert index.find(Document("2026/a.txt", "A table's row")) is None
    assert index.find(Document("new/a.txt", path=other)) is rows[0]
    with pytest.raises(ExtractionError, match=r"may label new/a\.txt or old/a\.txt"):
        index.find(Document("old/a.txt", path=other))


def test_line_items_stay_with_an_id_whose_zeros_a_spreadsheet_has_dropped(tmp_path):
    schema = RecordSchema({"properties": {"items": {"type": "array", "items": SCHEMA.definition}}})
    (tmp_path / "out.csv").write_text("id,items\n007,")
    (tmp_path / "out.items.csv").write_text("id,items.line,total\n7,1,5")
    (label,) = read_labelled(tmp_path / "out.csv", schema, InputColumns())
    assert label.expected == {"items": [{"total": 5}]}
