"""Turning bytes into text, and the rows of a table into lines."""

import codecs
import re
from collections.abc import Iterable, Mapping

import webencodings

from formwork.server.documents.content import DocumentError

SEPARATOR = " | "
"""The text between the cells of a table's row, whatever the file's format."""
_PADDING = re.compile(r"(?<!\0)\0++(?=[\r\n]|\Z)")
"""Matches the NULs with which exports of fixed-width fields pad their lines."""


def decode(data: bytes, label: str | None = None) -> str:
    """Decodes text by its byte-order mark, or else as UTF-8, by its charset `label`, or as Windows-1252.

    The order is fixed, since detectors misread short texts: they take "£5" for Polish or Chinese.
    """
    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return ""
    declared = [codec] if (codec := _codec(label)) else []
    # Seven-bit encodings, such as ISO-2022-JP, are valid UTF-8 too.
    encodings = declared if declared and data.isascii() else ["utf-8", *declared, "windows-1252"]
    from bs4.dammit import UnicodeDammit  # Slow to import, and a server needs it only in its readers.

    read = UnicodeDammit(data, user_encodings=encodings)
    text = _PADDING.sub("", read.unicode_markup or "")
    is_known = read.original_encoding in (*encodings, read.detector.sniffed_encoding)
    if "\0" in text or read.contains_replacement_characters or not is_known:
        raise DocumentError("It is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _codec(label: str | None) -> str | None:
    """Python's name for a charset. Browsers know labels that Python does not, and the other way round."""
    try:
        known = webencodings.lookup(label or "")
        name = known.codec_info.name if known and known.name != "replacement" else label
        return codecs.lookup(name or "").name
    except LookupError:
        return None


def table_text(rows: Iterable[Mapping[int, str]]) -> str:
    """Writes a table as text, with a line for each row. Rows and columns with no text are left out."""
    filled = [
        {column: " ".join(cell.split()) for column, cell in row.items() if cell.strip()} for row in rows
    ]
    places = {column: place for place, column in enumerate(sorted({key for row in filled for key in row}))}
    lines = []
    for row in filter(None, filled):
        cells = [""] * (places[max(row)] + 1)
        for column, cell in row.items():
            cells[places[column]] = cell
        lines.append(SEPARATOR.join(cells))
    return "\n".join(lines)
