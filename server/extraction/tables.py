"""Reads the rows of a CSV file, a workbook or a JSONL file, one at a time."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from formwork.server.documents.content import DocumentError
from formwork.server.documents.sheets import UnsavedFormula, visible_sheets
from formwork.server.documents.text import decode
from formwork.server.extraction.records import ExtractionError
from formwork.server.jsontext import NotJson, numbered_lines, parse_line

HEADER_ROWS = 30
"""How many of a table's first rows are searched for its header, since a title may come first."""
CELL_CHARACTERS = 100_000_000
DECODED_BYTES = 16 * 2**20
"""The size past which a CSV file in UTF-8 is read as a stream. Any other is decoded whole."""
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
UNSAVED = "is a formula with no saved result: open the workbook in a spreadsheet and save it"
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"


class NoSuchTable(ExtractionError):
    """The file has no header with a wanted column, or no sheet of the wanted name."""


@dataclass(frozen=True)
class Row:
    place: str
    """Where the row is in its file, for messages, such as "line 3"."""
    cells: dict[str, Any] = field(default_factory=dict)
    """A table row's cells, by normalized column name. Only JSONL has cells that are not strings."""
    fault: str | None = None
    """Why a table's row can't be read, as a phrase that completes a message such as "Line 3 is ..."."""
    sheet: str | None = None
    separator: str | None = None


def column_key(name: str) -> str:
    """Normalizes a column's name, so that "Due Date", "dueDate" and "due_date" are the same."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", name.strip()).casefold()


def read_table(path: Path, columns: Sequence[str], sheet: str | None = None) -> Iterator[Row]:
    """Yields a table's non-empty rows. The table must have one of `columns`, by which its header is found.

    Of a workbook, every visible sheet that has such a column is read, or only the one named `sheet`.
    """
    if (reader := TABLE_READERS.get(path.suffix.lower())) is None:
        raise ExtractionError(f"{path} must be a table: one of {', '.join(TABLE_READERS)}")
    with _reading(path):
        yield from (
            _workbook(path, list(columns), sheet) if reader is _workbook else reader(path, list(columns))
        )


def csv_cells(path: Path, columns: Sequence[str]) -> tuple[str, list[list[str]], bool]:
    """A CSV file's separator, all its rows, and whether it is UTF-8 with no byte-order mark."""
    with _reading(path):
        data = path.read_bytes()
        text = decode(data)
        lines = list(io.StringIO(text))
        skipped, separator = _find_csv_header(path, lines[:HEADER_ROWS], list(columns))
        titles = [next(csv.reader([line], delimiter=separator)) for line in lines[:skipped]]
        rows = [cells for _, cells in _csv_rows(path, lines[skipped:], skipped, separator)]
    return separator, titles + rows, _is_utf8(path) and not data.startswith(codecs.BOM_UTF8)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DocumentError as error:
        raise ExtractionError(f"can't read {path}: {str(error).rstrip('.')}") from None
    except OSError as error:
        raise ExtractionError(f"can't read {path}: {error.strerror or error}") from None


def _jsonl(path: Path, wanted: list[str]) -> Iterator[Row]:
    first, found = None, False
    for number, line in numbered_lines(path):
        try:
            row = Row(f"line {number}", {column_key(key): cell for key, cell in parse_line(line).items()})
        except NotJson as error:
            row = Row(f"line {number}", fault=str(error))
        first, found = first or row, found or any(column_key(name) in row.cells for name in wanted)
        yield row
    if first and not found:
        if first.fault:
            raise ExtractionError(f"{first.place} of {path} is {first.fault}")
        raise _no_column(path, wanted, first.cells)


def _csv(path: Path, wanted: list[str]) -> Iterator[Row]:
    is_streamed = path.stat().st_size > DECODED_BYTES and _is_utf8(path)
    with path.open(encoding="utf-8-sig") if is_streamed else io.StringIO(decode(path.read_bytes())) as file:
        head = list(islice(file, HEADER_ROWS))
        skipped, separator = _find_csv_header(path, head, wanted)
        rows = _csv_rows(path, chain(head[skipped:], file), skipped, separator)
        yield from (replace(row, separator=separator) for row in _under_header(path, rows, wanted))


