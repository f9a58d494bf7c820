"""Picks the reader for a file."""

from importlib import import_module

from formwork.server.documents.content import Content, DocumentError
from formwork.server.documents.options import ReadOptions


def read_file(name: str, data: bytes, options: ReadOptions) -> Content:
    """The file's content, read in this process. Raises `DocumentError` if nothing of it can be read."""
    formats = import_module("formwork.server.extraction.formats")
    try:
        read = formats.read_content(name, data)
    except formats.DocumentError as error:
        raise DocumentError(str(error)) from None
    return Content(read.text, read.images)
