"""The words of a PDF's page and where they stand: from its text, its form fields and its notes."""

import ctypes
import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import pypdfium2
from pypdfium2 import raw

from formwork.server.documents.content import Box
from formwork.server.documents.layout import Word

_WORD_GAP = 0.3
"""The narrowest gap between two words, in ems. PDFium adds most spaces, but not between all table cells."""
_GAP_AT_ACCENT = 0.15
"""The narrowest gap between words next to an accent that a PDF draws separately, where spaces mislead."""
_ACCENTS = dict(
    zip(
        "`\u00b4\u02c6\u02dc\u00af\u02d8\u02d9\u00a8\u02da\u02dd\u02c7\u00b8\u02db",
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)
"""Maps each standalone accent character to its combining form."""
_GRID_POINTS = 16
_LINE_END_HYPHEN = (0x2, 0xFFFE)
_FIELD_SIZE = 10.0
_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW


class Frame:
    """Maps a page's own coordinates to the page as it is shown: cropped, turned, and with y downwards."""

    def __init__(self, page: pypdfium2.PdfPage) -> None:
        self.width, self.height = page.get_size()
        left, bottom, right, top = page.get_bbox()
        self.rotation: int = page.get_rotation()
        self._matrix = {
            0: (1, 0, -left, 0, -1, top),
            90: (0, 1, -bottom, 1, 0, -left),
            180: (-1, 0, right, 0, 1, -bottom),
            270: (0, -1, top, -1, 0, right),
        }[self.rotation]

    def point(self, x: float, y: float) -> tuple[float, float]:
        a, b, c, d, e, f = self._matrix
        return a * x + b * y + c, d * x + e * y + f

    def box(self, left: float, bottom: float, right: float, top: float) -> Box:
        xs, ys = zip(self.point(left, bottom), self.point(right, top), strict=True)
        shares = min(xs) / self.width, min(ys) / self.height, max(xs) / self.width, max(ys) / self.height
        x0, y0, x1, y1 = (min(1.0, max(0.0, share)) for share in shares)
        return x0, y0, x1, y1


@dataclass
class PageText:
    words: list[Word]
    characters: int
    unmapped: int
    """How many glyphs of a PDF page have no Unicode mapping. Their code is used, and may be right."""
    lost: int
    """How many glyphs of a PDF page with no Unicode mapping became U+FFFD, as their code is not printable."""


class _Letters:
    """A word of a PDF page that is being built from its letters.

    Its extents are in the page's own coordinates.
    """

    def __init__(self, text_page: Any, index: int, x: float, y: float, rect: Any, apart: bool) -> None:
        raw.FPDFText_GetMatrix(text_page, index, matrix := raw.FS_MATRIX())
        font_size = raw.FPDFText_GetFontSize(text_page, index)
        angle = math.degrees(math.atan2(matrix.b, matrix.a)) + 180 * (font_size < 0)
        # The text over a scan lies as askew as the scan did.
        self.angle = round(angle / 45) * 45 % 360
        self.cos, self.sin = math.cos(math.radians(self.angle)), math.sin(math.radians(self.angle))
        self.size = abs(font_size) * math.hypot(matrix.c, matrix.d) or 1.0
        self.index, self.apart, self.origin = index, apart, (x, y)
        self.rise = y * self.cos - x * self.sin
        self.start = self.end = x * self.cos + y * self.sin
        self.bounds = [rect.left, rect.bottom, rect.right, rect.top]
        self.letters: list[str] = []

    def add(self, letter: str, x: float, y: float, rect: Any, gap: float = _WORD_GAP) -> bool:
        """Adds a letter to a PDF page's word, unless it stands too far away to be part of it."""
        start = x * self.cos + y * self.sin
        left, bottom, right, top = rect.left, rect.bottom, rect.right, rect.top
        end = (right if self.cos > 0 else left) * self.cos + (top if self.sin > 0 else bottom) * self.sin
        if self.letters:
            size = max(self.size, (self.end - self.start) / len(self.letters))
            if max(start - self.end, self.start - end) > gap * size:
                return False
            if abs(y * self.cos - x * self.sin - self.rise) > 0.25 * size:
                return False
        self.start, self.end = min(self.start, start), max(self.end, end)
        old = self.bounds
        self.bounds = [min(old[0], left), min(old[1], bottom), max(old[2], right), max(old[3], top)]
        self.letters.append(letter)
        return True

    def word(self, frame: Frame) -> Word:
        # Characters beyond the basic plane may come as two halves.
        text = "".join(self.letters).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        length = self.end - self.start
        # A Type 3 font has its scale in a matrix of its own, so only its letters' widths show its size.
        size = self.size if length / len(text) < 2 * self.size else 2 * length / len(text)
        direction = (self.angle - frame.rotation) % 360
        cos, sin = math.cos(math.radians(direction)), math.sin(math.radians(direction))
        x, y = frame.point(*self.origin)
        left = x * cos - y * sin + self.start - (self.origin[0] * self.cos + self.origin[1] * self.sin)
        box = frame.box(*self.bounds)
        return Word(
            text, left, left + length, x * sin + y * cos, size, box, self.index, self.apart, direction
        )


def page_text(page: pypdfium2.PdfPage, frame: Frame) -> PageText:
    text_page = page.get_textpage()
    handle, found = text_page.raw, PageText([], 0, 0, 0)
    x, y, rect = ctypes.c_double(), ctypes.c_double(), raw.FS_RECTF()
    read: list[_Letters] = []
    current: _Letters | None = None
    spaced, last_object = False, None
    codes = [raw.FPDFText_GetUnicode(handle, index) for index in range(text_page.count_chars())]
    letters = [chr(code) if code < 0x110000 else "\ufffd" for code in codes]
    skipped = _join_accents(handle, letters)
    for index, (code, letter) in enumerate(zip(codes, letters, strict=True)):
        if index in skipped:
            continue
        if letter.isspace():
            current, spaced = None, spaced or not raw.FPDFText_IsGenerated(handle, index)
            continue
        found.characters += 1
        if code in _LINE_END_HYPHEN and raw.FPDFText_IsHyphen(handle, index):
            letter = "-"
        elif code < 0x20 or raw.FPDFText_HasUnicodeMapError(handle, index):
            found.unmapped += 1
            if not letter.isprintable():
                letter, found.lost = "\ufffd", found.lost + 1
        raw.FPDFText_GetCharOrigin(handle, index, x, y)
        raw.FPDFText_GetLooseCharBox(handle, index, rect)
        text_object = bytes(raw.FPDFText_GetTextObject(handle, index))
        is_new, last_object = text_object != last_object, text_object
        # A cell's text may run on into the next cell, whose own text then starts over it.
        if current and is_new and _starts_over(current, letter, x.value, y.value):
            current = None
        gap = _GAP_AT_ACCENT if index - 1 in skipped else _WORD_GAP
        if not (current and current.add(letter, x.value, y.value, rect, gap)):
            current = _Letters(handle, index, x.value, y.value, rect, is_new and not spaced)
            current.add(letter, x.value, y.value, rect)
            read.append(current)
        spaced = False
    text_page.close()
    found.words = [each.word(frame) for each in read]
    return found


def _join_accents(handle: Any, letters: list[str]) -> set[int]:
    """Put each accent that is drawn over or under a letter, as TeX draws it, into that letter.

    Returns the indexes of those accents, and of the spaces that PDFium made up beside them.
    """
    accents = [index for index, letter in enumerate(letters) if letter in _ACCENTS]
    rect, skipped = raw.FS_RECTF(), set()

    def middle(index: int) -> tuple[float, float]:
        raw.FPDFText_GetLooseCharBox(handle, index, rect)
        return (rect.left + rect.right) / 2, (rect.bottom + rect.top) / 2

    grid: dict[tuple[float, ...], list[int]] = defaultdict(list)
    for index, letter in enumerate(letters if accents else ()):
        if letter.isalpha() and letter not in _ACCENTS:
            x, y = middle(index)
            grid[x // _GRID_POINTS, y // _GRID_POINTS].append(index)
    for accent in accents:
        x, y = middle(accent)
        cells = product(*([at // _GRID_POINTS + step for step in (-1, 0, 1)] for at in (x, y)))
        near = (index for cell in cells for index in grid.get(cell, ()))
        if (base := min(near, key=lambda index: math.dist(middle(index), (x, y)), default=None)) is None:
            continue
        raw.FPDFText_GetLooseCharBox(handle, base, rect)
        if rect.left < x < rect.right and rect.bottom < y < rect.top:
            plain = letters[base].replace("\u0131", "i")
            letters[base] = unicodedata.normalize("NFC", plain + _ACCENTS[letters[accent]])
            beside = (at for at in (accent - 1, accent + 1) if letters[at : at + 1] == [" "])
            skipped |= {accent, *(at for at in beside if raw.FPDFText_IsGenerated(handle, at))}
    return skipped


def _starts_over(word: _Letters, letter: str, x: float, y: float) -> bool:
    """Whether a PDF's digit is out of step with the digit before it, and so starts a new word."""
    overlap = word.end - (x * word.cos + y * word.sin)
    return letter.isdigit() and word.letters[-1].isdigit() and abs(overlap) > 0.15 * word.size


def annotation_words(page: pypdfium2.PdfPage, frame: Frame, form: Any) -> tuple[list[Word], bool]:
    """Returns the words of a PDF page's form fields and notes, and whether other marks are left to render.

    The annotations that were read are hidden, so that flattening the page draws only the rest into it.
    """
    words: list[Word] = []
    has_marks = False
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if not raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
            if kind == raw.FPDF_ANNOT_WIDGET:
                text = _field_value(form, annotation)
            elif kind in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_STAMP):
                text = None
            else:
                text = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents") or None
            if text is None:
                has_marks |= kind in (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_STAMP, raw.FPDF_ANNOT_FREETEXT)
            else:
                raw.FPDFAnnot_GetRect(annotation, rect := raw.FS_RECTF())
                words += _placed(text, frame.box(rect.left, rect.bottom, rect.right, rect.top), frame)
                raw.FPDFAnnot_SetFlags(annotation, raw.FPDF_ANNOT_FLAG_HIDDEN)
        raw.FPDFPage_CloseAnnot(annotation)
    return words, has_marks


def _field_value(form: Any, annotation: Any) -> str | None:
    """Returns a PDF form field's value, or None if only its appearance shows it, as for a signature."""
    match raw.FPDFAnnot_GetFormFieldType(form, annotation) if form else None:
        case raw.FPDF_FORMFIELD_CHECKBOX | raw.FPDF_FORMFIELD_RADIOBUTTON:
            return "[x]" if raw.FPDFAnnot_IsChecked(form, annotation) else "[ ]"
        case raw.FPDF_FORMFIELD_TEXTFIELD | raw.FPDF_FORMFIELD_COMBOBOX | raw.FPDF_FORMFIELD_LISTBOX:
            chosen = [
                _string(raw.FPDFAnnot_GetOptionLabel, form, annotation, option)
                for option in range(raw.FPDFAnnot_GetOptionCount(form, annotation))
                if raw.FPDFAnnot_IsOptionSelected(form, annotation, option)
            ]
            return ", ".join(chosen) or _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
    return None


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _placed(text: str, box: Box, frame: Frame) -> Iterator[Word]:
    """Makes one word of a form field's text, placed on the first line of the field's box."""
    if text := " ".join(text.split()):
        left, top, right, bottom = box
        height = min((bottom - top) * frame.height, 2.5 * _FIELD_SIZE)
        baseline = top * frame.height + height / 2 + 0.35 * _FIELD_SIZE
        start = left * frame.width
        end = min(right * frame.width, start + 0.5 * _FIELD_SIZE * len(text))
        yield Word(text, start, end, baseline, _FIELD_SIZE, box, apart=True)
