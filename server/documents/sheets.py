"""The rows of a workbook's visible sheets, as text."""

import datetime
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from decimal import Decimal
from functools import cache
from typing import IO, Any

Sheet = tuple[str, Iterator[list[str]]]
"""A worksheet: its name, and an iterator over its rows."""


class NumberCell(str):
    """The text of a cell that holds a number. Its decimal mark is a point, whatever the user's locale."""


class UnsavedFormula(str):
    """The empty text of a spreadsheet cell whose formula has no saved result, as after a save by openpyxl."""


def visible_sheets(file: IO[bytes]) -> Iterator[Sheet]:
    """Yields the visible sheets of an XLSX, XLS, XLSB or ODS file. Each library raises its own exceptions."""
    is_xlsx = zipfile.is_zipfile(file) and "xl/workbook.xml" in zipfile.ZipFile(file).namelist()
    file.seek(0)
    return _streamed(file) if is_xlsx else _loaded(file)


def _streamed(file: IO[bytes]) -> Iterator[Sheet]:
    """Yields an XLSX file's visible sheets with openpyxl, which streams rows and knows number formats."""
    import openpyxl

    with ExitStack() as stack:

        @cache
        def book(results: bool) -> Any:
            opened = openpyxl.load_workbook(file, read_only=True, data_only=results)
            return stack.enter_context(closing(opened))

        for sheet in book(True).worksheets:
            if sheet.sheet_state == "visible":
                yield sheet.title, _rows(book, sheet.title)


def _rows(book: Callable[[bool], Any], title: str) -> Iterator[list[str]]:
    """Yields a worksheet's rows as text.

    Formulas are loaded only to tell an empty cell from an unsaved result.
    """

    def cells(results: bool) -> Iterator[tuple[int, Any]]:
        sheet = book(results)[title]
        # Some programs write a wrong size, which would cut the sheet short.
        sheet.reset_dimensions()
        yield from enumerate(sheet.iter_rows())

    formulas = cells(False)
    for number, row in cells(True):
        texts = [_shown(cell) for cell in row]
        # Only a cell that is in the file has a column.
        if blanks := [c for c in row if c.value is None and c.data_type == "n" and hasattr(c, "column")]:
            written = next(each for at, each in formulas if at == number)
            for index in (cell.column - 1 for cell in blanks):
                if written[index].data_type == "f":
                    texts[index] = UnsavedFormula()
        yield texts


def _loaded(file: IO[bytes]) -> Iterator[Sheet]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with CalamineWorkbook.from_filelike(file) as book:
        for sheet in book.sheets_metadata:
            if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet:
                rows = book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
                yield sheet.name, ([_cell_text(value) for value in row] for row in rows)


def _shown(cell: Any) -> str:
    """Returns a cell's text with its percent format or leading zeros, which are part of its value."""
    if type(cell.value) in (int, float):
        if re.fullmatch(r"[#0,.]+ ?%", cell.number_format):
            return f"{(Decimal(_cell_text(cell.value)) * 100).normalize():f}%"
        if re.fullmatch("00+", cell.number_format):
            return _cell_text(cell.value).zfill(len(cell.number_format))
    return _cell_text(cell.value)


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        # Spreadsheets show 15 digits, which hides the binary noise of a sum such as 0.1 + 0.2.
        return NumberCell(f"{Decimal(f'{value:.15g}'):f}")
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n")
