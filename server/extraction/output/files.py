"""The interface of an output's file format, and the two text formats: CSV and JSONL."""

import csv
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from formwork.server.extraction.cells import decimal_mark, spells
from formwork.server.extraction.output.layout import ID, Row, Table
from formwork.server.extraction.output.update import Changes, Sheet
from formwork.server.extraction.records import ExtractionError
from formwork.server.extraction.tables import HEADER_ROWS, csv_cells
from formwork.server.jsontext import NotJson, numbered_lines, parse_line

RowsOf = Callable[[Table], Iterable[Row]]

_FORMULA = re.compile(r"'*(?!-[\d.,]+\Z)(?:\s*[=+\-@]|[\t\r])")
"""Matches a cell that a spreadsheet would run as a formula, even behind apostrophes. -5 is harmless."""


class OutputFile(ABC):
    """An existing output file, opened to update its tables.

    Opening raises `ExtractionError` if it is damaged.
    """

    @abstractmethod
    def __init__(self, path: Path) -> None: ...

    @staticmethod
    @abstractmethod
    def create(path: Path, tables: Sequence[Table], rows_of: RowsOf) -> None:
        """Writes a new output file, a row at a time."""

    @abstractmethod
    def same(self, cell: Any, written: Any) -> bool:
        """Whether a cell read from the output file still holds the value that was written to it."""

    @abstractmethod
    def sheet(self, table: Table, header: Sequence[str]) -> Sheet | None:
        """Reads one table from the output file, found by the `header` that it was written with."""

    @abstractmethod
    def apply(self, table: Table, changes: Changes) -> None: ...

    @abstractmethod
    def save(self, path: Path) -> None: ...

    def add_sheet(self, table: Table) -> Sheet | None:
        """Adds an empty worksheet for a table, or returns None if the file's format has no worksheets."""
        return None

    def fragile_parts(self) -> list[str]:
        """Names the parts of the output file that saving it may not keep whole."""
        return []


def find_header(rows: Iterable[Sequence[Any]], table: Table, header: Sequence[str]) -> int | None:
    """Finds a table's header: the first row that names the id and another of its columns."""
    names = {*header, *table.header} - {ID}
    for index, row in zip(range(HEADER_ROWS), rows, strict=False):
        if ID in row and not names.isdisjoint(row):
            return index
    return None


def distinct(header: Iterable[Any]) -> list[str]:
    """Gives each column of a header a unique name. An empty or repeated one is named by its position."""
    names: list[str] = []
    for cell in header:
        names.append(cell if isinstance(cell, str) and cell and cell not in names else f"\0{len(names)}")
    return names


def guarded(cell: str) -> str:
    """Puts an apostrophe before a CSV cell that a spreadsheet would take for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


class CsvFile(OutputFile):
    def __init__(self, path: Path) -> None:
        self._separator, rows, self._is_plain_utf8 = csv_cells(path, [ID])
        self._rows = list(rows)
        self._header: list[str] = []
        self._first = 0
        self._mark = "."

    @staticmethod
    def create(path: Path, tables: Sequence[Table], rows_of: RowsOf) -> None:
        (table,) = tables
        header = table.header
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(map(_csv_text, header))
            writer.writerows([_csv_text(row[name]) for name in header] for row in rows_of(table))

    def same(self, cell: Any, written: Any) -> bool:
        """Whether a CSV cell still holds the written value, allowing for how a spreadsheet respells it."""
        text = cell or ""
        is_as_written = text.splitlines() == unguarded(_csv_text(written, self._mark)).splitlines()
        return is_as_written or spells(text, written, self._mark)

    def sheet(self, table: Table, header: Sequence[str]) -> Sheet | None:
        plain = [[unguarded(cell) for cell in row] for row in self._rows]
        if (index := find_header(plain, table, header)) is None:
            return None
        width = max(map(len, plain[index:]))
        for row in self._rows[index:]:
            row += [""] * (width - len(row))
        self._first = index + 1
        self._header = distinct(map(unguarded, self._rows[index]))
        rows = [dict(zip(self._header, row, strict=False)) for row in plain[index + 1 :]]
        confidences = [name for name in self._header if name.endswith(".confidence")]
        numbers = [column.name for column in table.columns if column.is_number]
        mark = decimal_mark(
            (row.get(name, "") for name in confidences for row in rows),
            (row.get(name, "") for name in numbers for row in rows),
        )
        self._mark = mark or "."
        return Sheet(list(self._header), rows)

    def apply(self, table: Table, changes: Changes) -> None:
        self._header += changes.columns
        self._rows[self._first - 1] += map(_csv_text, changes.columns)
        body = []
        for index, row in enumerate(self._rows[self._first :]):
            row += [""] * len(changes.columns)
            for name, value in changes.cells.get(index, {}).items():
                row[self._header.index(name)] = _csv_text(value, self._mark)
            if index not in changes.removed:
                body.append(row)
        body += ([_csv_text(row.get(name), self._mark) for name in self._header] for row in changes.appended)
        self._rows[self._first :] = body

    def save(self, path: Path) -> None:
        # Excel reads UTF-8 only behind a byte-order mark, and it is what saves the other encodings.
        with path.open("w", encoding="utf-8" if self._is_plain_utf8 else "utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=self._separator).writerows(self._rows)


class JsonlFile(OutputFile):
    def __init__(self, path: Path) -> None:
        self._rows: list[Row] = []
        for number, line in numbered_lines(path):
            try:
                self._rows.append(parse_line(line))
            except NotJson as error:
                raise ExtractionError(f"line {number} of {path} is {error}") from None

    @staticmethod
    def create(path: Path, tables: Sequence[Table], rows_of: RowsOf) -> None:
        _write_lines(path, rows_of(tables[0]))

    def same(self, cell: Any, written: Any) -> bool:
        return cell == written

    def sheet(self, table: Table, header: Sequence[str]) -> Sheet | None:
        names = list(dict.fromkeys(name for row in self._rows for name in row))
        return Sheet(names, self._rows) if {ID, "value"} <= set(names) else None

    def apply(self, table: Table, changes: Changes) -> None:
        rows = (row | changes.cells.get(index, {}) for index, row in enumerate(self._rows))
        self._rows = [row for index, row in enumerate(rows) if index not in changes.removed]
        self._rows += changes.appended

    def save(self, path: Path) -> None:
        _write_lines(path, self._rows)


def _csv_text(cell: Any, mark: str = ".") -> str:
    if isinstance(cell, str):
        return guarded(cell)
    return "" if cell is None else json.dumps(cell).replace(".", mark)


def _write_lines(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w") as file:
        # In ASCII, since some readers also split lines at U+2028 and U+0085.
        file.writelines(json.dumps(row) + "\n" for row in rows)
