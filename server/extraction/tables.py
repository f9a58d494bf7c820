"""Reading the rows of a CSV, XLSX or JSONL table, one at a time."""

import csv
import datetime
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from formwork.server.extraction.records import ExtractionError
from formwork.server.jsontext import NotJson, numbered_lines, parse_line

HEADER_ROWS = 30
"""The header is looked for in this many rows, since a title or notes may come before it."""
CELL_CHARACTERS = 100_000_000
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class Row:
    place: str
    """Such as "line 3", for messages."""
    cells: dict[str, Any] = field(default_factory=dict)
    """By the `column_key` of each column's name. Only JSONL has cells that are not strings."""
    fault: str | None = None
    """Why the row can't be read. It goes on from "Line 3 is"."""


def column_key(name: str) -> str:
    """The same for "Due Date", "dueDate" and "due_date"."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", name.strip()).casefold()


def read_table(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    """The rows that are not empty. The table must have one of `columns`, by which its header is found."""
    try:
        if path.suffix.lower() not in TABLE_READERS:
            raise ExtractionError(f"{path} must be a table: one of {', '.join(TABLE_READERS)}")
        yield from TABLE_READERS[path.suffix.lower()](path, list(columns))
    except UnicodeDecodeError:
        raise ExtractionError(f"{path} is not UTF-8 text: save it as UTF-8") from None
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
    csv.field_size_limit(max(csv.field_size_limit(), CELL_CHARACTERS))
    with path.open(encoding="utf-8-sig") as file:
        head = list(islice(file, HEADER_ROWS))
        skipped, separator = _find_csv_header(path, head, wanted)
        reader = csv.reader(chain(head[skipped:], file), delimiter=separator, strict=True)

        def placed() -> Iterator[tuple[str, list[str]]]:
            start = skipped + 1
            try:
                for cells in reader:
                    yield f"line {start}", cells
                    start = skipped + reader.line_num + 1
            except csv.Error as error:
                raise ExtractionError(
                    f"the row at line {start} of {path} has a stray quote ({error}). A cell that holds a "
                    "quote must be in quotes, with its own quotes doubled"
                ) from None

        yield from _under_header(path, placed(), wanted)


def _find_csv_header(path: Path, lines: list[str], wanted: list[str]) -> tuple[int, str]:
    """The first line that names a wanted column under some separator, and that separator."""
    for index, line in enumerate(lines):
        # A line that is one name alone is a table of one column, in which no comma separates anything.
        for separator in _NO_SEPARATOR + _SEPARATORS:
            if _is_header(next(csv.reader([line], delimiter=separator)), wanted):
                return index, separator
    if any("\0" in line for line in lines):
        raise ExtractionError(f"{path} is not UTF-8 text: save it as UTF-8")
    raise _no_column(path, wanted, [line.strip() for line in lines if line.strip()][:1])


def _xlsx(path: Path, wanted: list[str]) -> Iterator[Row]:
    import openpyxl

    found, first = False, None
    try:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            for sheet in book.worksheets:
                if sheet.sheet_state != "visible":
                    continue
                # Some programs write a wrong size, which would cut the sheet short.
                sheet.reset_dimensions()
                rows = (
                    (f"row {number} of sheet {sheet.title}", [_cell_text(value) for value in values])
                    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1)
                )
                for header in islice(rows, HEADER_ROWS):
                    first = first or [cell for cell in header[1] if cell]
                    if _is_header(header[1], wanted):
                        found = True
                        yield from _under_header(path, chain([header], rows), wanted)
    # lxml and ElementTree both raise a SyntaxError for bad XML.
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise ExtractionError(f"{path} can't be read as an .xlsx workbook: {error}") from None
    if not found:
        raise _no_column(path, wanted, first or [])


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n")


def _is_header(cells: list[str], wanted: list[str]) -> bool:
    return not set(map(column_key, cells)).isdisjoint(map(column_key, wanted))


def _under_header(path: Path, rows: Iterator[tuple[str, list[str]]], wanted: list[str]) -> Iterator[Row]:
    _, header = next(rows)
    keys = [column_key(name) for name in header]
    if repeated := [name for name in (*wanted, "id") if keys.count(column_key(name)) > 1]:
        raise ExtractionError(f"{path} has two columns named {repeated[0]!r}: rename one")
    for place, cells in rows:
        # Exports that were joined repeat their header.
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        fault = None
        if any(cell.strip() for cell in cells[len(keys) :]):
            fault = f"wider than the header, with {len(cells)} cells to its {len(keys)}"
        yield Row(place, dict.fromkeys(keys, "") | dict(zip(keys, cells, strict=False)), fault)


def _no_column(path: Path, wanted: list[str], names: Iterable[str]) -> ExtractionError:
    begins = ", ".join(names)[:200]
    return ExtractionError(
        f"{path} has no column {' or '.join(map(repr, wanted))}. "
        + (f"Its first row has: {begins}" if begins else "It is empty")
    )


TABLE_READERS: dict[str, Callable[[Path, list[str]], Iterator[Row]]] = {
    ".csv": _csv,
    ".tsv": _csv,
    ".xlsx": _xlsx,
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
}
