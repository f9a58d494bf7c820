"""Writes the files in samples/ with real producers, so that the tests need none of them installed.

    python -m tests.server.documents.produce

It needs LibreOffice, Poppler and qpdf on the PATH, and npm's @tutao/oxmsg on the NODE_PATH.
"""

import datetime
import shutil
import subprocess
import tempfile
from pathlib import Path

import openpyxl
import pptx
from PIL import Image
from pptx.util import Cm

SAMPLES = Path(__file__).with_name("samples")
ROWS = [
    ["Item", "Debit", "Credit", "Count"],
    ["Oak shelf", "400.01", "", "3"],
    ["Refund", "", "40.00", "1"],
    ["Café table", "1,250.50", "", "12"],
]
_NAMESPACES = " ".join(
    f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
    for prefix, name in {
        **{name: name for name in ("office", "text", "table", "style", "form")},
        **{"draw": "drawing", "svg": "svg-compatible", "fo": "xsl-fo-compatible"},
    }.items()
)
_TABLE = "".join(
    "<table:table-row>"
    + "".join(f"<table:table-cell><text:p>{cell}</text:p></table:table-cell>" for cell in row)
    + "</table:table-row>"
    for row in ROWS
)
_ORDER = f"""<text:p>Order PO-7731 from Linden Joinery</text:p><text:p/>
<table:table><table:table-column table:number-columns-repeated="4"/>{_TABLE}</table:table><text:p/>
<text:p>Delivery is free<text:note text:note-class="footnote"><text:note-citation>1</text:note-citation>
<text:note-body><text:p>Within the county</text:p></text:note-body></text:note></text:p>
<text:p text:style-name="NewPage">Total due 1,610.51 EUR</text:p>"""
_FORM = """<office:forms><form:form form:name="Claim">
<form:text form:name="firm" form:id="firm" form:current-value="Linden Joinery" form:value="Linden Joinery"/>
<form:checkbox form:name="paid" form:id="paid" form:current-state="checked" form:state="checked"/>
<form:checkbox form:name="urgent" form:id="urgent"/></form:form></office:forms>""" + "".join(
    f'<text:p>{label} <draw:control text:anchor-type="as-char" svg:y="-0.35cm" svg:width="{width}cm" '
    f'svg:height="0.45cm" draw:control="{name}"/></text:p><text:p/>'
    for label, name, width in [("Applicant:", "firm", 6), ("Paid:", "paid", 0.5), ("Urgent:", "urgent", 0.5)]
)
LEFT = "The river rose through the night and by morning it had covered the lower meadow and the lane. " * 4
RIGHT = "Prices at the market fell for a third week as the harvest came in early across the valley. " * 4
_COLUMNS = f"""<text:section text:name="Two" text:style-name="Two"><text:p>{LEFT}</text:p>
<text:p text:style-name="NewColumn">{RIGHT}</text:p></text:section>"""
_TERMS = """<text:list text:style-name="Clauses"><text:list-item text:start-value="3"><text:p>Payment</text:p>
<text:list><text:list-item><text:p>Within 30 days</text:p></text:list-item>
<text:list-item><text:p>By transfer</text:p><text:list><text:list-item text:start-value="4">
<text:p>In euros</text:p>
</text:list-item></text:list></text:list-item></text:list></text:list-item></text:list>
<text:p>Late payment bears interest.</text:p>
<text:list text:style-name="Clauses" text:continue-numbering="true"><text:list-item><text:p>Delivery</text:p>
<text:list><text:list-item><text:p>To the door</text:p>
</text:list-item></text:list></text:list-item></text:list>
<text:list text:style-name="Clauses"><text:list-item><text:p>Annex</text:p></text:list-item></text:list>"""
_OUTLOOK_MAIL = """
const {Email, Attachment} = require("@tutao/oxmsg"), fs = require("fs");
const mail = new Email(false);
mail.subject("Order PO-7731").sender("sales@linden.example", "Linden Joinery");
mail.to("office@harbour-cafe.example", "Harbour Cafe").cc("books@harbour-cafe.example", "Accounts");
mail.bodyText("The order for the café is attached.");
mail.attach(new Attachment(new Uint8Array(fs.readFileSync("order.pdf")), "order.pdf"));
fs.writeFileSync("order.msg", mail.msg());
"""


