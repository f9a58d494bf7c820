"""Reads a PDF with PDFium: its text, its forms, the scans and pictures on its pages, and attached files."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, partial

import pypdfium2
from PIL import Image, ImageDraw
from pypdfium2 import raw

from formwork.server.documents import ocr
from formwork.server.documents.content import Box, Content, DocumentError
from formwork.server.documents.context import Context
from formwork.server.documents.layout import Word, lay_out
from formwork.server.documents.pdf_words import Frame, annotation_words, page_text

_PAGE: Box = (0.0, 0.0, 1.0, 1.0)
_PIXELS_PER_POINT = 2.5
_LOGO_SHARE = 0.05
"""A picture that covers less than this share of its page counts as a logo."""
_LINE_POINTS = 7
"""The least height and width of a picture in a PDF, in points. Less is a rule or a bullet."""
_OUTLINES_PER_WORD = 30
"""The vector shapes for each word of text past which a PDF page counts as having text drawn as outlines."""
_ELECTRONIC_INVOICE = re.compile(rb"CrossIndustry(?:Invoice|Document)|xsd:(?:Invoice|CreditNote)-2")
"""Matches the XML namespaces of electronic invoices: Factur-X, ZUGFeRD and UBL."""


def read_pdf(data: bytes, context: Context) -> Content:
    with closing(_open(data, context.options.password)) as document:
        context.count_pages(len(document))
        is_dynamic = document.get_formtype() == raw.FORMTYPE_XFA_FULL
        if document.get_formtype() != raw.FORMTYPE_NONE:
            document.init_forms()
        sections = [_read_page(document, index, context) for index in range(len(document))]
        if is_dynamic:
            sections.append(Content(missing=["Its XFA form was not read. Print it to a new PDF."]))
        return Content.joined([*sections, *_attachments(document, context)])


def _open(data: bytes, password: str | None) -> pypdfium2.PdfDocument:
    """Opens a PDF, first with no password, since one that is only protected against copying needs none."""
    for attempt in dict.fromkeys([None, password]):
        try:
            return pypdfium2.PdfDocument(data, password=attempt)
        except pypdfium2.PdfiumError as error:
            if error.err_code != raw.FPDF_ERR_PASSWORD:
                raise
    raise DocumentError("The password does not open it." if password else "It needs a password.")


def _attachments(document: pypdfium2.PdfDocument, context: Context) -> Iterator[Content]:
    for index in range(document.count_attachments()):
        attachment = document.get_attachment(index)
        name, data = attachment.get_name(), bytes(attachment.get_data())
        # An electronic invoice holds its pages' data again as XML, which would double its line items.
        if name.lower().endswith(".xml") and _ELECTRONIC_INVOICE.search(data[:8192]):
            yield Content(f"Attachment: {name} (this invoice as data)")
        else:
            yield context.attachment(name, data)


def _read_page(document: pypdfium2.PdfDocument, index: int, context: Context) -> Content:
    try:
        with closing(document[index]) as page:
            frame = Frame(page)
            fields, has_marks = annotation_words(page, frame, document.formenv)
            if not has_marks:
                return _page_content(page, frame, index + 1, fields, context)
            raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
        # What was flattened is part of the page once that is loaded again.
        with closing(document[index]) as page:
            return _page_content(page, frame, index + 1, fields, context)
    except pypdfium2.PdfiumError:
        return Content(missing=[f"Page {index + 1} is damaged."])


def _page_content(
    page: pypdfium2.PdfPage, frame: Frame, number: int, fields: list[Word], context: Context
) -> Content:
    text, drawn, notes = page_text(page, frame), _Drawn(), Content()
    for item in page.get_objects(max_depth=1):
        drawn.add(item, frame, [])
    is_garbled = text.unmapped > text.characters / 2
    known = [] if is_garbled else text.words
    if is_garbled or drawn.shapes > _OUTLINES_PER_WORD * len(known) or (drawn.pictures and not known):
        regions = [(_PAGE, 1.0)]
    else:
        regions = [] if drawn.has_hidden_text else _bands(drawn.pictures, frame)
    painted_out = {True: [], False: known}
    render = cache(lambda stays_image: _render(page, painted_out[stays_image]))
    words = text.words
    for region, share in regions:
        name = f"The {'scan' if share > 0.5 else 'picture'} on page {number}"
        is_logo = share < _LOGO_SHARE
        draw = partial(_crop, partial(render, context.pictures.stays_image(is_logo)), region)
        if (found := context.pictures.read(draw, name, is_logo, notes)) is not None:
            known = words = [*known, *_on_page(found, region, frame, draw().size)]
    if text.lost and not (is_garbled and (words is known or notes.images)):
        notes.missing.append(f"Page {number} has {text.lost} character(s) that its fonts do not name.")
    return Content.joined([lay_out([*words, *fields], number), notes])


@dataclass
class _Drawn:
    """The pictures, shapes and hidden text that a PDF page draws besides its visible text."""

    pictures: list[Box] = field(default_factory=list)
    shapes: int = 0
    hidden: int = 0
    shown: int = 0

    @property
    def has_hidden_text(self) -> bool:
        """Whether the page has invisible text, as a scan has after OCR."""
        return self.hidden > self.shown

    def add(self, item: pypdfium2.PdfObject, frame: Frame, matrices: list[pypdfium2.PdfMatrix]) -> None:
        if item.type == raw.FPDF_PAGEOBJ_TEXT:
            is_hidden = raw.FPDFTextObj_GetTextRenderMode(item) == raw.FPDF_TEXTRENDERMODE_INVISIBLE
            self.hidden, self.shown = self.hidden + is_hidden, self.shown + (not is_hidden)
        elif item.type == raw.FPDF_PAGEOBJ_IMAGE:
            bounds = item.get_bounds()
            for matrix in matrices:
                bounds = matrix.on_rect(*bounds)
            self.pictures.append(frame.box(*bounds))
        elif item.type == raw.FPDF_PAGEOBJ_FORM:
            for inner in item.page.get_objects(max_depth=1, form=item):
                self.add(inner, frame, [item.get_matrix(), *matrices])
        else:
            self.shapes += 1


def _bands(pictures: list[Box], frame: Frame) -> list[tuple[Box, float]]:
    """Joins a PDF page's pictures that touch vertically into boxes, each with its share of the page.

    Some scanners cut a page into strips.
    """
    bands: list[tuple[Box, float]] = []
    for left, top, right, bottom in sorted(pictures, key=lambda box: box[1]):
        share = (right - left) * (bottom - top)
        if bands and top <= bands[-1][0][3] + 0.002:
            (x0, top, x1, y1), earlier = bands.pop()
            left, right, bottom, share = min(left, x0), max(right, x1), max(bottom, y1), share + earlier
        bands.append(((left, top, right, bottom), share))
    return [
        (box, share)
        for box, share in bands
        if min((box[2] - box[0]) * frame.width, (box[3] - box[1]) * frame.height) >= _LINE_POINTS
    ]


def _render(page: pypdfium2.PdfPage, known: list[Word]) -> Image.Image:
    """Renders a PDF page with its known words painted out, so that OCR does not find them again."""
    scale = min(_PIXELS_PER_POINT, ocr.SIDE / max(page.get_size()))
    with closing(page.render(scale=scale)) as bitmap:
        image = bitmap.to_pil().convert("RGB")
    pen = ImageDraw.Draw(image)
    # The box of a slanted watermark would cover what lies under it.
    for word in (word for word in known if word.direction % 90 == 0):
        pen.rectangle(_pixels(word.box, image), fill="white")
    return image


def _pixels(box: Box, image: Image.Image) -> tuple[int, int, int, int]:
    left, top, right, bottom = (round(share * side) for share, side in zip(box, image.size * 2, strict=True))
    return left, top, max(right, left + 1), max(bottom, top + 1)


def _crop(render: Callable[[], Image.Image], region: Box) -> Image.Image:
    image = render()
    return image.crop(_pixels(region, image))


def _on_page(words: list[Word], region: Box, frame: Frame, size: tuple[int, int]) -> Iterator[Word]:
    """Converts the coordinates of OCR's words from the pixels of a page's region to the PDF page's points."""
    left, top, right, bottom = region
    scale = (right - left) * frame.width / size[0]
    for word in words:
        x0, x1 = (left + share * (right - left) for share in word.box[::2])
        y0, y1 = (top + share * (bottom - top) for share in word.box[1::2])
        yield replace(
            word,
            left=left * frame.width + word.left * scale,
            right=left * frame.width + word.right * scale,
            baseline=top * frame.height + word.baseline * scale,
            size=word.size * scale,
            box=(x0, y0, x1, y1),
        )
