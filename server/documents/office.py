"""Reads Word, PowerPoint and Excel files."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

import mammoth
import pptx
from lxml import etree
from pptx.enum.shapes import MSO_SHAPE_TYPE

from formwork.server.documents.content import Content, DocumentError, Place, PlacedWord
from formwork.server.documents.context import Context
from formwork.server.documents.html import read_html
from formwork.server.documents.sheets import visible_sheets
from formwork.server.documents.text import table_text
from formwork.server.documents.word_numbering import Numbering

_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")
OLE = b"\xd0\xcf\x11\xe0"
_XML = etree.XMLParser(resolve_entities=False, huge_tree=True)
_FALLBACK = "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback"
_UNCALCULATED = re.compile(rb"</f>(?:<v\s*/>|<v></v>)?</c>")
_EMPTY_RESULT = re.compile(rb't="str"[^>]*><f[^<]*</f>(?:<v\s*/>|<v></v>)</c>')


def _package(data: bytes) -> zipfile.ZipFile:
    if data.startswith(OLE):
        if _ENCRYPTED in data:
            raise DocumentError("It has a password. Save a copy without one.")
        raise DocumentError("It is in the format of Office 97. Save it in today's format, or as a PDF.")
    return zipfile.ZipFile(io.BytesIO(data))


def _parts(package: zipfile.ZipFile, pattern: str) -> list[str]:
    return sorted(name for name in package.namelist() if re.fullmatch(pattern, name))


def _paragraphs(package: zipfile.ZipFile, pattern: str) -> Content:
    """Reads the parts of an Office file that the libraries skip. A text that is stored twice is read once."""
    texts = (_xml_text(etree.fromstring(package.read(name), _XML)) for name in _parts(package, pattern))
    return Content("\n\n".join(filter(None, dict.fromkeys(texts))))


def _xml_text(root: Any) -> str:
    """The text runs of any Office XML, and the values of a chart."""
    etree.strip_elements(root, _FALLBACK)
    pieces = []
    for element in root.iter("{*}p", "{*}t", "{*}v", "{*}tab", "{*}br", "{*}ser"):
        kind = etree.QName(element).localname
        pieces.append({"t": element.text or "", "v": f" {element.text or ''}", "tab": " "}.get(kind, "\n"))
    return "\n".join(filter(None, (line.strip() for line in "".join(pieces).split("\n"))))


def _embedded(package: zipfile.ZipFile, folder: str, context: Context) -> Iterator[Content]:
    """Reads the files embedded in an Office document, except charts' workbooks, which repeat the charts."""
    charts = b"".join(package.read(name) for name in _parts(package, rf"{folder}/charts/_rels/.*"))
    for part in _parts(package, rf"{folder}/embeddings/.+"):
        if (name := PurePosixPath(part).name).encode() not in charts:
            yield context.attachment(name, package.read(part))


def _media(package: zipfile.ZipFile, names: Iterable[str], context: Context) -> Iterator[Content]:
    for name in names:
        if not name.endswith(".svg"):  # Office stores a PNG beside each.
            yield context.pictures.read_embedded(package.read(name), f"Picture {PurePosixPath(name).name}")


def _with_numbers_written(package: zipfile.ZipFile) -> io.BytesIO | None:
    """Copies a Word file with its lists' numbers written out as text. Returns None if it has no lists."""
    if not (rules := _parts(package, r"word/numbering\d*\.xml")):
        return None
    styles = [etree.fromstring(package.read(name), _XML) for name in _parts(package, r"word/styles\d*\.xml")]
    numbering = Numbering(etree.fromstring(package.read(rules[0]), _XML), styles[0] if styles else None)
    texts = _parts(package, r"word/(document|footnotes|endnotes)\d*\.xml")
    with zipfile.ZipFile(copy := io.BytesIO(), "w") as written:
        for name in texts:
            numbering.write_into(root := etree.fromstring(package.read(name), _XML))
            written.writestr(name, etree.tostring(root))
        for name in set(package.namelist()).difference(texts):
            written.writestr(name, b"<numbering/>" if name in rules else package.read(name))
    return copy


