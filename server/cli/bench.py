"""The `formwork bench` command: its flags and its printed report."""

import asyncio
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from formwork.server.cli.flags import json_object
from formwork.server.cli.terminal import give_up, progress, say

if TYPE_CHECKING:
    from formwork.server.bench.report import Report

_BUILTIN_COUNT = 32


def bench(
    url: Annotated[str, Argument(help="The server's address, such as http://127.0.0.1:8000.")],
    workload: Annotated[
        Path | None,
        Argument(
            help="JSON Lines of `messages`, with an optional `schema` and `expected` record.",
            show_default="built-in hotel bookings",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    concurrency: Annotated[int, Option(min=1, help="Requests in flight at once.")] = 1,
    count: Annotated[
        int | None,
        Option(min=1, help="Send only this many.", show_default=f"all, or {_BUILTIN_COUNT} built-in ones"),
    ] = None,
    skip: Annotated[int, Option(min=0, help="Leave out this many first: a server caches what it saw.")] = 0,
    model: Annotated[
        str | None, Option(help="The model to ask for.", show_default="the first listed")
    ] = None,
    api_key: Annotated[str | None, Option(help="Sent as a bearer token.")] = None,
    temperature: Annotated[float, Option(min=0, max=2, help="The sampling temperature.")] = 0,
    stream: Annotated[bool, Option("--stream", help="Stream, and time the first token.")] = False,
    extra: Annotated[str, Option(metavar="JSON", help="An object to merge into every request.")] = "{}",
    as_json: Annotated[
        bool, Option("--json", envvar="FORMWORK_JSON", help="Print one line of JSON.")
    ] = False,
) -> None:
    """Measure any OpenAI-compatible server: valid documents a second, latency and accuracy."""
    from formwork.server.bench.builtin import builtin_workload
    from formwork.server.bench.client import BenchOptions, measure
    from formwork.server.bench.workload import BenchError, load_workload

    options = BenchOptions(
        concurrency, model, api_key, temperature, stream, extra=json_object(extra, "--extra")
    )

    try:
        cases = load_workload(workload) if workload else builtin_workload(skip + (count or _BUILTIN_COUNT))
        if not (chosen := cases[skip:][:count]):
            give_up(f"--skip {skip} leaves none of the {len(cases)} requests")
        with progress(len(chosen)) as advance:
            report = asyncio.run(measure(url, chosen, options, on_reply=advance))
    except (BenchError, OSError) as error:
        give_up(error)

    if as_json:
        say(json.dumps(dataclasses.asdict(report)))
    else:
        for label, value in _rows(report):
            say(f"{label:<26}{value}")


def _rows(report: "Report") -> Iterator[tuple[str, str]]:
    yield "Model", report.model
    yield "Requests", f"{report.requests} in {report.seconds:.1f} s, {report.concurrency} at a time"
    yield "Valid", f"{report.valid} ({report.validity:.1%})"
    for label, figure, form in (
        ("Valid documents a second", report.docs_per_s, ".2f"),
        ("Field accuracy", report.field_accuracy, ".1%"),
        ("F1", report.f1, ".2f"),
        ("Tokens a second", report.tokens_per_s, ".1f"),
        ("Tokens a document", report.tokens_per_doc, ".1f"),
        ("Tokens a forward pass", report.tokens_per_pass, ".2f"),
    ):
        if figure is not None:
            yield label, format(figure, form)
    for label, times in (("Latency", report.latency), ("Time to first token", report.first_token)):
        if times is not None:
            yield label, f"p50 {times.p50:.3f} s   p90 {times.p90:.3f} s   p99 {times.p99:.3f} s"
    for reason, count in report.failures.items():
        yield "Not valid", f"{count}: {reason}"
