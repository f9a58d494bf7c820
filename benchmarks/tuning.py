"""Measures `formwork tune`. See docs/tuning.md.

    python -m benchmarks.tuning tune WORKLOAD TRAINING FOLDER [--rows 300] [--minutes 15]
    python -m benchmarks.tuning bound WORKLOAD FOLDER
    python -m benchmarks.tuning speed WORKLOAD TRAINING FOLDER

A workload is a file for `formwork bench` whose requests share their system message and their schema.
TRAINING is a gzipped one with other rows.
"""

import gzip
import json
import random
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import typer
from sklearn.metrics import roc_auc_score

import formwork
from formwork.server.bench.workload import Case, load_workload
from formwork.server.extraction.certification import Outcome
from formwork.server.extraction.records import evidence_under
from formwork.server.manifest import require_manifest
from formwork.server.tuning import calibration
from formwork.server.tuning.evaluation import score, tuned_records
from formwork.server.tuning.rows import Row

MAX_TOKENS = 512
BINS = 10

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _rows(cases: Sequence[Case]) -> list[Row]:
    return [Row(str(case.name), case.messages[-1]["content"], case.expected) for case in cases]


def _examples(training: Path, count: int | None = None) -> list[dict[str, Any]]:
    with gzip.open(training) as lines:
        rows = _rows([Case.model_validate_json(line) for line in lines])
    return [{"text": row.text, "expected": row.record} for row in rows[:count]]


def _calibration_error(outcomes: Sequence[Outcome]) -> float:
    """The mean gap between confidence and accuracy, over bins of equal width."""
    gaps = np.zeros(BINS)
    for each in outcomes:
        gaps[min(int(each.confidence * BINS), BINS - 1)] += each.confidence - each.right
    return float(np.abs(gaps).sum() / len(outcomes))


@app.command()
def tune(
    workload: Path,
    training: Path,
    folder: Path,
    rows: int | None = None,
    minutes: float = 15,
    count: int | None = None,
) -> None:
    """Tunes on the first `rows` of TRAINING, and scores the result on the first `count` of WORKLOAD."""
    cases = load_workload(workload)[:count]
    instructions, schema = cases[0].messages[0]["content"], cases[0].json_schema
    assert schema is not None
    report = formwork.tune(
        _examples(training, rows), schema, folder, instructions=instructions, minutes=minutes, say=print
    )
    print(*(line for lines in report.sections().values() for line in lines), sep="\n")

    records = tuned_records(folder, "auto", _rows(cases), MAX_TOKENS)
    scorer = score(_rows(cases), records)
    outcomes = scorer.outcomes
    passing = [
        each.right
        for each in outcomes
        if not any(item.review for item in evidence_under(records[each.document].evidence, each.place))
    ]
    figures = {
        "workload": workload.stem,
        "labelled_rows": report.training_rows + report.held_out_rows,
        "test_rows": len(cases),
        "model": "head" if report.uses_head else report.model,
        "steps": f"{report.steps} of {report.wanted_steps}",
        "minutes": report.seconds / 60,
        "f1": scorer.total.f1,
        "auroc": roc_auc_score([each.right for each in outcomes], [each.confidence for each in outcomes]),
        "calibration_error": _calibration_error(outcomes),
        "share_without_review": len(passing) / len(outcomes),
        "their_precision": fmean(passing) if passing else None,
    }
    print(json.dumps(figures))


@app.command()
def bound(
    workload: Path, folder: Path, documents: int = 75, splits: int = 200, precision: float = 0.9
) -> None:
    """Measures how often a confidence threshold that `tune` certified misses its promised precision.

    The workload's rows stand for all documents. Each split draws held-out rows from them, calibrates and
    certifies on those as `tune` does, and measures the threshold's precision on all.
    """
    rows = _rows(load_workload(workload))
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "uncalibrated"))
        require_manifest(copy).model_copy(update={"values": None, "nulls": None}).write(copy)
        records = tuned_records(copy, "auto", rows, MAX_TOKENS)
    cases = list(calibration.value_cases(score(rows, records), records))
    by_document = [[case for case in cases if case.document == index] for index in range(len(rows))]
    precisions, shares = [], []
    for seed in range(splits):
        drawn = random.Random(seed).choices(by_document, k=documents)
        held_out = [case._replace(document=index) for index, each in enumerate(drawn) for case in each]
        fitted = calibration.fit(held_out, precision).calibration
        passing = [
            each.right
            for each in cases
            if not (each.touched or fitted.needs_review(fitted.confidence(each.signals)))
        ]
        shares.append(len(passing) / len(cases))
        precisions += [fmean(passing)] if passing else []
    short = sum(each < precision for each in precisions)
    print(
        json.dumps(
            {"splits": splits, "certified": len(precisions), "fell_short": short, "mean_share": fmean(shares)}
        )
    )


@app.command()
def speed(workload: Path, training: Path, folder: Path, count: int = 16) -> None:
    """Documents a second with the tuned folder, and with the default model and TRAINING as examples."""
    cases = load_workload(workload)[: count + 1]
    first, *texts = (row.text for row in _rows(cases))
    untuned = {
        "schema": cases[0].json_schema,
        "instructions": cases[0].messages[0]["content"],
        "examples": _examples(training),
    }
    rates = {}
    for name, tuned, task in ("tuned", folder, dict[str, Any]()), ("examples", None, untuned):
        with formwork.LLM(tuned=tuned) as llm:
            list(llm.extract([first], **task, progress=False))
            started = time.perf_counter()
            list(llm.extract(texts, **task, progress=False))
            rates[name] = count / (time.perf_counter() - started)
    print(json.dumps(rates | {"ratio": rates["tuned"] / rates["examples"]}))


if __name__ == "__main__":
    app()
