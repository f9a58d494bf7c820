"""From the files, folders, globs and tables that a user names, to one `Document` at a time."""

import asyncio
import glob
import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from formwork.server.documents.content import Content, DocumentError
from formwork.server.documents.options import FILE_BYTES, ReadOptions
from formwork.server.documents.reader import SUFFIXES, Reader
from formwork.server.documents.sheets import UnsavedFormula
from formwork.server.extraction.records import ExtractionError, RecordId
from formwork.server.extraction.tables import (
    TABLE_READERS,
    UNSAVED,
    WORKBOOKS,
    NoSuchTable,
    Row,
    column_key,
    read_table,
)


@dataclass(frozen=True)
class InputColumns:
    """Which columns of an input table make a document."""

    text: Sequence[str] = ("text",)
    id: str | None = None
    """The column that holds each row's id. By default, the column `id` if there is one."""
    kept: Sequence[str] = ()


@dataclass(frozen=True)
class Document:
    """One input to extract from: a text, an unread file, or the reason why it is neither."""

    id: RecordId
    text: str | None = None
    path: Path | None = None
    error: str | None = None
    kept: dict[str, Any] = field(default_factory=dict)
    numbered: bool = False
    """Whether the document's id is only its row number, which changes when a row is added above it."""

    async def read(self, reader: Reader, options: ReadOptions) -> Content:
        """Reads the document's text and images, or raises `DocumentError`."""
        if self.error:
            raise DocumentError(self.error)
        try:
            content = Content(self.text or "")
            if self.path:
                content = await reader.read(
                    self.path.name, await asyncio.to_thread(self.path.read_bytes), options
                )
        except OSError as error:
            raise DocumentError(f"It can't be read: {error.strerror}.") from None
        if not (content.text.strip() or content.images):
            raise DocumentError(" ".join(content.missing) or "It has no text.")
        return content

    def digest(self) -> bytes | None:
        """Returns a hash of the document's content, or None if it has none."""
        if self.path is None:
            return None if self.text is None else hashlib.sha256(self.text.encode()).digest()
        try:
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest() + self.path.suffix.encode()
        except OSError:
            return None


def find_documents(
    names: Sequence[str], columns: InputColumns, skip: Collection[Path] = (), whole_input: bool = True
) -> Iterator[Document]:
    """Yields a document for each file and each table row that the user's inputs name.

    Folders and globs leave out the files in `skip`. A row without an id is named by its number, and by its
    file too unless that is the whole input.
    """
    skipped = {path.resolve() for path in skip}
    for name in names:
        if Path(name).is_file():
            yield from _documents_in(Path(name), columns, alone=whole_input and len(names) == 1)
            continue
        for path in _files(name):
            if path.resolve() not in skipped:
                try:
                    yield from _documents_in(path, columns, alone=False)
                except ExtractionError as error:
                    yield Document(_id_of(path), error=f"{error}.")


def row_id(row: Row, column: str | None = None) -> RecordId | None:
    given: Any = row.cells.get(column_key(column or "id"))
    # pandas writes the integers of a column that has gaps as floats.
    if isinstance(given, float) and given.is_integer():
        return int(given)
    if given is None or type(given) is int:
        return given
    return str(given).strip() or None


def _files(name: str) -> Iterator[Path]:
    if Path(name).exists() and not Path(name).is_dir():
        raise ExtractionError(f"{name} must be a regular file or a folder")
    # glob.glob takes absolute patterns and leaves out hidden files, where Path.glob does neither.
    matches = [name] if Path(name).is_dir() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
    if not matches:
        raise ExtractionError(f"there is no file or folder {name[:200]}")
    for match in map(Path, matches):
        if not match.is_dir():
            yield match
        # `**` has matched the files inside already.
        elif "**" not in name:
            yield from _walk(match)


def _walk(folder: Path) -> Iterator[Path]:
    try:
        # Office leaves a ~$ file beside each one that it has open.
        names = sorted(path.name for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    except OSError as error:
        raise ExtractionError(f"can't read the folder {folder}: {error.strerror}") from None
    for path in (folder / name for name in names):
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path)
        else:
            yield path


def _documents_in(path: Path, columns: InputColumns, alone: bool) -> Iterator[Document]:
    name, suffix = _id_of(path), path.suffix.lower()
    if not path.is_file():
        yield Document(name, error="It is not a regular file.")
    elif suffix in TABLE_READERS and not _is_one_document(path, columns):
        for number, row in enumerate(_rows(path, columns), start=1):
            yield row_document(row, number if alone else f"{name}:{number}", columns)
    elif suffix not in SUFFIXES:
        known = ", ".join(dict.fromkeys([*SUFFIXES, *TABLE_READERS]))
        yield Document(name, error=f"Its extension is not one of {known}.")
    elif path.stat().st_size > FILE_BYTES:
        yield Document(name, error=f"It is larger than the limit of {FILE_BYTES >> 20} MiB.")
    else:
        yield Document(name, path=path)


def _is_one_document(path: Path, columns: InputColumns) -> bool:
    """Whether a workbook is one document and not a table of them: it lacks the default text column."""
    if path.suffix.lower() not in WORKBOOKS or list(columns.text) != ["text"] or columns.id or columns.kept:
        return False
    try:
        next(read_table(path, columns.text), None)
    except NoSuchTable:
        return True
    return False


def row_document(row: Row, default_id: RecordId, columns: InputColumns) -> Document:
    """Makes a document of a table's row. Several text columns become lines of "name: cell"."""
    given = row_id(row, columns.id)
    cells = {name: row.cells.get(column_key(name)) for name in columns.text}
    stated = {name: cell for name, cell in cells.items() if cell is not None and str(cell).strip()}
    text: Any = next(iter(stated.values()), None)
    if len(cells) > 1 and stated:
        text = "\n".join(f"{name}: {cell}" for name, cell in stated.items())
    error = None
    used = (*columns.text, columns.id or "id", *columns.kept)
    if row.fault:
        error = f"At {row.place}, the row is {row.fault}."
    elif unsaved := [name for name in used if isinstance(row.cells.get(column_key(name)), UnsavedFormula)]:
        error = f"At {row.place}, {unsaved[0]!r} {UNSAVED}."
    elif not isinstance(text, str):
        error = f"At {row.place}, {' and '.join(map(repr, cells))} hold{'s' * (len(cells) == 1)} no text."
    kept = {name: row.cells.get(column_key(name)) for name in columns.kept}
    name = default_id if given is None else given
    return Document(name, None if error else text, error=error, kept=kept, numbered=given is None)


def _rows(path: Path, columns: InputColumns) -> Iterator[Row]:
    """Yields an input table's rows, and raises at the end if no row had one of the named columns."""
    missing = [name for name in (*columns.text, columns.id, *columns.kept) if name]
    names: Collection[str] = ()
    for row in read_table(path, columns.text):
        missing = [name for name in missing if column_key(name) not in row.cells]
        names = names or row.cells
        yield row
    if missing and names:
        raise ExtractionError(f"{path} has no column {missing[0]!r}. It has: {', '.join(names)[:200]}")


def _id_of(path: Path) -> str:
    """Returns a file's path as a document id, escaping the bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")
