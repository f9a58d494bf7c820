import os
from pathlib import Path

import pytest

from formwork.server.extraction.documents import InputColumns, find_documents
from formwork.server.extraction.records import ExtractionError
from tests.server.extraction.files import workbook


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(name, data, column="text"):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return [
        (document.id, document.text or document.error)
        for document in find_documents([name], InputColumns([column]))
    ]


CLEAN = [("7", "Tea, hot"), ("8", "Two\nlines; é")]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", 'id,text\n7,"Tea, hot"\n8,"Two\nlines; é"\n'),
        ("a.csv", '\ufeffID;Text \r\n7;Tea, hot\r\n;\r\n\r\n8;"Two\r\nlines; é"'),
        ("a.csv", 'Orders, by text\n\nsep=|\nid|text|\n7|Tea, hot\nid|text|\n8|"Two\nlines; é"|\n'),
        ("a.csv", 'id,text\r\n7,"Tea, hot"\r\n8,"Two\nlines; é"\r\n'.encode("cp1252")),
        ("a.csv", 'id\ttext\r\n7\tTea, hot\r\n8\t"Two\nlines; é"\r\n'.encode("utf-16")),
        ("a.tsv", 'text\tid\nTea, hot\t7\n"Two\nlines; é"\t8\n'),
        ("a.jsonl", '\ufeff{"id": "7", "text": "Tea, hot"}\r\n\r\n{"id": "8", "text": "Two\\nlines; é"}'),
        (
            "a.xlsx",
            workbook(
                [["Notes"]],
                [["Title"], [], [None, "id", "text"], [None, 7, "Tea, hot"], [], [None, 8, "Two\nlines; é"]],
            ),
        ),
    ],
    ids=lambda value: value[:9] if isinstance(value, str) else "",
)
def test_a_table_as_people_save_it_gives_the_same_rows(name, data):
    assert rows_of(name, data) == CLEAN


def test_rows_without_ids_are_numbered_and_one_column_has_no_separator():
    long = "x" * 200_000
    assert rows_of("a.csv", f"Mail Body\nTea, hot\n\n{long}\n", "mail_body") == [(1, "Tea, hot"), (2, long)]


def test_a_bad_row_fails_alone():
    assert rows_of("a.csv", "id,text\n1,\n2,a,b\n3,c\n") == [
        ("1", "At line 2, 'text' holds no text."),
        ("2", "At line 3, the row is wider than the header, with 3 cells to its 2."),
        ("3", "c"),
    ]
    torn, good = rows_of("a.jsonl", '{"text": "a\n{"id": 0, "text": "b"}')
    assert "line 1" in torn[1] and good == (0, "b")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", "id,body\n1,a\n", "no column 'text'. Its first row has: id,body"),
        ("a.jsonl", '{"body": "a"}', "no column 'text'. Its first row has: body"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2 of a.csv has a stray quote"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.xlsx", "text\na\n", "can't be read as an .xlsx"),
    ],
    ids=lambda value: value[:9] if isinstance(value, str) else "",
)
def test_a_bad_table_names_the_cause(name, data, cause):
    with pytest.raises(ExtractionError, match=cause):
        rows_of(name, data)


def test_a_workbook_without_a_text_column_is_one_document_unless_a_column_is_named():
    assert rows_of("a.xlsx", workbook([["Total", 5]])) == [("a.xlsx", None)]
    with pytest.raises(ExtractionError, match=r"no column 'body'. Its first row has: Total, 5"):
        rows_of("a.xlsx", workbook([["Total", 5]]), "body")


def test_folders_and_globs_find_every_file_once_in_order():
    Path("in/sub").mkdir(parents=True)
    for name in ("b.txt", "a.zip", "sub/c.md", ".hidden.txt", "~$a.xlsx", "out.csv", "bad.csv"):
        Path("in", name).write_text("x")
    Path("in/rows.csv").write_text("text\nx\n")
    Path(os.fsdecode(b"in/z\xe9.txt")).write_text("x")

    found = {
        each.id: each.error for each in find_documents(["in"], InputColumns(), skip=[Path("in/out.csv")])
    }
    assert list(found) == [
        "in/a.zip",
        "in/b.txt",
        "in/bad.csv",
        "in/rows.csv:1",
        "in/sub/c.md",
        "in/z\\xe9.txt",
    ]
    assert [name for name, error in found.items() if error] == ["in/a.zip", "in/bad.csv"]
    assert [each.id for each in find_documents(["in/**/*.md", "in/b.*"], InputColumns())] == [
        "in/sub/c.md",
        "in/b.txt",
    ]
    with pytest.raises(ExtractionError, match="no file or folder missing"):
        list(find_documents(["missing"], InputColumns()))
