"""Finds the text of each labelled row that has only an id, as the rows of a corrected output do."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from formwork.server.documents.content import DocumentError
from formwork.server.documents.options import ReadOptions
from formwork.server.documents.reader import SUFFIXES, Reader
from formwork.server.extraction.documents import Document
from formwork.server.extraction.labelled import LabelIndex, Labelled
from formwork.server.extraction.records import ExtractionError


def with_texts(
    rows: list[Labelled], inputs: Iterable[Document], folder: Path, password: str | None = None
) -> list[Labelled]:
    """Fills in the text of each labelled row that has only an id.

    An id names one of `inputs`, or else a file: from here, or from `folder`, where the labels are.
    """
    textless = [row for row in rows if not row.text and row.id is not None]
    if not textless:
        return rows
    index = LabelIndex(textless)
    found = {label.id: document for document in inputs if (label := index.find(document))}

    async def with_text(row: Labelled, reader: Reader) -> Labelled:
        if row.text or row.id is None:
            return row
        paths = [
            path for path in (Path(str(row.id)), folder / str(row.id)) if path.suffix.lower() in SUFFIXES
        ]
        files = (Document(row.id, path=path) for path in paths if path.is_file())
        document = found.get(row.id)
        # An input that has only the same file name may be another batch's.
        if document is None or str(document.id) != str(row.id):
            document = next(files, document)
        if document is None:
            raise ExtractionError(
                f"{row.place} has no text, and {str(row.id)[:200]!r} is no file and none of the inputs. "
                "Name its table as an input, or write the output with --keep for the text's column"
            )
        try:
            text = (await document.read(reader, ReadOptions(password))).text
        except DocumentError as error:
            raise ExtractionError(f"{row.place} labels {row.id}: {error}") from None
        row.check_quotes(document.id, text)
        return replace(row, text=text)

    async def read_all() -> list[Labelled]:
        with closing(Reader()) as reader:
            return [await with_text(row, reader) for row in rows]

    # The caller's thread may be running an event loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, read_all()).result()
