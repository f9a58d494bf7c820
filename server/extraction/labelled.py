"""Rows whose right record is known: examples to show to the model, or labels to score it by."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from formwork.server.extraction.cells import BadCell, check_locale, decimal_mark, is_boolean, read_column
from formwork.server.extraction.documents import Document, InputColumns, row_document, row_id
from formwork.server.extraction.output.files import unguarded
from formwork.server.extraction.output.layout import line_column, list_check, list_file, sheet_title
from formwork.server.extraction.records import ExtractionError, RecordId
from formwork.server.extraction.schema import Column, RecordSchema
from formwork.server.extraction.tables import WORKBOOKS, NoSuchTable, Row, column_key, read_table

_JSON_LINES = (".jsonl", ".ndjson")
_FAULTS_LISTED = 20


@dataclass(frozen=True)
class Labelled:
    place: str
    """Where the labelled row is, for messages, such as "line 3 of examples.jsonl"."""
    id: RecordId | None
    text: str | None
    expected: Any
    passages: Sequence[str] = ()
    """The source passages that a label quotes, if it is a corrected row of `extract`'s output."""
    contexts: Sequence[str] = ()
    """The document's lines that hold a label's values, if it is a corrected row of `extract`'s output."""

    def check_quotes(self, name: RecordId, text: str) -> None:
        """Raises if a document lacks most of the passages that its label quotes, and so is another one.

        Ids recur from one batch to the next. A few quotes may be stale, if the text was corrected.
        """
        quoted, text = {*self.passages, *self.contexts}, " ".join(text.split())
        absent = sorted(each for each in quoted if " ".join(each.split()) not in text)
        if 2 * len(absent) > len(quoted):
            raise ExtractionError(
                f"{self.place} was written for another text than {name} has now, which lacks "
                f"{absent[0][:80]!r}. Give the documents that it was written for, or delete the row"
            )


class LabelIndex:
    """Finds a document's label: by its id or file name or, where it has no id of its own, by its text."""

    def __init__(self, labels: Iterable[Labelled]) -> None:
        self.all = list(labels)
        self._by_id: dict[str, Labelled] = {}
        self._by_text: dict[str | None, Labelled] = {}
        self._used: set[int] = set()
        self._by_name_alone: dict[str, str] = {}
        """For each label whose id is a bare file name, the document that it matched. A second is an error."""
        for label in self.all:
            if label.id is None and label.text is None:
                raise ExtractionError(f"{label.place} has neither an id nor a text")
            with_text = self._by_text.setdefault(label.text, label) if label.text else label
            first = with_text if label.id is None else self._by_id.setdefault(str(label.id), label)
            if first.expected != label.expected:
                raise ExtractionError(f"{label.place} and {first.place} label one document differently")
            if first is not label:
                self._used.add(id(label))

    @property
    def unused(self) -> list[Labelled]:
        return [label for label in self.all if id(label) not in self._used]

    def find(self, document: Document) -> Labelled | None:
        name = str(document.id)
        label = self._by_id.get(name) or self._by_file_name(document)
        if label is None or (document.numbered and label.text not in (None, document.text)):
            label = self._by_text.get(document.text)
        elif (
            document.numbered and document.text and not all(each in document.text for each in label.passages)
        ):
            raise ExtractionError(
                f"{label.place} quotes another text than row {name} has: rows were added or moved since it "
                "was written. Run the command that wrote it again, which renumbers it"
            )
        elif document.text and label.text is None:
            label.check_quotes(f"row {name}", document.text)
        if label:
            self._used.add(id(label))
        return label

    def _by_file_name(self, document: Document) -> Labelled | None:
        path, name = str(document.id), PurePath(str(document.id)).name
        # A table's own id, such as 2026/17, is no path.
        if (label := self._by_id.get(name)) is None or (document.text and not document.numbered):
            return None
        if document.path and Path(name).is_file() and not document.path.samefile(name):
            return None
        if (other := self._by_name_alone.setdefault(name, path)) != path:
            raise ExtractionError(f"{label.place} may label {other} or {path}: give its id the folder too")
        return label


