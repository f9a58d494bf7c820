"""An output as an XLSX workbook: a sheet for each table, with typed cells, widths and a filter."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell import Cell, WriteOnlyCell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.cell_range import CellRange

from formwork.server.extraction.output.files import OutputFile, RowsOf, distinct, find_header
from formwork.server.extraction.output.layout import ERROR, Row, Table, sheet_title
from formwork.server.extraction.output.update import Changes, Sheet
from formwork.server.extraction.records import ExtractionError

MAX_ROWS = 1_048_575
"""The most rows that a sheet has under its header."""
_CELL_CHARACTERS = 32_767
_EXACT_INTEGERS = 10**15
_FIRST_DATE = datetime.date(1900, 3, 1)
"""The earliest date that is written as a date cell. Excel counts earlier ones differently or not at all."""
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_ROWS_FOR_WIDTHS = 200
_WIDTHS = 8, 50
_FOLDED_DETAILS = (".context", ".page", ".box")
_KEPT_PARTS = re.compile(
    r"\[Content_Types].xml|docProps/.*|.*\.rels|.*/"
    r"|xl/(workbook|styles|sharedStrings|calcChain|(theme|worksheets|tables)/\w+)\.xml"
)
"""The parts of a workbook that openpyxl writes back. It keeps charts, comments and the rest only in part."""


class Workbook(OutputFile):
    def __init__(self, path: Path) -> None:
        try:
            # openpyxl warns of what it drops from a sheet, such as sparklines and some drop-down lists.
            with warnings.catch_warnings(record=True) as dropped:
                warnings.simplefilter("always", UserWarning)
                self._book = openpyxl.load_workbook(path, rich_text=True)
            self._dropped = [str(each.message) for each in dropped if each.category is UserWarning]
            with zipfile.ZipFile(path) as archive:
                # LibreOffice gives each sheet a drawing, though it has nothing in it.
                self._parts = [
                    name
                    for name in archive.namelist()
                    if not name.startswith("xl/drawings/drawing") or b"Anchor" in archive.read(name)
                ]
        # lxml and ElementTree both raise a SyntaxError for bad XML.
        except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
            raise ExtractionError(f"{path} can't be read as an .xlsx workbook: {error}") from None
        self._found: dict[str, tuple[Any, int, list[str], int]] = {}
        """Where each table is in the workbook: its sheet, header row (from 1), columns and last row."""

    @staticmethod
    def create(path: Path, tables: Sequence[Table], rows_of: RowsOf) -> None:
        book = openpyxl.Workbook(write_only=True)
        for table in tables:
            sheet, header, dates = book.create_sheet(sheet_title(table.name)), table.header, _dates(table)
            rows = iter(rows_of(table))
            first = list(islice(rows, _ROWS_FOR_WIDTHS))
            _lay_out(sheet, table, first)
            sheet.append([_heading(WriteOnlyCell(sheet), name) for name in header])
            count = 0
            for count, row in enumerate(map(_noting_cuts, chain(first, rows)), start=1):
                check_rows(count)
                sheet.append([_fill(WriteOnlyCell(sheet), row[name], name in dates) for name in header])
            sheet.auto_filter.ref = f"A1:{get_column_letter(len(header))}{count + 1}"
        book.save(path)

    def same(self, cell: Any, written: Any) -> bool:
        if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
            return cell.date().isoformat() == written
        stored = _stored(written)
        if isinstance(cell, str) and isinstance(stored, str):
            return cell.splitlines() == stored.splitlines()
        if isinstance(cell, float) and isinstance(stored, float):
            # A spreadsheet saves 15 digits.
            return f"{cell:.15g}" == f"{stored:.15g}"
        return (None if cell == "" else cell) == stored

    def sheet(self, table: Table, header: Sequence[str]) -> Sheet | None:
        """Finds a table's worksheet by name or, if it was renamed, as the one with most of its columns."""
        found = []
        for sheet in self._book.worksheets:
            rows = [tuple(map(_plain_value, row)) for row in sheet.iter_rows()]
            if (index := find_header(rows, table, header)) is not None:
                shared = len({*header, *table.header} & set(map(str, rows[index])))
                if (is_named := sheet.title == sheet_title(table.name)) or 2 * shared > len(header) > 0:
                    found.append((is_named, shared, sheet, index, rows))
        if not found:
            return None
        *_, sheet, index, rows = max(found, key=lambda each: each[:2])
        while all(cell is None for cell in rows[-1]):
            rows.pop()
        names = distinct(rows[index])
        self._found[table.name] = sheet, index + 1, names, len(rows)
        return Sheet(list(names), [dict(zip(names, row, strict=True)) for row in rows[index + 1 :]])

    def add_sheet(self, table: Table) -> Sheet:
        sheet = self._book.create_sheet(sheet_title(table.name))
        _lay_out(sheet, table, [])
        for number, name in enumerate(table.header, start=1):
            _heading(sheet.cell(1, number), name)
        sheet.auto_filter.ref = sheet.dimensions
        self._found[table.name] = sheet, 1, table.header, 1
        return Sheet(table.header, [])

    def apply(self, table: Table, changes: Changes) -> None:
        sheet, top, names, bottom = self._found[table.name]
        numbers = {name: number for number, name in enumerate([*names, *changes.columns], start=1)}
        dates, last = _dates(table), bottom + len(changes.appended)
        check_rows(last - 1)
        for name in changes.columns:
            _heading(sheet.cell(top, numbers[name]), name)
        rows = {top + 1 + index: cells for index, cells in changes.cells.items()}
        # Deleting a row would leave formulas pointing at its neighbours.
        rows |= {top + 1 + index: dict.fromkeys(table.header) for index in changes.removed}
        rows |= dict(enumerate(map(_noting_cuts, changes.appended), start=bottom + 1))
        for row, cells in rows.items():
            for name in cells.keys() & numbers.keys():
                _fill(sheet.cell(row, numbers[name]), cells[name], name in dates)
        for holder in (sheet.auto_filter, *sheet.tables.values()):
            if holder.ref and (area := CellRange(holder.ref)).min_row == top and area.max_row >= bottom:
                area.max_row = max(area.max_row, last)
                holder.ref = area.coord

    def save(self, path: Path) -> None:
        self._book.save(path)

    def fragile_parts(self) -> list[str]:
        return [name for name in self._parts if not _KEPT_PARTS.fullmatch(name)] + self._dropped


