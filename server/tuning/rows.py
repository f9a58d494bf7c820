"""The labelled rows of a tuning run: checked, rid of repeats, and split into training and held-out rows."""

import json
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from formwork.server.extraction.labelled import Labelled, refuse_rows
from formwork.server.extraction.records import ExtractionError, comparable
from formwork.server.extraction.schema import RecordSchema
from formwork.server.tuned.short_form import ShortForm

MIN_ROWS = 10
HELD_OUT_SHARE = 0.25
MAX_HELD_OUT = 160
"""More would take time from training, and add little to the bound."""


@dataclass(frozen=True)
class Row:
    place: str
    text: str
    record: Any
    """Valid under the schema."""


@dataclass(frozen=True)
class Split:
    training: list[Row]
    held_out: list[Row]
    repeats: int
    """How many rows were left out because an earlier one has the same text and record."""
    conflicts: list[tuple[str, str]]
    """The places of rows that give one text different records."""


def checked_rows(labelled: Iterable[Labelled], schema: RecordSchema, form: ShortForm) -> list[Row]:
    """Raises one `ExtractionError` that lists every row that can't be learned from."""
    rows, faults = [], []
    for each in labelled:
        if not (each.text and each.text.strip()):
            faults.append(f"{each.place} has no text")
            continue
        record = json.loads(form.complete(form.write(each.expected, each.text)))
        if fault := schema.label_fault(record) or schema.objection(record):
            faults.append(f"{each.place} does not follow the schema: {fault}")
        rows.append(Row(each.place, each.text, record))
    refuse_rows(faults)
    return rows


def split_rows(rows: list[Row], seed: int) -> Split:
    """Rows whose texts differ only in case, spacing or punctuation stay on one side."""
    groups: dict[str, list[Row]] = defaultdict(list)
    seen, conflicts = set(), []
    for row in rows:
        if (key := (row.text, comparable(row.record))) not in seen:
            seen.add(key)
            group = groups[re.sub(r"\W+", "", unicodedata.normalize("NFKC", row.text).casefold())]
            conflicts += [(each.place, row.place) for each in group if each.text == row.text][:1]
            group.append(row)
    if len(groups) < MIN_ROWS:
        raise ExtractionError(
            f"tuning needs at least {MIN_ROWS} different labelled documents, and there are {len(groups)}. "
            "With so few, give them to `formwork extract --examples`"
        )
    ordered = [groups[key] for key in sorted(groups)]
    random.Random(seed).shuffle(ordered)
    count = min(round(len(ordered) * HELD_OUT_SHARE), MAX_HELD_OUT)
    # One row for each held-out group, since the bound counts documents as independent.
    training = [row for group in ordered[count:] for row in group]
    return Split(training, [group[0] for group in ordered[:count]], len(rows) - len(seen), conflicts)