def read_labelled(
    path: Path,
    schema: RecordSchema,
    columns: InputColumns,
    locale: str | None = None,
    objection: Callable[[Labelled], str | None] = lambda label: None,
) -> list[Labelled]:
    """Reads a file of examples or labels. A row has its record in `expected`, or a column for each field.

    Raises one `ExtractionError` that lists the rows that can't be read, that break the schema, or to
    which the caller has an `objection`.
    """
    check_locale(locale)
    names = [*dict.fromkeys([*columns.text, "text", columns.id or "id", "id"])]
    is_json = path.suffix.lower() in _JSON_LINES
    rows = list(read_table(path, names)) if is_json else _record_rows(path, names, schema)
    values = map(_json_record, rows) if is_json else _table_records(path, rows, schema, locale)
    labelled, faults = [], []
    for row, expected in zip(rows, values, strict=True):
        place = f"{row.place} of {path}"
        if row.fault:
            faults.append(f"{place} is {row.fault}")
        elif isinstance(expected, BadCell):
            faults.append(f"{place}: {expected.reason}")
        elif fault := schema.label_fault(expected):
            faults.append(f"{place} does not follow the schema: {fault}")
        # An output's row for a document that failed is no label, until someone fills it in.
        elif not (row.cells.get("error") and _is_blank(expected)):
            name = row_id(row) if "id" in row.cells else row_id(row, columns.id)
            text = _text(row, columns, is_json)
            labelled.append(Labelled(place, name, text, expected, _passages(row), _contexts(row)))
            if fault := objection(labelled[-1]):
                faults.append(f"{place} {fault}")
    refuse_rows(faults)
    return labelled


def refuse_rows(faults: list[str]) -> None:
    """Raises one `ExtractionError` with a line for each faulty row, if there are any."""
    if faults:
        more = [f"and {len(faults) - _FAULTS_LISTED} more rows"] if len(faults) > _FAULTS_LISTED else []
        raise ExtractionError("\n".join([*faults[:_FAULTS_LISTED], *more]))


def _text(row: Row, columns: InputColumns, is_json: bool) -> str | None:
    kept = row.cells["kept"] if is_json and isinstance(row.cells.get("kept"), dict) else {}
    cells = {column_key(name): cell for name, cell in kept.items()} | row.cells
    if "error" in cells and not is_json:
        cells = {name: unguarded(cell) for name, cell in cells.items()}
    texts = (row_document(Row(row.place, cells), 0, each).text for each in (columns, InputColumns()))
    return next(filter(None, texts), None)


def _passages(row: Row) -> list[str]:
    """Returns the source passages in an output row that are only words. A spreadsheet may reformat others."""
    lines = _quoted(row, "source", "text")
    return [line for line in lines if line.replace(" ", "").isalpha() and not is_boolean(line)]


def _contexts(row: Row) -> list[str]:
    """Returns the document's lines that an output row quotes, but no bare value, which may be reformatted."""
    values = set(_quoted(row, "source", "text"))
    return [line for line in _quoted(row, "context", "context") if line not in values]


def _quoted(row: Row, detail: str, key: str) -> list[str]:
    """Returns the source passages that an output row quotes, in `detail` columns or its spans' `key`."""
    quoted = [
        unguarded(cell)
        for name, cell in row.cells.items()
        if name.endswith(f".{detail}") and isinstance(cell, str)
    ]
    if isinstance(evidence := row.cells.get("evidence"), list):
        spans = (item.get("span") for item in evidence if isinstance(item, dict))
        quoted += (str(span.get(key) or "") for span in spans if isinstance(span, dict))
    return [line for text in quoted for line in text.splitlines()]


