"""The labelled rows of a tuning run: checked, rid of repeats, and split into training and held-out rows."""

import json
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from formwork.server.extraction.labelled import Labelled
from formwork.server.extraction.records import ExtractionError, comparable
from formwork.server.extraction.schema import RecordSchema
from formwork.server.tuned.short_form import ShortForm

MIN_ROWS = 10
HELD_OUT_SHARE = 0.25
ENOUGH_HELD_OUT = 160
"""The held-out rows past which only `LEAST_HELD_OUT_SHARE` is held out, since evaluation is slow."""
LEAST_HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Row:
    """A labelled document for tuning.

    `place` locates it in the user's file, such as "line 3 of labels.csv".
    """

    place: str
    text: str
    record: Any


@dataclass(frozen=True)
class Split:
    """The split of labelled rows into training rows, and held-out rows for evaluation and calibration."""

    training: list[Row]
    held_out: list[Row]
    repeats: int
    """How many labelled rows were left out as duplicates."""
    conflicts: list[tuple[str, str]]
    """The pairs of labelled rows that give one text different records, by their locations."""


def row_fault(label: Labelled, schema: RecordSchema, form: ShortForm) -> str | None:
    """Says why a labelled row can't be trained on, if so.

    A row with an id may get its text later, from a file.
    """
    if not (label.text.strip() if label.text else label.id is not None):
        return "has no text"
    record = _whole_record(label, form)
    fault = schema.label_fault(record) or schema.objection(record)
    return fault and f"does not follow the schema: {fault}"


def whole_rows(labelled: Sequence[Labelled], form: ShortForm) -> list[Row]:
    """Converts checked labels to tuning rows, whose records have all their nulls, as a reply does."""
    return [Row(each.place, each.text or "", _whole_record(each, form)) for each in labelled]


def _whole_record(label: Labelled, form: ShortForm) -> Any:
    return json.loads(form.complete(form.write(label.expected, label.text or "")))


def labels_needed(held_out: int) -> int:
    """Returns how many labelled documents are needed for `held_out` of them to be held out."""
    return round(held_out / (HELD_OUT_SHARE if held_out <= ENOUGH_HELD_OUT else LEAST_HELD_OUT_SHARE))


def split_rows(rows: list[Row], seed: int) -> Split:
    """Splits labelled rows into training and held-out rows, and drops duplicates.

    Texts that differ only in case, spacing or punctuation outside numbers stay on one side.
    """
    groups: dict[str, list[Row]] = defaultdict(list)
    seen, conflicts = set(), []
    for row in rows:
        if (key := (row.text, comparable(row.record))) not in seen:
            seen.add(key)
            group = groups[re.sub(r"\s|\W(?!\d)", "", unicodedata.normalize("NFKC", row.text).casefold())]
            conflicts += [(each.place, row.place) for each in group if each.text == row.text][:1]
            group.append(row)
    if len(groups) < MIN_ROWS:
        raise ExtractionError(
            f"tuning needs at least {MIN_ROWS} different labelled documents, and there are {len(groups)}. "
            "With so few, give them to `formwork extract --examples`"
        )
    ordered = [groups[key] for key in sorted(groups)]
    random.Random(seed).shuffle(ordered)
    count = round(
        min(len(ordered) * HELD_OUT_SHARE, max(ENOUGH_HELD_OUT, len(ordered) * LEAST_HELD_OUT_SHARE))
    )
    # One row for each held-out group, since the bound counts documents as independent.
    training = [row for group in ordered[count:] for row in group]
    return Split(
        training, [group[0] for group in ordered[:count]], len(rows) - len(training) - count, conflicts
    )
