"""Reading rows whose right record is known: examples to show to the model, or labels to score it by."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from formwork.server.extraction.documents import row_id
from formwork.server.extraction.output import unguarded
from formwork.server.extraction.records import ExtractionError, RecordId
from formwork.server.extraction.schema import Column, RecordSchema
from formwork.server.extraction.tables import Row, column_key, read_table
from formwork.server.jsontext import NotJson, parse

_JSON_LINES = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class Labelled:
    place: str
    """Such as "line 3 of examples.jsonl", for messages."""
    id: RecordId | None
    text: str | None
    expected: Any


def read_labelled(path: Path, schema: RecordSchema, column: str) -> Iterator[Labelled]:
    """A row has its record in `expected`, or in a column for each field, as the output has them."""
    text_keys = column_key(column), "text"
    for row in read_table(path, [*dict.fromkeys([column, "text", "id"])]):
        place = f"{row.place} of {path}"
        if row.fault:
            raise ExtractionError(f"{place} is {row.fault}")
        text = next((row.cells[key] for key in text_keys if isinstance(row.cells.get(key), str)), None)
        try:
            expected = _expected(row, schema.columns, is_json=path.suffix.lower() in _JSON_LINES)
        except ValueError as error:
            raise ExtractionError(f"{place}: {error}") from None
        yield Labelled(place, row_id(row), text, expected)


def _expected(row: Row, columns: Sequence[Column], is_json: bool) -> Any:
    if is_json:
        # `value` is where an output row has its record.
        if not (keys := [key for key in ("expected", "value") if key in row.cells]):
            raise ValueError('it has no "expected"')
        return row.cells[keys[0]]
    if "expected" in row.cells:
        return _parse_cell("expected", row.cells["expected"])
    present = [column for column in columns if column_key(column.name) in row.cells]
    if not present:
        names = ", ".join(column.name for column in columns)
        raise ValueError(f"the table needs a column 'expected', or the schema's fields: {names}")
    root: dict[str, Any] = {}
    for column in present:
        cell = unguarded(row.cells[column_key(column.name)].strip())
        value = None if not cell else cell if column.textual else _parse_cell(column.name, cell)
        *parents, last = ("", *column.keys)
        holder = root
        for key in parents:
            holder = holder.setdefault(key, {})
        holder[last] = value
    return root[""]


def _parse_cell(name: str, cell: str) -> Any:
    # A spreadsheet writes TRUE and FALSE.
    try:
        return parse(cell.lower() if cell.lower() in ("true", "false") else cell)
    except NotJson:
        shown = json.dumps(cell[:60], ensure_ascii=False)
        raise ValueError(f'{name} must be JSON, such as 1234.5, true or ["a"], but it is {shown}') from None