def read_docx(data: bytes, context: Context) -> Content:
    package = _package(data)
    converted = mammoth.convert_to_html(
        _with_numbers_written(package) or io.BytesIO(data),
        style_map="comment-reference => sup",
        include_embedded_style_map=False,
    )
    # mammoth ends each footnote and comment with a link back to its place.
    body = read_html(converted.value.replace('">↑</a>', '"></a>'), context)
    ignored = {
        each.message.rpartition(" ")[2]
        for each in converted.messages
        if "unrecognised element" in each.message
    }
    equations = Content()
    if any("oMath" in name for name in ignored):
        root = etree.fromstring(package.read(_parts(package, r"word/document\d*\.xml")[0]), _XML)
        equations.text = "\n".join(" ".join(each.itertext("{*}t")) for each in root.iter("{*}oMath"))
    if any("altChunk" in name for name in ignored):
        body.missing.append("A part that another program inserted was not read. Save it again in Word.")
    relations = b"".join(package.read(name) for name in _parts(package, r"word/_rels/(header|footer).*"))
    letterhead = [name for name in _parts(package, "word/media/.+") if name[5:].encode() in relations]
    return Content.joined(
        [
            *_media(package, letterhead, context),
            _paragraphs(package, r"word/header\d*\.xml"),
            body,
            equations,
            _paragraphs(package, r"word/(diagrams/data|charts/chart)\d*\.xml"),
            _paragraphs(package, r"word/footer\d*\.xml"),
            *_embedded(package, "word", context),
        ]
    )


def read_workbook(data: bytes, context: Context) -> Content:
    if data.startswith(OLE) and _ENCRYPTED in data:
        raise DocumentError("It has a password. Save a copy without one.")
    sections = []
    for name, rows in visible_sheets(io.BytesIO(data)):
        if table := table_text({at: cell for at, cell in enumerate(row) if cell} for row in rows):
            sections.append(Content(f"Sheet: {name}\n{table}"))
    if not data.startswith(OLE):
        package = _package(data)
        sections.append(_paragraphs(package, r"xl/(drawings/drawing|comments/?\D*)\d*\.xml"))
        sections += _media(package, _parts(package, "xl/media/.+"), context)
        sheets = (package.read(name) for name in _parts(package, r"xl/worksheets/[^/]+\.xml"))
        if count := sum(len(_UNCALCULATED.findall(xml)) - len(_EMPTY_RESULT.findall(xml)) for xml in sheets):
            advice = "Open it in a spreadsheet program and save it."
            sections.append(Content(missing=[f"It has {count} formula(s) with no saved result. {advice}"]))
    return Content.joined(sections)


def read_pptx(data: bytes, context: Context) -> Content:
    package = _package(data)
    deck = pptx.Presentation(io.BytesIO(data))
    context.count_pages(len(deck.slides))
    size = deck.slide_width or 1, deck.slide_height or 1
    sections = []
    for number, slide in enumerate(deck.slides, start=1):
        for shape in _in_reading_order(slide.shapes):
            content = _shape(shape, number, context)
            left, top = shape.left or 0, shape.top or 0
            edges = left, top, left + (shape.width or 0), top + (shape.height or 0)
            x0, y0, x1, y1 = (min(1, max(0, edge / side)) for edge, side in zip(edges, size * 2, strict=True))
            word = PlacedWord(0, len(content.text), Place(number, (x0, y0, x1, y1)))
            sections += [Content.of_page(content.text, [word]), Content("", content.images, content.missing)]
        # python-pptx lists no shape that has a second form for older programs, such as an equation.
        for alternative in slide.element.iterfind("{*}cSld/{*}spTree/{*}AlternateContent"):
            sections.append(Content(_xml_text(alternative)))
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        if notes is not None and notes.text.strip():
            sections.append(Content(f"Notes: {_lines(notes.text)}"))
    return Content.joined([*sections, *_embedded(package, "ppt", context)])


def _in_reading_order(shapes: Iterable[Any]) -> list[Any]:
    return sorted(shapes, key=lambda shape: (shape.top or 0, shape.left or 0))


def _lines(text: str) -> str:
    return text.replace("\v", "\n").strip()


def _shape(shape: Any, slide: int, context: Context) -> Content:
    if shape.has_text_frame:
        return Content(_lines(shape.text_frame.text))
    if getattr(shape, "has_table", False):
        return Content(
            table_text(dict(enumerate(cell.text for cell in row.cells)) for row in shape.table.rows)
        )
    if shape.shape_type == MSO_SHAPE_TYPE.GROUP:
        return Content.joined(_shape(inner, slide, context) for inner in _in_reading_order(shape.shapes))
    # A picture, a chart and a SmartArt diagram each have their content in a part of its own.
    sections = []
    for relation in shape.element.xpath(".//a:blip/@r:embed | .//c:chart/@r:id | .//*/@r:dm"):
        part = shape.part.related_part(relation)
        if part.content_type.endswith("+xml"):
            sections.append(Content(_xml_text(etree.fromstring(part.blob, _XML))))
        else:
            sections.append(context.pictures.read_embedded(part.blob, f"A picture on slide {slide}"))
    return Content.joined(sections)