def _is_blank(value: Any) -> bool:
    return all(map(_is_blank, value.values())) if isinstance(value, dict) else value in (None, [])


def _json_record(row: Row) -> Any:
    # `value` is where an output row has its record.
    return next(
        (row.cells[key] for key in ("expected", "value") if key in row.cells), BadCell('it has no "expected"')
    )


def _table_records(path: Path, rows: list[Row], schema: RecordSchema, locale: str | None) -> list[Any]:
    if any("expected" in row.cells for row in rows):
        cells = [row.cells.get("expected", "").strip() for row in rows]
        values = read_column(Column(("expected",), textual=False), cells, None)
        return [
            value if cell else BadCell("expected is empty") for cell, value in zip(cells, values, strict=True)
        ]
    members = _members(rows, schema.columns, locale)
    for column in schema.columns:
        if column.items and (lists := _lists(path, column, rows, locale)) is not None:
            for row, member in zip(rows, members, strict=True):
                check = row.cells.get(column_key(f"{column.name}.check"))
                member[column] = _edited_list(
                    column, member.get(column), lists.get(str(row_id(row)), []), check
                )
    if rows and not any(members):
        names = ", ".join(column.name for column in schema.columns)
        raise ExtractionError(f"{path} needs a column 'expected', or the schema's fields: {names}")
    return [_nested(values) for values in members]


def _members(rows: list[Row], columns: Sequence[Column], locale: str | None) -> list[dict[Column, Any]]:
    members: list[dict[Column, Any]] = [{} for _ in rows]
    numbers = [column_key(column.name) for column in columns if column.is_number]
    mark = decimal_mark(
        (cell for row in rows for cell in _confidences(row)),
        (row.cells.get(key, "") for row in rows for key in numbers),
    )
    for column in columns:
        key = column_key(column.name)
        # A workbook's cells keep their type.
        cells = [row.cells.get(key, "") for row in rows]
        cells = [unguarded(cell.strip()) if type(cell) is str else cell for cell in cells]
        # Semicolons separate the cells where a comma is the decimal mark, so 1.200 may be 1200 there.
        is_plain = not (locale or column.is_integer or any(row.separator == ";" for row in rows[:1]))
        own_mark = mark or ("." if is_plain else None)
        for row, values, value in zip(
            rows, members, read_column(column, cells, locale, own_mark), strict=True
        ):
            if key in row.cells:
                values[column] = value
    return members


def _confidences(row: Row) -> list[str]:
    return [cell for name, cell in row.cells.items() if name.endswith(".confidence")]


def _lists(path: Path, column: Column, records: list[Row], locale: str | None) -> dict[str, Any] | None:
    """Reads a list field's own sheet or file.

    Gives each id's items or a `BadCell`, or None if there is none.
    """
    if (rows := _item_rows(path, column)) is None:
        if any(column_key(f"{column.name}.check") in row.cells for row in records):
            is_workbook = path.suffix.lower() in WORKBOOKS
            place = (
                f"visible sheet {sheet_title(column.name)}" if is_workbook else list_file(path, column.name)
            )
            raise ExtractionError(
                f"{path} was written with the rows of {column.name}, which may hold corrections, but there "
                f"is no {place}. Put them there, or delete the column {column.name}.check to do without"
            )
        return None
    ids = {str(row_id(row)) for row in records}
    # Of two CSV files, a spreadsheet may have saved only one, and made 7 of the id 007 in it.
    by_digits = {name.lstrip("0"): name for name in ids if name.isdecimal()}
    line = column_key(line_column(column.name))
    numbered: dict[str, list[tuple[float, Any]]] = defaultdict(list)
    for row, values in zip(rows, _members(rows, column.items, locale), strict=True):
        item = BadCell(f"it is {row.fault}") if row.fault else _nested(values)
        if isinstance(item, BadCell):
            item = BadCell(f"its item at {row.place} in {column.name}: {item.reason}")
        elif _is_blank(item):
            continue
        if (name := row_id(row)) is None:
            raise ExtractionError(f"{row.place} of {column.name} beside {path} has no id")
        if str(name) not in ids:
            name = by_digits.get(str(name).lstrip("0"), name)
        items, number = numbered[str(name)], row.cells.get(line, "").strip()
        # The numbered rows of a record that was deleted are left over.
        if not number and str(name) not in ids:
            raise ExtractionError(
                f"{row.place} of {column.name} beside {path} has the id {name}, but no record has"
            )
        # A row that was typed in without a number stays behind the one above it.
        items.append((int(number) if number.isdecimal() else items[-1][0] if items else 0, item))
    lists = {
        name: [item for _, item in sorted(items, key=lambda each: each[0])]
        for name, items in numbered.items()
    }
    return {name: next(_bad(items), items) for name, items in lists.items()}


