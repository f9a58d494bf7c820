"""The tables of an output: which columns they have, and the rows that a record gives each."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from formwork.server.extraction.records import (
    ExtractionError,
    FieldEvidence,
    Keys,
    Record,
    comparable,
    evidence_under,
)
from formwork.server.extraction.schema import Column, RecordSchema

Row = dict[str, Any]
"""A row of an output table: its cells by column name."""

ID = "id"
ERROR = "error"
DETAILS = ("confidence", "source", "context", "page", "box", "intervention")


@dataclass(frozen=True)
class Table:
    """One sheet or file of an output: the records, or the items of one of their lists."""

    name: str
    """The name of the list field whose items this output table holds, or "" for the main table of records."""
    columns: Sequence[Column]
    details: Sequence[str]
    keys: Keys | None = None
    """The keys that lead to this table's list in a record. None for the table of records."""
    kept: Sequence[str] = ()
    groups: dict[str, list[str]] = field(default_factory=dict, init=False)
    """Groups each value's column in an output table with its evidence columns. They are updated together."""

    def __post_init__(self) -> None:
        groups = [[ID], [line_column(self.name)]] if self.name else [[ID]]
        groups += [[self._kept_column(name)] for name in self.kept]
        for column in self.columns:
            details = [*self.details, "check"] if column.items and not self.name else self.details
            groups.append([column.name, *(f"{column.name}.{detail}" for detail in details)])
        groups += [] if self.name else [[ERROR]]
        name, count = Counter(name for group in groups for name in group).most_common(1)[0]
        if count > 1:
            raise ExtractionError(f"two columns would be named {name!r}: rename a field, or write .jsonl")
        self.groups.update({group[0]: group for group in groups})

    @property
    def header(self) -> list[str]:
        return [name for group in self.groups.values() for name in group]

    def rows(self, record: Record) -> list[Row]:
        if self.keys is None:
            kept = {self._kept_column(name): _cell(record.kept.get(name)) for name in self.kept}
            cells = self._cells(record.value, record.evidence, ())
            return [{ID: record.id, **kept, **cells, ERROR: record.error}]
        items = _value_at(record.value, self.keys) or []
        by_item: list[list[FieldEvidence]] = [[] for _ in items]
        for item in evidence_under(record.evidence, self.keys):
            if (steps := item.pointer.split("/")[len(self.keys) + 1 :]) and items:
                by_item[int(steps[0])].append(item)
        return [
            {ID: record.id, line_column(self.name): index + 1}
            | self._cells(item, by_item[index], (*self.keys, index))
            for index, item in enumerate(items)
        ]

    def _kept_column(self, name: str) -> str:
        taken = {ID, ERROR, *(column.name.casefold() for column in self.columns)}
        return f"input.{name}" if name.casefold() in taken else name

    def _cells(self, root: Any, evidence: list[FieldEvidence], keys: Keys) -> Row:
        cells: Row = {}
        for column in self.columns:
            value = _value_at(root, column.keys)
            details = _details(list(evidence_under(evidence, (*keys, *column.keys))))
            details["check"] = list_check(value)
            name, *described = self.groups[column.name]
            cells[name] = _cell(value)
            cells |= {each: details[each.rpartition(".")[2]] for each in described}
        return cells


class JsonRecords(Table):
    """The one table of a JSONL output, whose cells are the keys of a line."""

    def __init__(self, kept: Sequence[str]) -> None:
        super().__init__("", (), ())
        self.groups.update({"value": ["value", "evidence"]} | ({"kept": ["kept"]} if kept else {}))

    def rows(self, record: Record) -> list[Row]:
        return [record.model_dump()]


def tables_of(schema: RecordSchema, kept: Sequence[str], reviewed: bool) -> list[Table]:
    """Lays out an output's tables: one for the records, and one for each list of objects."""
    details = (*DETAILS, "review") if reviewed else DETAILS
    lists = [Table(each.name, each.items, details, each.keys) for each in schema.columns if each.items]
    return [Table("", schema.columns, details, kept=kept), *lists]


def sheet_title(table: str) -> str:
    """Returns a valid, unique worksheet title for a table: at most 31 characters, with no forbidden sign."""
    if not table:
        return "Records"
    title = re.sub(r"[][\\/?*:'\x00-\x1f]", "_", table)
    is_plain = title == table and len(title) <= 31 and title.casefold() not in ("records", "history")
    return title if is_plain else f"{title[:21]} {list_check(table)}"


def list_file(output: Path, table: str) -> Path:
    """Where a CSV output has a table: out.items.csv beside out.csv."""
    return output.with_suffix(f".{sheet_title(table)}{output.suffix}") if table else output


def list_files(output: Path, schema: RecordSchema) -> list[Path]:
    return [list_file(output, each.name) for each in schema.columns if each.items and output.suffix]


def line_column(table: str) -> str:
    return f"{table}.line"


def list_check(items: Any) -> str:
    """Returns a checksum of a list, which later shows whether the user edited its JSON cell or its rows.

    The leading letter keeps a spreadsheet from reading it as a number.
    """
    return "c" + hashlib.sha256(comparable(items or []).encode()).hexdigest()[:8]


def _details(evidence: list[FieldEvidence]) -> Row:
    """Builds the evidence cells beside a value.

    A list gets its lowest confidence, and a line for each value.
    """
    spans = [item.span for item in evidence if item.span]
    pages = list(dict.fromkeys(span.page for span in spans if span.page))
    reviews = [item.review for item in evidence if item.review is not None]
    return {
        "confidence": min((round(item.confidence, 4) for item in evidence), default=None),
        "source": _lines(span.text for span in spans),
        "context": _lines(dict.fromkeys(span.context for span in spans)),
        "page": pages[0] if len(pages) == 1 else _lines(map(str, pages)),
        "box": _lines(json.dumps(span.box) for span in spans if span.box),
        "intervention": _lines(item.reason for item in evidence),
        "review": any(reviews) if reviews else None,
    }


def _lines(texts: Iterable[str | None]) -> str | None:
    return "\n".join(filter(None, texts)) or None


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _value_at(value: Any, keys: Keys) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
