"""Running labelled rows through a model, as `extract` will, and scoring the records."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel

from formwork.engine.options import EngineOptions
from formwork.server.extraction.documents import Document
from formwork.server.extraction.labelled import Labelled
from formwork.server.extraction.records import Record
from formwork.server.extraction.scoring import Scorer
from formwork.server.library.llm import LLM
from formwork.server.manifest import Manifest
from formwork.server.tuned.adapter import CALIBRATED_SETTINGS
from formwork.server.tuning.report import Suspect
from formwork.server.tuning.rows import Row, Split

_UNTUNED_RUNNING = 2
"""How many requests the baseline model runs at once: few, so that little is lost when its time is up."""
_SURE = 0.8
_SUSPECTS = 20
_SHOWN_CHARACTERS = 120


class Untuned(BaseModel):
    records: list[Record]
    """The untuned baseline's records, for as many of the held-out rows as it had time for."""


def untuned_records(model: str, device: str, manifest: Manifest, split: Split, seconds: float) -> Untuned:
    """Runs the baseline, an untuned model with few-shot examples, on held-out rows for `seconds`."""
    examples = [{"text": row.text, "expected": row.record} for row in split.training]
    records = []
    with LLM(model, device=device, max_running=_UNTUNED_RUNNING) as llm:
        deadline = time.perf_counter() + seconds
        texts = ({"text": row.text} for row in split.held_out)
        found = llm.extract(
            texts,
            manifest.record_schema,
            manifest.instructions,
            examples,
            locale=manifest.locale,
            progress=False,
        )
        with closing(found):
            for record in found:
                records.append(record)
                if time.perf_counter() > deadline:
                    break
    return Untuned(records=records)


def tuned_records(folder: Path, device: str, rows: Sequence[Row], max_tokens: int) -> list[Record]:
    # Given outright, since a FORMWORK_ variable would otherwise change what is calibrated.
    settings = {name: EngineOptions.model_fields[name].default for name in CALIBRATED_SETTINGS}
    with LLM(tuned=folder, device=device, **settings) as llm:
        return list(llm.extract([{"text": row.text} for row in rows], progress=False, max_tokens=max_tokens))


def score(rows: Sequence[Row], records: Sequence[Record]) -> Scorer:
    """Scores extracted records against the labelled rows that they came from, which are in the same order."""
    scorer = Scorer(Labelled(row.place, index, None, row.record) for index, row in enumerate(rows))
    scorer.labelled_keys |= {key for each in records if isinstance(each.value, dict) for key in each.value}
    for index, record in enumerate(records):
        scorer.add(Document(index), record.model_copy(update={"id": index}))
    return scorer


def suspects(rows: Sequence[Row], records: Sequence[Record], manifest: Manifest) -> list[Suspect]:
    """Finds likely labelling errors: labels that the tuned model contradicts with high confidence."""
    assert manifest.values
    for record in records:
        for item in record.evidence:
            item.confidence = manifest.values.confidence(item.signals or {})
    misses = [miss for miss in score(rows, records).misses if miss.given and miss.confidence >= _SURE]
    return [
        Suspect(
            place=rows[int(miss.id)].place,
            field=miss.field,
            label=miss.expected and miss.expected[:_SHOWN_CHARACTERS],
            answer=miss.given and miss.given[:_SHOWN_CHARACTERS],
            confidence=miss.confidence,
        )
        for miss in sorted(misses, key=lambda miss: -miss.confidence)[:_SUSPECTS]
    ]
