"""The `formwork extract` command: its flags and its summary."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from formwork.engine.errors import ModelRefused
from formwork.server.cli.flags import json_object, with_settings
from formwork.server.cli.loading import fail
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
from formwork.server.manifest import require_manifest
from formwork.server.settings import TUNED, EngineSettings

if TYPE_CHECKING:
    from formwork.server.extraction.clients import Client, Server
    from formwork.server.extraction.documents import Document
    from formwork.server.extraction.extractor import Task
    from formwork.server.extraction.job import Job, Tally
    from formwork.server.extraction.output.publishing import Edits
    from formwork.server.extraction.scoring import Scorer

_IDS_SHOWN = 5

Inputs = Annotated[
    list[str],
    Argument(metavar="INPUT...", help="Files, folders and globs of documents, or CSV, XLSX or JSONL tables."),
]
Instructions = Annotated[str | None, Option(help="What to extract, in your words.")]
TextColumns = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="A table's column that holds the text. Repeatable.", show_default="text"),
]
IdColumn = Annotated[
    str | None, Option(metavar="NAME", help="A table's column that names its rows.", show_default="id")
]
Locale = Annotated[
    str | None, Option(metavar="TAG", help="How documents and labels write numbers and dates, such as de-DE.")
]
Password = Annotated[str | None, Option(help="Opens encrypted PDFs.")]


@with_settings(EngineSettings)
def extract(
    settings: EngineSettings,
    inputs: Inputs,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", dir_okay=False, help="A .jsonl, .csv or .xlsx file.")
    ],
    schema: Annotated[
        str | None, Option(metavar="FILE|module:Class", help="A JSON Schema, or a Pydantic class.")
    ] = None,
    tuned: Annotated[
        Path | None, Option(metavar="DIR", help="A folder from `formwork tune`: its model and its schema.")
    ] = None,
    instructions: Instructions = None,
    column: TextColumns = None,
    id_column: IdColumn = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A table's column to copy to the output. Repeatable.")
    ] = None,
    locale: Locale = None,
    password: Password = None,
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
        float | None,
        Option(
            min=0,
            max=1,
            help="With --labels, find the confidence above which this holds.",
            show_default="0.9",
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The limit of one reply.", show_default="2048")
    ] = None,
    extra: Annotated[str, Option(metavar="JSON", help="An object to merge into every request.")] = "{}",
    url: Annotated[str | None, Option(help="Use this Formwork server, and load no model.")] = None,
    api_key: Annotated[str | None, Option(help="Sent to --url as a bearer token.")] = None,
) -> None:
    """Turn documents into a table of records, with each value's confidence and source passage.

    Run the same command again after an interruption, or for new files. It keeps the finished records and
    your edits to the output, and does the rest.

    Exit status: 0 if every document has a record, and not 0 otherwise.
    """
    from formwork.server.cli.scores import print_scores
    from formwork.server.extraction.clients import Server
    from formwork.server.extraction.documents import InputColumns, find_documents
    from formwork.server.extraction.examples import Examples
    from formwork.server.extraction.extractor import Task, task_schema
    from formwork.server.extraction.job import Job
    from formwork.server.extraction.labelled import read_labelled
    from formwork.server.extraction.labelled_texts import with_texts
    from formwork.server.extraction.output.layout import list_files
    from formwork.server.extraction.output.publishing import Output
    from formwork.server.extraction.output.saved import SavedRun
    from formwork.server.extraction.run_key import run_key
    from formwork.server.extraction.scoring import Scorer

    if not (schema or tuned):
        give_up("give --schema, or --tuned")
    if tuned and url and "model" not in settings.model_fields_set:
        give_up("with --url and --tuned, --model must give the name under which the server has that adapter")
    own_files = [Path(path) for path in (schema, examples, labels) if path]
    if output.resolve() in {Path(path).resolve() for path in (schema, *inputs) if path}:
        give_up("the output must not be one of the files that are read")
    fields = json_object(extra, "--extra") | ({"max_tokens": max_tokens} if max_tokens else {})
    if settings.thinking == "on":
        fields = {"enable_thinking": True} | fields
    if url and "model" in settings.model_fields_set:
        # It can name one of the server's adapters.
        fields = {"model": settings.model} | fields
    columns = InputColumns(column or ["text"], id_column, keep or [])
    try:
        if tuned and not url:
            settings, fields = settings.with_tuned(tuned), fields | {"model": TUNED}
        manifest = require_manifest(tuned) if tuned else None
        sets_review = precision is not None and not labels
        if manifest and sets_review and precision != (certified := manifest.precision):
            give_up(f"{tuned} marks values for review at a precision of {certified}: for another, tune again")
        record_schema = task_schema(schema, manifest, instructions, examples is not None)
        target = Output(output, record_schema, columns.kept, reviewed=tuned is not None)
        own_files += [
            *target.files,
            *(each for path in own_files for each in list_files(path, record_schema)),
        ]
        documents = partial(find_documents, inputs, columns, skip=own_files)
        shown = None
        if examples:
            rows = read_labelled(examples, record_schema, columns, locale)
            rows = with_texts(rows, documents(), examples.parent, password)
            shown = Examples(rows, record_schema, shots)
        task = Task(record_schema, instructions, shown, quote, fields, password, locale)
        scorer = Scorer(read_labelled(labels, record_schema, columns, locale)) if labels else None
        if scorer:
            # Labels that can't belong to their documents stop the run before any work.
            for document in documents():
                scorer.labels.find(document)
        server = Server(url, api_key) if url else None
        try:
            key = run_key(task, settings, server)
        except ModelRefused as error:
            fail(str(error))
        with closing(SavedRun(output, key)) as saved:
            job = Job(documents, saved)
            if not job.tally.documents:
                give_up(f"there are no documents in {', '.join(inputs)}")
            target.check(saved, job.tally.documents)
            try:
                seconds = _run(job, task, scorer, server, settings)
                # An output that exists is replaced only by a complete one.
                is_written = job.tally.written == job.tally.documents or (
                    job.tally.written and not output.exists()
                )
                edits = target.publish(saved) if is_written else None
            except ExtractionError as error:
                kept = f". Finished records are kept. {RESUME}" if job.tally.written else ""
                give_up(f"{str(error).rstrip('.')}{kept}")
    except (ExtractionError, ModelRefused) as error:
        give_up(error)

    if edits:
        _summarize(job.tally, seconds, list(target.files))
        _summarize_edits(edits)
    else:
        say(f"{job.tally.written} of {job.tally.documents} documents are done, and {output} is as it was.")
    if job.tally.written < job.tally.documents:
        say(f"Interrupted. {RESUME}")
        raise typer.Exit(INTERRUPTED)
    if scorer:
        print_scores(scorer, 0.9 if precision is None else precision, task)
    if job.tally.failed:
        raise typer.Exit(FOUND_FAULTS)


def _run(
    job: "Job",
    task: "Task",
    scorer: "Scorer | None",
    server: "Server | None",
    settings: EngineSettings,
) -> float:
    """Runs an extraction job, and returns the seconds that it took after the model was loaded."""
    from formwork.server.cli.loading import load
    from formwork.server.extraction.clients import local_client
    from formwork.server.extraction.extractor import READ_AHEAD, Extractor

    connection: AbstractAsyncContextManager[Client | None] = nullcontext()
    if job.tally.to_ask:
        connection = server.client() if server else local_client(load(settings), settings)

    async def run() -> None:
        async with connection as client:
            running = (client and client.max_running) or settings.max_running
            extractor = Extractor(task, client, running) if client else None
            with closing(extractor) if extractor else nullcontext(), progress(job.tally.documents) as advance:

                def on_record(document: "Document", record: Record) -> None:
                    advance()
                    if scorer:
                        scorer.add(document, record)

                await job.run(extractor, READ_AHEAD * running, on_record)

    started = time.perf_counter()
    with suppress(KeyboardInterrupt):
        asyncio.run(run())
    return time.perf_counter() - started


def _summarize(tally: "Tally", seconds: float, files: list[Path]) -> None:
    output, *lists = map(str, files)
    say(f"{tally.written} of {tally.documents} documents are in {output}")
    if lists:
        say(f"  their lists' items are rows of {', '.join(lists)}")
    if tally.done_earlier:
        say(f"  {tally.done_earlier} done by an earlier run")
    if (fresh := tally.written - tally.done_earlier - tally.failed) > 0:
        say(f"  {fresh} done in {seconds:.1f} s: {fresh / seconds:.2f} a second")
    if tally.interventions:
        kinds = ", ".join(f"{count} {kind}" for kind, count in tally.interventions.most_common())
        say(f"  the server touched some values, and marked each as an intervention: {kinds}")
    if tally.to_review:
        say(f"  {tally.to_review} with a value that is marked for review")
    for reason in sorted(tally.uncertified):
        say(f"  {reason}")
    list_failures(tally.failed, [f"{record.id}: {record.error}" for record in tally.first_failures])


def _summarize_edits(edits: "Edits") -> None:
    def listed(ids: list[str]) -> str:
        return ", ".join(ids[:_IDS_SHOWN]) + (f" and {len(ids) - _IDS_SHOWN} more" * (len(ids) > _IDS_SHOWN))

    if edits.files:
        say(f"Updated in place, with any edits of yours kept: {', '.join(map(str, reversed(edits.files)))}")
    for what, names in (
        ("where a record that you had edited has changed, your cells stay", [*edits.conflicts]),
        ("the rows that you deleted stay deleted", edits.deleted),
        ("rows that you deleted are back, since their documents have changed", [*edits.returned]),
        ("these rows stay, but their documents are no longer among the inputs", edits.gone),
        ("these rows were removed, since their documents are no longer among the inputs", edits.dropped),
        ("the new rows lack the columns that you deleted or renamed", edits.left_out),
        ("several documents share an id, so their rows can't be told apart", edits.shared_ids),
    ):
        if names:
            say(f"  {what}: {listed(names)}")
    if edits.below_own_rows:
        say("  the new rows are at the end, below rows of your own: check that your sums reach them")
    for copy in edits.copies:
        say(f"  charts, drawings and comments may not be kept whole, so the workbook as it was is in {copy}")