def check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise ExtractionError(f"a sheet holds {MAX_ROWS} rows, not {count}: write .csv or .jsonl")


def _plain_value(cell: Cell) -> Any:
    """Returns a cell's value, turning LibreOffice's `=TRUE()` and `=FALSE()` into booleans."""
    if cell.data_type == "f" and cell.value in ("=TRUE()", "=FALSE()"):
        cell.value = cell.value == "=TRUE()"
    return cell.value


def _dates(table: Table) -> set[str]:
    return {column.name for column in table.columns if column.is_date}


def _lay_out(sheet: Any, table: Table, rows: list[Row]) -> None:
    sheet.freeze_panes = "B2"
    # A list is corrected in its own sheet, so its JSON is folded away.
    lists = [table.groups[each.name] for each in table.columns if each.items and not table.name]
    details = {name for _, *described in table.groups.values() for name in described}
    for number, name in enumerate(table.header, start=1):
        longest = max((len(str(row[name] or "")) for row in rows), default=0)
        column = sheet.column_dimensions[get_column_letter(number)]
        column.width = min(max(_WIDTHS[0], len(name) + 4, longest + 2), _WIDTHS[1])
        if (name in details and name.endswith(_FOLDED_DETAILS)) or any(name in group for group in lists):
            column.outlineLevel, column.hidden = 1, True


def _heading(cell: Cell, name: str) -> Cell:
    cell.font = Font(bold=True)
    return _fill(cell, name, is_date=False)


def _fill(cell: Cell, value: Any, is_date: bool) -> Cell:
    stored = _stored(value)
    if is_date and isinstance(value, str):
        with suppress(ValueError):
            date = datetime.date.fromisoformat(value)
            stored = date if date >= _FIRST_DATE and date.isoformat() == value else stored
    cell.value = stored
    if isinstance(stored, str):
        # Left to itself, openpyxl makes a formula of text that starts with "=".
        cell.data_type = "s"
    return cell


def _stored(value: Any) -> Any:
    if isinstance(value, int) and abs(value) >= _EXACT_INTEGERS:
        return str(value)
    if isinstance(value, str):
        return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", value)[:_CELL_CHARACTERS] or None
    return value


def _noting_cuts(row: Row) -> Row:
    if ERROR not in row or not any(isinstance(c, str) and len(c) > _CELL_CHARACTERS for c in row.values()):
        return row
    note = f"A cell is cut to Excel's {_CELL_CHARACTERS} characters: write JSONL for all of it."
    return row | {ERROR: f"{row[ERROR] or ''} {note}".lstrip()}
