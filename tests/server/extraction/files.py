"""Makes the kinds of file that users bring."""

import base64
import ctypes
import io

import openpyxl
import pypdfium2
from PIL import Image


def picture(size=(40, 20), kind="PNG", **options):
    Image.new("RGB", size, "red").save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def pdf(*pages):
    """Makes a PDF. Each page is its text, "" for a blank one, or None for a scan."""
    document = pypdfium2.PdfDocument.new()
    for text in pages:
        page = document.new_page(200, 100)
        if text is None:
            image = pypdfium2.PdfImage.new(document)
            image.load_jpeg(io.BytesIO(picture(kind="JPEG")))
            image.set_matrix(pypdfium2.PdfMatrix().scale(200, 100))
            page.insert_obj(image)
        elif text:
            line = pypdfium2.raw.FPDFPageObj_NewTextObj(document, b"Helvetica", 10)
            wide = ctypes.create_string_buffer(f"{text}\0".encode("utf-16-le"))
            pypdfium2.raw.FPDFText_SetText(line, ctypes.cast(wide, pypdfium2.raw.FPDF_WIDESTRING))
            pypdfium2.raw.FPDFPageObj_Transform(line, 1, 0, 0, 1, 10, 50)
            pypdfium2.raw.FPDFPage_InsertObject(page, line)
        page.gen_content()
    document.save(data := io.BytesIO())
    document.close()
    return data.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()