def _is_utf8(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8") as file:
            while file.read(2**20):
                pass
    except UnicodeDecodeError:
        return False
    return True


def _csv_rows(
    path: Path, lines: Iterable[str], skipped: int, separator: str
) -> Iterator[tuple[str, list[str]]]:
    reader, start = csv.reader(lines, delimiter=separator, strict=True), skipped + 1
    try:
        for cells in reader:
            yield f"line {start}", cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ExtractionError(
            f"the row at line {start} of {path} has a stray quote ({error}). A cell that holds a "
            "quote must be in quotes, with its own quotes doubled"
        ) from None


def _find_csv_header(path: Path, lines: list[str], wanted: list[str]) -> tuple[int, str]:
    """Finds a CSV file's header line and its separator, by looking for a wanted column."""
    csv.field_size_limit(max(csv.field_size_limit(), CELL_CHARACTERS))
    for index, line in enumerate(lines):
        # A line that is one name alone is a table of one column, in which no comma separates anything.
        for separator in _NO_SEPARATOR + _SEPARATORS:
            if _is_header(next(csv.reader([line], delimiter=separator)), wanted):
                return index, separator
    raise _no_column(path, wanted, [line.strip() for line in lines if line.strip()][:1])


def _workbook(path: Path, wanted: list[str], only: str | None = None) -> Iterator[Row]:
    found, first = False, None
    try:
        with path.open("rb") as file:
            for title, cells in visible_sheets(file):
                if only not in (None, title):
                    continue
                rows = ((f"row {number} of sheet {title}", row) for number, row in enumerate(cells, start=1))
                for header in islice(rows, HEADER_ROWS):
                    first = first or [cell for cell in header[1] if cell]
                    if _is_header(header[1], wanted):
                        found = True
                        for row in _under_header(path, chain([header], rows), wanted):
                            yield replace(row, sheet=title)
    except (ExtractionError, OSError):
        raise
    # Each library has exceptions of its own for a damaged file.
    except Exception as error:
        raise ExtractionError(f"{path} can't be read as an {path.suffix} workbook: {error}") from None
    if not found:
        raise _no_column(path, wanted, first or [])


def _is_header(cells: list[str], wanted: list[str]) -> bool:
    return not set(map(column_key, cells)).isdisjoint(map(column_key, wanted))


def _under_header(path: Path, rows: Iterator[tuple[str, list[str]]], wanted: list[str]) -> Iterator[Row]:
    _, header = next(rows)
    keys = [column_key(name) for name in header]
    if repeated := [name for name in (*wanted, "id") if keys.count(column_key(name)) > 1]:
        raise ExtractionError(f"{path} has two columns named {repeated[0]!r}: rename one")
    needed = [keys.index(key) for key in map(column_key, wanted) if key in keys]
    for place, cells in rows:
        is_unsaved = any(isinstance(cells[index], UnsavedFormula) for index in needed if index < len(cells))
        # Exports that were joined repeat their header.
        if not (is_unsaved or any(cell.strip() for cell in cells)) or cells == header:
            continue
        fault = None
        if any(cell.strip() for cell in cells[len(keys) :]):
            fault = f"wider than the header, with {len(cells)} cells to its {len(keys)}"
        yield Row(place, dict.fromkeys(keys, "") | dict(zip(keys, cells, strict=False)), fault)


def _no_column(path: Path, wanted: list[str], names: Iterable[str]) -> NoSuchTable:
    begins = ", ".join(names)[:200]
    return NoSuchTable(
        f"{path} has no column {' or '.join(map(repr, wanted))}. "
        + (f"Its first row has: {begins}" if begins else "It is empty")
    )


TABLE_READERS: dict[str, Callable[[Path, list[str]], Iterator[Row]]] = {
    ".csv": _csv,
    ".tsv": _csv,
    **dict.fromkeys(WORKBOOKS, _workbook),
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
}
