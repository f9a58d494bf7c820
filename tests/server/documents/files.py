"""The samples that real programs wrote (see produce.py), and PDFs that are drawn in a chosen order."""

import ctypes
import io
from pathlib import Path

import pypdfium2
from pypdfium2 import raw

from formwork.server.documents.formats import read_file
from formwork.server.documents.options import ReadOptions

SAMPLES = Path(__file__).with_name("samples")
TABLE = """\
Item | Debit | Credit | Count
Oak shelf | 400.01 |  | 3
Refund |  | 40.00 | 1
Café table | 1,250.50 |  | 12"""
WIDTH, HEIGHT = 600, 800


def sample(name):
    return (SAMPLES / name).read_bytes()


def read(name, data=None, **options):
    data = sample(name) if data is None else data
    return read_file(name, data.encode() if isinstance(data, str) else data, ReadOptions(**options))


def place_of(content, text):
    start = content.text.index(text)
    return content.locate(start, start + len(text))


def saved(document):
    document.save(data := io.BytesIO())
    return data.getvalue()


def draw(document, page, text, x, y):
    """Draws text on a PDF page in 10 points. `y` counts from the page's bottom."""
    line = raw.FPDFPageObj_NewTextObj(document, b"Helvetica", 10)
    wide = ctypes.create_string_buffer(f"{text}\0".encode("utf-16-le"))
    raw.FPDFText_SetText(line, ctypes.cast(wide, raw.FPDF_WIDESTRING))
    raw.FPDFPageObj_Transform(line, 1, 0, 0, 1, x, y)
    raw.FPDFPage_InsertObject(page, line)


def drawn(*texts):
    """A page with each (text, x, y), drawn by PDFium in that order."""
    document = pypdfium2.PdfDocument.new()
    page = document.new_page(WIDTH, HEIGHT)
    for text in texts:
        draw(document, page, *text)
    page.gen_content()
    return saved(document)