def _item_rows(path: Path, column: Column) -> list[Row] | None:
    if path.suffix.lower() in (".csv", ".tsv"):
        file = list_file(path, column.name)
        return list(read_table(file, ["id"])) if file.exists() else None
    if (rows := _sheet_rows(path, ["id"], column.name)) is not None:
        return rows
    # A sheet that was renamed is known by its column of line numbers.
    try:
        rows = list(read_table(path, [line_column(column.name)]))
    except NoSuchTable:
        return None
    if len(sheets := list(dict.fromkeys(row.sheet for row in rows))) > 1:
        raise ExtractionError(
            f"{path} has {column.name} in the sheets {sheets[0]} and {sheets[1]}: "
            f"name the right one {sheet_title(column.name)}"
        )
    return rows


def _record_rows(path: Path, names: list[str], schema: RecordSchema) -> list[Row]:
    """Reads the rows of records in a table of labels, without lists' rows or the user's sums and notes."""
    lists = [column.name for column in schema.columns if column.items]
    titles, lines = set(map(sheet_title, lists)), {column_key(line_column(name)) for name in lists}
    rows = _sheet_rows(path, names, "") or [
        row for row in read_table(path, names) if row.sheet not in titles and lines.isdisjoint(row.cells)
    ]
    keys = [column_key(name) for name in names]
    if not any(map(_confidences, rows)):
        return rows
    fields = {column_key(column.name) for column in schema.columns}
    return [
        row
        for row in rows
        if not fields.isdisjoint(row.cells) and any([*_confidences(row), *map(row.cells.get, keys)])
    ] or rows


def _sheet_rows(path: Path, names: list[str], table: str) -> list[Row] | None:
    """Returns the rows of the worksheet in which an output has a given table.

    Other sheets are the user's own.
    """
    with suppress(NoSuchTable):
        if path.suffix.lower() in WORKBOOKS:
            return list(read_table(path, names, sheet=sheet_title(table)))
    return None


def _edited_list(column: Column, cell: Any, rows: Any, check: str | None) -> Any:
    """Picks the copy of a list that the user edited in an output: its JSON cell, or its rows in a table."""
    if bad := next(_bad([rows, cell]), None):
        return bad
    in_cell, in_rows = list_check(cell), list_check(rows)
    if in_cell == in_rows:
        return rows if cell is None and not check else cell
    if in_rows == check or (not rows and not check):
        return cell
    if in_cell == check or cell is None:
        return rows
    return BadCell(
        f"{column.name} differs from its rows, and both were edited: empty the cell, or make them agree"
    )


def _bad(values: Iterable[Any]) -> Iterator[BadCell]:
    return (value for value in values if isinstance(value, BadCell))


def _nested(values: dict[Column, Any]) -> Any:
    if bad := next(_bad(values.values()), None):
        return bad
    root: dict[str, Any] = {"": {}}
    for column, value in values.items():
        *parents, last = ("", *column.keys)
        holder = root
        for key in parents:
            holder = holder.setdefault(key, {})
        holder[last] = value
    return root[""]
