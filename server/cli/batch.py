"""The `formwork batch` command: its flags and its summary."""

import asyncio
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from formwork.engine.errors import ModelRefused
from formwork.server.batch.job import Job, Tally
from formwork.server.batch.lines import read_lines
from formwork.server.batch.results import BatchError, Results
from formwork.server.cli.flags import with_settings
from formwork.server.cli.terminal import (
    FOUND_FAULTS,
    INTERRUPTED,
    RESUME,
    give_up,
    list_failures,
    progress,
    say,
)
from formwork.server.settings import EngineSettings

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront

_FORMER_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@with_settings(EngineSettings)
def batch(
    settings: EngineSettings,
    source: Annotated[
        Path,
        typer.Argument(
            metavar="IN", exists=True, dir_okay=False, help="JSON Lines of custom_id, method, url and body."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            envvar="FORMWORK_OUTPUT",
            metavar="OUT",
            dir_okay=False,
            help="One result a line.",
        ),
    ],
    retry_cut_off: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="TOKENS",
            envvar="FORMWORK_RETRY_CUT_OFF",
            help="Ask again for the replies that were cut off, with this token limit.",
        ),
    ] = None,
) -> None:
    """Run a file in OpenAI's Batch format, with no server.

    After an interruption, run the same command again: it keeps the answers that OUT holds, and does the rest.

    Exit status: 0 if every line has a valid answer, and not 0 otherwise.
    """
    from formwork.engine.fingerprint import reply_fingerprint

    if not source.is_file():
        give_up(f"{source} must be a regular file, since it is read twice")
    if output.exists() and output.samefile(source):
        give_up("the output must not be the input")
    try:
        with closing(Results(output, settings.model)) as results:
            if "model" not in settings.model_fields_set:
                settings = _with_model_it_began_with(settings, source, results)
            if results.fingerprints:
                results.use_model(reply_fingerprint(settings))
            job = Job(source, results, retry_cut_off)
            if not job.tally.lines:
                give_up(f"{source} holds no requests")
            seconds = _run(job, results, settings)
    except (BatchError, ModelRefused, OSError) as error:
        give_up(error)

    _summarize(job.tally, seconds, output)
    if job.tally.done < job.tally.lines:
        raise typer.Exit(INTERRUPTED)
    if job.tally.failed or job.tally.invalid:
        raise typer.Exit(FOUND_FAULTS)


def _with_model_it_began_with(settings: EngineSettings, source: Path, results: Results) -> EngineSettings:
    if settings.model == _FORMER_DEFAULT_MODEL or not results.began_with(
        _FORMER_DEFAULT_MODEL, read_lines(source)
    ):
        return settings
    say(f"Going on with {_FORMER_DEFAULT_MODEL}, the default model when this batch began.", err=True)
    results.model = _FORMER_DEFAULT_MODEL
    return settings.model_copy(update={"model": _FORMER_DEFAULT_MODEL})


def _run(job: Job, results: Results, settings: EngineSettings) -> float:
    """Runs a batch job, and returns the seconds that it took after the model was loaded."""
    from formwork.server.cli.loading import load

    if not job.needs_model:
        job.run_without_model()
        return 0
    engine = load(settings)
    results.use_model(engine.fingerprint)
    started = time.perf_counter()
    with suppress(KeyboardInterrupt):
        asyncio.run(_run_on(engine, job, settings))
    return time.perf_counter() - started


async def _run_on(engine: "EngineFront", job: Job, settings: EngineSettings) -> None:
    from formwork.server.extraction.clients import local_client

    with progress(job.tally.lines, job.tally.done) as advance:
        async with local_client(engine, settings) as client:
            await job.run(client.answer, engine.options.max_running, on_row=advance)


def _summarize(tally: Tally, seconds: float, output: Path) -> None:
    say(f"{tally.done} of {tally.lines} lines are in {output}")
    if tally.answered_earlier:
        say(f"  {tally.answered_earlier} answered by an earlier run")
    if tally.answered:
        rates = f"{tally.answered / seconds:.2f} requests and {tally.tokens / seconds:.0f} tokens a second"
        say(f"  {tally.answered} answered in {seconds:.1f} s: {rates}")
    if tally.cut_off:
        invalid = f", which leaves {tally.invalid} invalid" if tally.invalid else ""
        say(f"  {tally.cut_off} of those cut off by a token limit{invalid}")
        say("    To ask again for just those, add --retry-cut-off TOKENS.")
    lines = sorted(tally.first_failures, key=lambda line: line.number)
    list_failures(tally.failed, [f"Line {line.number}: {line.message}" for line in lines])
    if tally.done < tally.lines:
        say(f"Interrupted. {RESUME}")
