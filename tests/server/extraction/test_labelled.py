import pytest

from formwork.server.extraction.documents import Document, InputColumns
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
