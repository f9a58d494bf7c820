"""Measures `formwork extract`. See docs/extraction.md.

    python -m benchmarks.extraction accuracy WORKLOAD TRAINING --count 40 --quote
    python -m benchmarks.extraction throughput WORKLOAD --count 32
    python -m benchmarks.extraction memory

A workload is a file for `formwork bench` whose requests share their system message and their schema.
"""

import asyncio
import gzip
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import typer

from benchmarks.launch import MODEL, launch
from formwork import LLM, Record
from formwork.server.bench.client import STRUCTURED_TOKENS, BenchOptions, measure
from formwork.server.bench.workload import Case, load_workload
from formwork.server.extraction.certification import certify
from formwork.server.extraction.clients import Client
from formwork.server.extraction.documents import Document, InputColumns, find_documents
from formwork.server.extraction.examples import Examples
from formwork.server.extraction.extractor import READ_AHEAD, Extractor, Task
from formwork.server.extraction.job import Job
from formwork.server.extraction.labelled import Labelled
from formwork.server.extraction.output.publishing import Output
from formwork.server.extraction.output.saved import RunKey, SavedRun
from formwork.server.extraction.schema import RecordSchema
from formwork.server.extraction.scoring import Scorer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _labelled(cases: list[Case]) -> list[Labelled]:
    return [
        Labelled(str(case.name), index, case.messages[-1]["content"], case.expected)
        for index, case in enumerate(cases)
    ]


def _task_of(cases: list[Case]) -> tuple[str, dict[str, Any]]:
    """Returns the instructions and the schema that a workload's requests share."""
    assert cases[0].json_schema is not None
    return cases[0].messages[0]["content"], cases[0].json_schema


def _score(labels: list[Labelled], records: list[Record]) -> Scorer:
    scorer = Scorer(labels)
    for record in records:
        scorer.add(Document(record.id), record)
    return scorer


@app.command()
def accuracy(
    workload: Path,
    training: Path,
    count: int = 40,
    quote: bool = False,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
) -> None:
    """Measures extraction F1 with few-shot examples from TRAINING, beside copying the nearest example."""
    cases = load_workload(workload)[:count]
    instructions, schema = _task_of(cases)
    labels = _labelled(cases)
    texts = [label.text or "" for label in labels]
    with gzip.open(training) as lines:
        rows = _labelled([Case.model_validate_json(line) for line in lines])

    examples = Examples(rows, RecordSchema(schema))
    copied = [
        Record(id=index, value=json.loads(examples.nearest(text, 1)[0].answer))
        for index, text in enumerate(texts)
    ]
    with LLM(model, max_running=16) as llm:
        shown = [{"text": row.text, "expected": row.expected} for row in rows]
        records = list(llm.extract(texts, schema, instructions, shown, quote, max_tokens=STRUCTURED_TOKENS))

    scorer = _score(labels, records)
    threshold = certify(scorer.outcomes, 0.9)
    figures = {
        "workload": workload.stem,
        "rows": len(cases),
        "failed": sum(record.error is not None for record in records),
        "f1": scorer.total.f1,
        "f1_of_copying": _score(labels, copied).total.f1,
        **vars(scorer.total),
        "values_passing_at_precision_0.9": threshold.passing if threshold else 0,
    }
    print(json.dumps(figures))


@app.command()
def throughput(workload: Path, count: int = 32, clients: int = 16, model: str = MODEL) -> None:
    """Compares documents a second of `formwork extract --url` and `formwork bench`, on one server.

    Each run has a cache salt of its own, so that none gains from another's prefixes or drafts.
    """
    cases = load_workload(workload)[:count]
    instructions, schema = _task_of(cases)
    seconds: dict[str, list[float]] = {"bench": [], "extract": []}
    with tempfile.TemporaryDirectory() as name, launch("serve", model) as server:
        folder = Path(name)
        (folder / "schema.json").write_text(json.dumps(schema))
        (folder / "in.jsonl").write_text(
            "".join(json.dumps({"text": row.text}) + "\n" for row in _labelled(cases))
        )

        def bench(salt: str, cases: list[Case] = cases) -> float:
            return asyncio.run(
                measure(server.url, cases, BenchOptions(clients, extra={"cache_salt": salt}))
            ).seconds

        def extract(salt: str) -> float:
            command = [
                *(
                    str(Path(sys.executable).with_name("formwork")),
                    "extract",
                    "in.jsonl",
                    "--schema=schema.json",
                ),
                *(f"--output={salt}.csv", f"--instructions={instructions}", f"--url={server.url}"),
                *(f"--max-running={clients}", f"--max-tokens={STRUCTURED_TOKENS}"),
                f"--extra={json.dumps({'cache_salt': salt})}",
            ]
            # A reply that is cut off makes the command fail, and takes its time in both.
            result = subprocess.run(command, cwd=folder, check=False, capture_output=True, text=True)
            # As for bench, the command's own clock, which leaves out the start of Python.
            if not (summary := re.search(r"done in ([\d.]+) s", result.stdout)):
                raise SystemExit(result.stderr)
            return float(summary[1])

        # This compiles the schema, for both.
        bench("warm-up", cases[:2])
        for turn, run in enumerate((bench, extract, extract, bench)):
            seconds[run.__name__].append(run(f"turn-{turn}"))
    rates = {name: [round(count / each, 2) for each in times] for name, times in seconds.items()}
    print(json.dumps(rates | {"ratio": round(sum(seconds["bench"]) / sum(seconds["extract"]), 3)}))


@app.command()
def memory(suffix: str = ".csv") -> None:
    """Measures the peak memory of `extract` on 1,000 and 100,000 rows, against a mock model."""
    for rows in (1_000, 100_000):
        with ProcessPoolExecutor(1) as process:
            print(json.dumps(process.submit(_extract_from_mock, rows, suffix).result()))


def _extract_from_mock(rows: int, suffix: str) -> dict[str, Any]:
    async def answer(route: str, body: bytes) -> dict[str, Any]:
        await asyncio.sleep(0)
        evidence = [{"pointer": "/word", "confidence": 0.5, "span": {"message": 1, "start": 0, "end": 3}}]
        return {
            "choices": [
                {"message": {"content": '{"word": "Row"}'}, "finish_reason": "stop", "evidence": evidence}
            ]
        }

    def lines() -> Iterator[str]:
        yield "id,text\n"
        yield from (f"r{number},Row {number} {'and some words ' * 30}\n" for number in range(rows))

    task = Task(RecordSchema({"type": "object", "properties": {"word": {"type": "string"}}}))
    with tempfile.TemporaryDirectory() as name:
        source, output = Path(name, "in.csv"), Path(name, f"out{suffix}")
        with source.open("w") as file:
            file.writelines(lines())
        started = time.process_time()
        with closing(SavedRun(output, RunKey(task.digest()))) as saved:
            job = Job(partial(find_documents, [str(source)], InputColumns()), saved)
            extractor = Extractor(task, Client(answer, 8192), 64)
            asyncio.run(job.run(extractor, READ_AHEAD * 64, lambda *_: None))
            Output(output, task.schema, (), reviewed=False).publish(saved)
    return {
        "rows": job.tally.written - job.tally.failed,
        "peak_megabytes": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, 1),
        "cpu_seconds": round(time.process_time() - started, 1),
    }


if __name__ == "__main__":
    app()
