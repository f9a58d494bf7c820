import io
import os
from email.message import EmailMessage
from pathlib import Path

import pytest
from PIL import Image

from formwork.server.extraction.documents import find_documents
from formwork.server.extraction.formats import read_content
from formwork.server.extraction.records import DocumentError, ExtractionError
from tests.server.extraction.files import opened, pdf, picture, workbook


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(name, data, column="text"):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return [(document.id, document.text or document.error) for document in find_documents([name], column)]


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("a.TXT", "\ufeffCafé\r\n3 €\r\n".encode(), "Café\n3 €\n"),
        (
            "a.html",
            "<style>p {}</style><p>Café &amp; <b>tea</b></p><script>x</script>".encode(),
            "Café & tea",
        ),
        ("a.htm", '<meta charset="windows-1252"><p>Café 3 €'.encode("cp1252"), "Café 3 €"),
        ("a.eml", b"Content-Transfer-Encoding: quoted-printable\r\rOne=\r two", "One two"),
        ("a.pdf", pdf("One", "", "Two"), "One\n\nTwo"),
        ("a.eml", "Subject: =?utf-8?q?Caf=C3=A9?=\r\n\r\n3 €\r\n".encode(), "Subject: Café\n\n3 €"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_gives_its_text(name, data, text):
    content = read_content(name, data)
    assert (content.text, content.images) == (text, [])


def test_mail_gives_its_body_and_attachments():
    mail = EmailMessage()
    mail["From"] = "a@example.com"
    mail.set_content("<p>See <i>attached</i></p>", subtype="html")
    mail.add_attachment(pdf("Total: 5"), "application", "pdf", filename="bill.pdf")
    mail.add_attachment(picture(), "image", "png", filename="scan.png")
    mail.add_attachment(picture(), "image", "png", filename="logo.png", disposition="inline")
    content = read_content("a.eml", mail.as_bytes())
    assert content.text.split("\n\n") == [
        *("From: a@example.com", "See attached", "Attachment: bill.pdf", "Total: 5", "Attachment: scan.png")
    ]
    assert len(content.images) == 1


def test_pages_without_text_are_images():
    content = read_content("a.pdf", pdf(None, "Two"))
    (page,) = map(opened, content.images)
    assert (content.text, page.size) == ("Two", (500, 250))
    assert page.getpixel((250, 125)) == pytest.approx((255, 0, 0), abs=8)

    pages = [Image.new("L", (9, 9))] * 2
    assert len(read_content("a.tif", picture(kind="TIFF", save_all=True, append_images=pages)).images) == 3


def test_a_photo_is_turned_upright_and_scaled_down_and_transparency_is_white():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert opened(read_content("a.jpg", picture((4096, 64), "JPEG", exif=exif)).images[0]).size == (32, 2048)
    Image.new("RGBA", (8, 8)).save(clear := io.BytesIO(), "PNG")
    assert opened(read_content("a.png", clear.getvalue()).images[0]).getpixel((4, 4)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", "Café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "Tea".encode("utf-16-le"), "UTF-16"),
        ("a.pdf", b"%PDF-1.4 torn", "can't be read as a .pdf"),
        ("a.png", b"GIF", "not a JPEG, PNG"),
    ],
)
def test_a_bad_file_names_the_cause(name, data, cause):
    with pytest.raises(DocumentError, match=cause):
        read_content(name, data)


CLEAN = [("7", "Tea, hot"), ("8", "Two\nlines; é")]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", 'id,text\n7,"Tea, hot"\n8,"Two\nlines; é"\n'),
        ("a.csv", '\ufeffID;Text \r\n7;Tea, hot\r\n;\r\n\r\n8;"Two\r\nlines; é"'),
        ("a.csv", 'Orders, by text\n\nsep=|\nid|text|\n7|Tea, hot\nid|text|\n8|"Two\nlines; é"|\n'),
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
        ("a.xlsx", workbook([["id", "body"]]), "no column 'text'. Its first row has: id, body"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2 of a.csv has a stray quote"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "text\nCafé\n".encode("cp1252"), "save it as UTF-8"),
        ("a.xlsx", "text\na\n", "can't be read as an .xlsx"),
    ],
    ids=lambda value: value[:9] if isinstance(value, str) else "",
)
def test_a_bad_table_names_the_cause(name, data, cause):
    with pytest.raises(ExtractionError, match=cause):
        rows_of(name, data)


def test_folders_and_globs_find_every_file_once_in_order():
    Path("in/sub").mkdir(parents=True)
    for name in ("b.txt", "a.docx", "sub/c.md", ".hidden.txt", "~$a.xlsx", "out.csv", "bad.csv"):
        Path("in", name).write_text("x")
    Path("in/rows.csv").write_text("text\nx\n")
    Path(os.fsdecode(b"in/z\xe9.txt")).write_text("x")

    found = {each.id: each.error for each in find_documents(["in"], "text", skip=[Path("in/out.csv")])}
    assert list(found) == [
        "in/a.docx",
        "in/b.txt",
        "in/bad.csv",
        "in/rows.csv:1",
        "in/sub/c.md",
        "in/z\\xe9.txt",
    ]
    assert [name for name, error in found.items() if error] == ["in/a.docx", "in/bad.csv"]
    assert [each.id for each in find_documents(["in/**/*.md", "in/b.*"], "text")] == [
        "in/sub/c.md",
        "in/b.txt",
    ]
    with pytest.raises(ExtractionError, match="no file or folder missing"):
        list(find_documents(["missing"], "text"))
