"""The rows of a workbook's visible sheets, as text."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from typing import IO, Any

Sheet = tuple[str, Iterator[list[str]]]
"""Its name, and its rows from the first on."""


def visible_sheets(file: IO[bytes]) -> Iterator[Sheet]:
    """Of XLSX, XLS, XLSB or ODS, whatever the file is named. Each library raises its own exceptions."""
    is_xlsx = zipfile.is_zipfile(file) and "xl/workbook.xml" in zipfile.ZipFile(file).namelist()
    file.seek(0)
    return _streamed(file) if is_xlsx else _loaded(file)


def _streamed(file: IO[bytes]) -> Iterator[Sheet]:
    """openpyxl holds one row at a time, and knows each cell's number format."""
    import openpyxl

    with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        for sheet in book.worksheets:
            if sheet.sheet_state == "visible":
                # Some programs write a wrong size, which would cut the sheet short.
                sheet.reset_dimensions()
                yield sheet.title, ([_shown(cell) for cell in row] for row in sheet.iter_rows())


def _loaded(file: IO[bytes]) -> Iterator[Sheet]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with CalamineWorkbook.from_filelike(file) as book:
        for sheet in book.sheets_metadata:
            if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet:
                rows = book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
                yield sheet.name, ([_cell_text(value) for value in row] for row in rows)


def _shown(cell: Any) -> str:
    """A percentage and a code with leading zeros would read as other values without their format."""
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
        return f"{Decimal(f'{value:.15g}'):f}"
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n")
