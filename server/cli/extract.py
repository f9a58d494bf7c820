"""`formwork extract`."""

import asyncio
import json
import time
from contextlib import AbstractAsyncContextManager, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from formwork.server.cli.flags import json_object, with_settings
from formwork.server.cli.terminal import (
    FOUND_FAULTS,
    INTERRUPTED,
    RESUME,
    give_up,
    list_failures,
    progress,
    say,
)
from formwork.server.extraction.records import ExtractionError, Record
from formwork.server.settings import EngineSettings

if TYPE_CHECKING:
    from formwork.server.extraction.clients import Client, Server
    from formwork.server.extraction.documents import Document
    from formwork.server.extraction.extractor import Task
    from formwork.server.extraction.job import Job, Tally
    from formwork.server.extraction.scoring import Scorer

_CHANGES_RECORDS = {"model", "dtype", "quantize", "lora", "chat_template", "generation_config"}


@with_settings(EngineSettings)
def extract(
    settings: EngineSettings,
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...", help="Files, folders and globs of documents, or CSV, XLSX or JSONL tables."
        ),
    ],
    schema: Annotated[str, Option(metavar="FILE|module:Class", help="A JSON Schema, or a Pydantic class.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", dir_okay=False, help="A .jsonl, .csv or .xlsx file.")
    ],
    instructions: Annotated[str | None, Option(help="What to extract, in your words.")] = None,
    column: Annotated[str, Option(help="A table's column that holds the text.")] = "text",
    examples: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Labelled rows. The nearest are shown.")
    ] = None,
    shots: Annotated[
        int | None, Option(min=1, help="How many examples to show.", show_default="up to 8")
    ] = None,
    quote: Annotated[bool, Option("--quote", help="Free strings must be passages of the text.")] = False,
    labels: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The right records, to score the output by.")
    ] = None,
    precision: Annotated[
        float, Option(min=0, max=1, help="With --labels, find the confidence above which this holds.")
    ] = 0.9,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The limit of one reply.", show_default="2048")
    ] = None,
    extra: Annotated[str, Option(metavar="JSON", help="An object to merge into every request.")] = "{}",
    url: Annotated[str | None, Option(help="Use this Formwork server, and load no model.")] = None,
    api_key: Annotated[str | None, Option(help="Sent to --url as a bearer token.")] = None,
) -> None:
    """Turn documents into a table of records, with each value's confidence and source passage.

    After an interruption, run the same command again: it keeps the finished records, and does the rest.

    Exit status: 0 if every document has a record, and not 0 otherwise.
    """
    from formwork.server.cli.scores import print_scores
    from formwork.server.extraction.clients import Server
    from formwork.server.extraction.documents import find_documents
    from formwork.server.extraction.examples import Examples
    from formwork.server.extraction.extractor import Task
    from formwork.server.extraction.job import Job
    from formwork.server.extraction.labelled import read_labelled
    from formwork.server.extraction.output import check_output
    from formwork.server.extraction.saved import SavedRecords
    from formwork.server.extraction.schema import RecordSchema
    from formwork.server.extraction.scoring import Scorer

    own_files = [path for path in (Path(schema), examples, labels) if path]
    if output.resolve() in {path.resolve() for path in (*own_files, *map(Path, inputs))}:
        give_up("the output must not be one of the files that are read")
    fields = json_object(extra, "--extra") | ({"max_tokens": max_tokens} if max_tokens else {})
    if url and "model" in settings.model_fields_set:
        # It can name one of the server's adapters.
        fields = {"model": settings.model} | fields
    try:
        check_output(output)
        record_schema = RecordSchema(schema)
        shown = (
            Examples(read_labelled(examples, record_schema, column), record_schema, shots)
            if examples
            else None
        )
        task = Task(record_schema, instructions, shown, quote, fields)
        scorer = Scorer(read_labelled(labels, record_schema, column)) if labels else None
        server = Server(url, api_key) if url else None
        model = server.model if server else settings.model_dump(include=_CHANGES_RECORDS)
        with closing(SavedRecords(output, task.digest() + json.dumps(model).encode())) as saved:
            job = Job(partial(find_documents, inputs, column, skip=[output, *own_files]), saved)
            if not job.tally.documents:
                give_up(f"there are no documents in {', '.join(inputs)}")
            check_output(output, rows=job.tally.documents)
            seconds = _run(job, task, output, scorer, server, settings)
    except ExtractionError as error:
        give_up(error)

    _summarize(job.tally, seconds, output)
    if job.tally.written < job.tally.documents:
        say(f"Interrupted. {RESUME}")
        raise typer.Exit(INTERRUPTED)
    if scorer:
        print_scores(scorer, precision, task)
    if job.tally.failed:
        raise typer.Exit(FOUND_FAULTS)


def _run(
    job: "Job",
    task: "Task",
    output: Path,
    scorer: "Scorer | None",
    server: "Server | None",
    settings: EngineSettings,
) -> float:
    """Returns the seconds spent, without those of loading the model."""
    from formwork.server.cli.loading import load
    from formwork.server.extraction.clients import local_client
    from formwork.server.extraction.extractor import READ_AHEAD, Extractor
    from formwork.server.extraction.output import open_output

    connection: AbstractAsyncContextManager[Client | None] = nullcontext()
    if job.tally.to_ask:
        connection = server.client() if server else local_client(load(settings), settings.name)

    async def run() -> None:
        async with connection as client:
            with open_output(output, task.schema.columns) as write, progress(job.tally.documents) as advance:

                def on_record(document: "Document", record: Record) -> None:
                    write(record)
                    advance()
                    if scorer:
                        scorer.add(document, record)

                extractor = Extractor(task, client, settings.max_running) if client else None
                await job.run(extractor, READ_AHEAD * settings.max_running, on_record)

    started = time.perf_counter()
    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(run())
    except ExtractionError as error:
        give_up(
            f"{str(error).rstrip('.')}. Finished records are kept. {RESUME}" if job.tally.written else error
        )
    return time.perf_counter() - started


def _summarize(tally: "Tally", seconds: float, output: Path) -> None:
    say(f"{tally.written} of {tally.documents} documents are in {output}")
    if tally.done_earlier:
        say(f"  {tally.done_earlier} done by an earlier run")
    if (fresh := tally.written - tally.done_earlier - tally.failed) > 0:
        say(f"  {fresh} done in {seconds:.1f} s: {fresh / seconds:.2f} a second")
    list_failures(tally.failed, [f"{record.id}: {record.error}" for record in tally.first_failures])