def writer_document(body):
    return f"""<?xml version="1.0" encoding="UTF-8"?>
<office:document {_NAMESPACES} office:version="1.3" office:mimetype="application/vnd.oasis.opendocument.text">
<office:automatic-styles><style:page-layout style:name="Page"><style:page-layout-properties
 fo:page-width="21cm" fo:page-height="14.8cm" fo:margin="2cm"/><style:header-style/></style:page-layout>
<style:style style:name="NewPage" style:family="paragraph">
<style:paragraph-properties fo:break-before="page"/></style:style>
<style:style style:name="NewColumn" style:family="paragraph">
<style:paragraph-properties fo:break-before="column"/></style:style>
<style:style style:name="Two" style:family="section"><style:section-properties>
<style:columns fo:column-count="2" fo:column-gap="1cm"/></style:section-properties></style:style>
<text:list-style style:name="Clauses">
<text:list-level-style-number text:level="1" style:num-format="1" style:num-suffix="."/>
<text:list-level-style-number text:level="2" style:num-format="a" text:display-levels="2"/>
<text:list-level-style-number text:level="3" style:num-format="i" style:num-prefix="(" style:num-suffix=")"/>
</text:list-style></office:automatic-styles><office:master-styles>
<style:master-page style:name="Standard" style:page-layout-name="Page">
<style:header><text:p>Registered number 0451</text:p></style:header></style:master-page>
</office:master-styles><office:body><office:text>{body}</office:text></office:body></office:document>"""


def write_drafts(folder):
    """Writes the draft files that LibreOffice opens, and then saves in its own way."""
    for name, body in [("order", _ORDER), ("form", _FORM), ("columns", _COLUMNS), ("terms", _TERMS)]:
        (folder / f"{name}.fodt").write_text(writer_document(body))
    book = openpyxl.Workbook()
    book.active.title = "Stock"
    book.active.append(["Item", "Due", "Price", "Count", "Sum"])
    book.active.append(["Oak shelf", datetime.date(2026, 3, 14), 400.01, 3, "=C2*D2"])
    book.active.append(["Café table", None, 0.1, 3, "=C3*D3"])
    book.create_sheet("Rates").append(["Tax", 0.19, "Code", 451])
    book["Rates"]["B1"].number_format, book["Rates"]["D1"].number_format = "0%", "0000"
    book.create_sheet("Hidden").append(["Not shown"])
    book["Hidden"].sheet_state = "hidden"
    book.save(folder / "stock.xlsx")
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[5]).shapes.title.text = "Order PO-7731"
    slide = deck.slides.add_slide(deck.slide_layouts[6])
    table = slide.shapes.add_table(len(ROWS), len(ROWS[0]), Cm(2), Cm(5), Cm(20), Cm(6)).table
    for cell, text in zip(table.iter_cells(), (text for row in ROWS for text in row), strict=True):
        cell.text = text
    slide.notes_slide.notes_text_frame.text = "Ask about delivery"
    deck.save(folder / "deck.pptx")


def main():
    def run(*command):
        subprocess.run(command, cwd=SAMPLES, check=True)

    shutil.rmtree(SAMPLES)
    SAMPLES.mkdir()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_drafts(folder)
        for kind, drafts in {
            "pdf": ["order.fodt", "form.fodt", "columns.fodt"],
            "docx": ["order.fodt", "terms.fodt"],
            "html": ["order.fodt"],
            "pptx": ["deck.pptx"],
            **{kind: ["stock.xlsx"] for kind in ("xlsx", "xls", "ods")},
        }.items():
            run("soffice", "--headless", "--convert-to", kind, *(folder / draft for draft in drafts))
        run("pdftoppm", "-r", "130", "-gray", "order.pdf", folder / "page")
        first, second = (Image.open(path).rotate(1, fillcolor=255) for path in sorted(folder.glob("page*")))
        first.save(SAMPLES / "scan.pdf", resolution=130, save_all=True, append_images=[second], quality=50)
    run("pdftocairo", "-pdf", "order.pdf", "order-cairo.pdf")
    run("qpdf", "order.pdf", "--rotate=90", "order-turned.pdf")
    run("qpdf", "order.pdf", "--encrypt", "linden", "owner", "256", "--", "order-locked.pdf")
    run("node", "--eval", _OUTLOOK_MAIL)


if __name__ == "__main__":
    main()
