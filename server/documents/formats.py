"""Picks the reader for a file. Only a worker imports this module, and with it the formats' libraries."""

import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath

from formwork.server.documents.content import Content, DocumentError
from formwork.server.documents.context import Context
from formwork.server.documents.html import read_html_file
from formwork.server.documents.kinds import KINDS, Kind
from formwork.server.documents.mail import read_eml, read_msg
from formwork.server.documents.office import OLE, read_docx, read_pptx, read_workbook
from formwork.server.documents.options import ReadOptions
from formwork.server.documents.pdf import read_pdf
from formwork.server.documents.text import decode

_READERS: dict[Kind, Callable[[bytes, Context], Content]] = {
    "text": lambda data, _: Content(decode(data)),
    "html": read_html_file,
    "eml": read_eml,
    "msg": read_msg,
    "pdf": read_pdf,
    "docx": read_docx,
    "pptx": read_pptx,
    "workbook": read_workbook,
    "image": lambda data, context: context.pictures.read_file(data),
}
_SIGNATURES: dict[bytes, Kind] = {
    b"%PDF-": "pdf",
    b"\x89PNG": "image",
    b"\xff\xd8\xff": "image",
    b"II*\0": "image",
    b"MM\0*": "image",
}
_OFFICE_FOLDERS: dict[str, Kind] = {"word": "docx", "ppt": "pptx", "xl": "workbook"}
_OUTLOOK_STREAM = "__properties_version1.0".encode("utf-16-le")
_NUMBERED = re.compile(r"(.*?(?:[Pp]age|[Pp]icture|slide) )(\d+)\b(.*)")


def read_file(name: str, data: bytes, options: ReadOptions) -> Content:
    """Reads a file's content in this process. Raises `DocumentError` if nothing of it can be read."""
    content = _read(name, data, Context(options, _read))
    content.missing = _folded(content.missing)
    if len(content.text) > options.characters:
        raise DocumentError(f"It has more than the limit of {options.characters:,} characters.")
    if content.missing and not (content.text.strip() or content.images):
        raise DocumentError(" ".join(content.missing))
    return content


def _read(name: str, data: bytes, context: Context) -> Content:
    suffix = PurePath(name).suffix.lower()
    kind = _by_content(data) or KINDS.get(suffix)
    # Here the name goes first, since an Excel 97 file may hold a mail.
    if kind is None and data.startswith(OLE) and _OUTLOOK_STREAM in data:
        kind = "msg"
    # Banks and shops export a web page under this name, which Excel opens.
    if (
        suffix == ".xls"
        and b"<table" in data[:65536].lower()
        and data.lstrip(b"\xef\xbb\xbf \r\n")[:1] == b"<"
    ):
        kind = "html"
    try:
        if kind is None:
            return _of_unknown_kind(suffix, data)
        return _READERS[kind](data, context)
    except (DocumentError, MemoryError):
        raise
    # Each library has exceptions of its own for a damaged file.
    except Exception as error:
        raise DocumentError(
            f"It can't be read as a {suffix or kind} file: {str(error).rstrip('.')}."
        ) from None


def _by_content(data: bytes) -> Kind | None:
    """Detects a binary file's kind from its bytes. Its name may be wrong, or have no extension."""
    if data.startswith(b"PK"):
        with suppress(zipfile.BadZipFile):
            folders = {name.partition("/")[0] for name in zipfile.ZipFile(io.BytesIO(data)).namelist()}
            if "[Content_Types].xml" in folders:
                return next((kind for folder, kind in _OFFICE_FOLDERS.items() if folder in folders), None)
    return next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)


def _of_unknown_kind(suffix: str, data: bytes) -> Content:
    """Reads a file of unknown kind, such as source code, as UTF-8 text, or raises `DocumentError`."""
    if suffix != ".rtf" and b"\0" not in data:
        try:
            return Content(decode(data.decode().encode()))
        except UnicodeDecodeError:
            pass
    advice = " Save it as a PDF, or in today's Office format." * (suffix in (".doc", ".ppt", ".rtf", ".odt"))
    raise DocumentError(f"It is of a kind that can't be read{f' ({suffix})' if suffix else ''}.{advice}")


def _folded(sentences: list[str]) -> list[str]:
    """Merges sentences that differ only in a page's or a picture's number into one, with a list of ranges."""
    numbers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for sentence in sentences:
        match = _NUMBERED.fullmatch(sentence)
        numbers[(match[1], match[3]) if match else (sentence, "")] += [int(match[2])] if match else []
    return [f"{head}{_ranges(set(found))}{tail}" for (head, tail), found in numbers.items()]


def _ranges(numbers: set[int]) -> str:
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
