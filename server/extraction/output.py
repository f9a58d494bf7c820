"""Writing records as JSONL, CSV or XLSX."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from formwork.server.extraction.records import ExtractionError, Record, evidence_under
from formwork.server.extraction.schema import Column

Write = Callable[[Record], None]
Cell = str | int | float | bool | None

_XLSX_ROWS = 1_048_575
"""The most rows that a sheet has under its header."""
_XLSX_CELL_CHARACTERS = 32_767
_XLSX_DIGITS = 10**15
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_FORMULA = re.compile(r"'*(?!-[\d.,]+\Z)(?:\s*[=+\-@]|[\t\r])")
"""The start of what a spreadsheet would run, also behind apostrophes. A negative number is harmless."""


def check_output(path: Path, rows: int = 0) -> None:
    if path.suffix.lower() not in WRITERS:
        raise ExtractionError(f"the output's extension must be one of {', '.join(WRITERS)}")
    if not path.parent.is_dir():
        raise ExtractionError(f"there is no folder {path.parent} for the output")
    if path.suffix.lower() == ".xlsx" and rows > _XLSX_ROWS:
        raise ExtractionError(f"a sheet holds {_XLSX_ROWS} rows, not {rows}: write .csv or .jsonl")


@contextmanager
def open_output(path: Path, columns: list[Column]) -> Iterator[Write]:
    """Replaces the file, in the format that its extension names."""
    try:
        with WRITERS[path.suffix.lower()](path, columns) as write:
            yield write
    except OSError as error:
        raise ExtractionError(f"can't write {path}: {error.strerror or error}") from None


def guarded(cell: str) -> str:
    """CSV has no types, so text that looks like a formula gets an apostrophe before it."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


@contextmanager
def _jsonl(path: Path, columns: list[Column]) -> Iterator[Write]:
    with path.open("w", buffering=1) as file:
        # In ASCII, since some readers also split lines at U+2028 and U+0085.
        yield lambda record: print(json.dumps(record.model_dump()), file=file)


@contextmanager
def _csv(path: Path, columns: list[Column]) -> Iterator[Write]:
    with path.open("w", buffering=1, encoding="utf-8", newline="") as file:
        writer = csv.writer(file)

        def write_row(cells: list[Cell]) -> None:
            writer.writerow(
                guarded(cell) if isinstance(cell, str) else "" if cell is None else json.dumps(cell)
                for cell in cells
            )

        write_row(_header(columns))
        yield lambda record: write_row(_row(record, columns))


@contextmanager
def _xlsx(path: Path, columns: list[Column]) -> Iterator[Write]:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Records")
    sheet.freeze_panes = "B2"

    def typed(value: Cell) -> Any:
        if isinstance(value, int) and abs(value) >= _XLSX_DIGITS:
            value = str(value)
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", value))
        # Left to itself, openpyxl makes a formula of text that starts with "=".
        cell.data_type = "s"
        return cell

    def write(record: Record) -> None:
        *cells, error = _row(record, columns)
        if any(isinstance(cell, str) and len(cell) > _XLSX_CELL_CHARACTERS for cell in cells):
            note = f"A cell is cut to Excel's {_XLSX_CELL_CHARACTERS} characters: write JSONL for all of it."
            error = f"{error} {note}" if error else note
        sheet.append([typed(cell) for cell in (*cells, error)])

    with path.open("wb") as file:
        sheet.append([typed(name) for name in _header(columns)])
        try:
            yield write
        finally:
            book.save(file)


def _header(columns: list[Column]) -> list[Cell]:
    names = [column.name + suffix for column in columns for suffix in ("", ".confidence", ".source")]
    return ["id", *names, "error"]


def _row(record: Record, columns: list[Column]) -> list[Cell]:
    """A list is JSON in one cell, with the confidence of its least sure value and all its passages."""
    cells: list[Cell] = [record.id]
    for column in columns:
        value = record.value
        for key in column.keys:
            value = value.get(key) if isinstance(value, dict) else None
        evidence = list(evidence_under(record, column.keys))
        cells += [
            json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value,
            min((round(item.confidence, 4) for item in evidence), default=None),
            "\n".join(item.span.text for item in evidence if item.span) or None,
        ]
    return [*cells, record.error]


WRITERS: dict[str, Callable[[Path, list[Column]], AbstractContextManager[Write]]] = {
    ".jsonl": _jsonl,
    ".csv": _csv,
    ".xlsx": _xlsx,
}
