"""From the files, folders, globs and tables that a user names, to one `Document` at a time."""

import glob
import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from formwork.server.extraction.formats import READERS, Content, read_content
from formwork.server.extraction.records import DocumentError, ExtractionError, RecordId
from formwork.server.extraction.tables import TABLE_READERS, Row, column_key, read_table

FILE_BYTES = 200 * 2**20


@dataclass(frozen=True)
class Document:
    """A text, a file that has not been read yet, or the reason why there is neither."""

    id: RecordId
    text: str | None = None
    path: Path | None = None
    error: str | None = None

    def read(self) -> Content:
        """Raises `DocumentError`."""
        if self.error:
            raise DocumentError(self.error)
        try:
            content = (
                read_content(self.path.name, self.path.read_bytes())
                if self.path
                else Content(self.text or "")
            )
        except OSError as error:
            raise DocumentError(f"It can't be read: {error.strerror}.") from None
        if not (content.text.strip() or content.images):
            raise DocumentError("It has no text.")
        return content

    def digest(self) -> bytes | None:
        """A hash of the content. None if there is no content to hash."""
        if self.path is None:
            return None if self.text is None else hashlib.sha256(self.text.encode()).digest()
        try:
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest() + self.path.suffix.encode()
        except OSError:
            return None


def find_documents(
    names: Sequence[str], column: str, skip: Collection[Path] = (), whole_input: bool = True
) -> Iterator[Document]:
    """Each file, and each row of each table. What folders and globs find leaves out the files in `skip`.

    A row without an id is named by its number, and by its file too unless that is the whole input.
    """
    skipped = {path.resolve() for path in skip}
    for name in names:
        if Path(name).is_file():
            yield from _documents_in(Path(name), column, alone=whole_input and len(names) == 1)
            continue
        for path in _files(name):
            if path.resolve() not in skipped:
                try:
                    yield from _documents_in(path, column, alone=False)
                except ExtractionError as error:
                    yield Document(_id_of(path), error=f"{error}.")


def row_id(row: Row) -> RecordId | None:
    given: Any = row.cells.get("id")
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


def _documents_in(path: Path, column: str, alone: bool) -> Iterator[Document]:
    name, suffix = _id_of(path), path.suffix.lower()
    if not path.is_file():
        yield Document(name, error="It is not a regular file.")
    elif suffix in TABLE_READERS:
        for number, row in enumerate(read_table(path, [column]), start=1):
            yield row_document(row, number if alone else f"{name}:{number}", column)
    elif suffix not in READERS:
        known = ", ".join([*READERS, *TABLE_READERS])
        yield Document(name, error=f"Its extension is not one of {known}.")
    elif path.stat().st_size > FILE_BYTES:
        yield Document(name, error=f"It is larger than the limit of {FILE_BYTES >> 20} MiB.")
    else:
        yield Document(name, path=path)


def row_document(row: Row, default_id: RecordId, column: str) -> Document:
    name = default_id if (given := row_id(row)) is None else given
    text = row.cells.get(column_key(column))
    if row.fault:
        return Document(name, error=f"At {row.place}, the row is {row.fault}.")
    if not isinstance(text, str) or not text.strip():
        return Document(name, error=f"At {row.place}, {column!r} holds no text.")
    return Document(name, text)


def _id_of(path: Path) -> str:
    """A file's name need not be UTF-8, but the output must be."""
    return os.fsencode(path).decode(errors="backslashreplace")
