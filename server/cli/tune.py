"""The `formwork tune` command: its flags and its printed report."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from formwork.engine.errors import ModelRefused
from formwork.server.cli.extract import IdColumn, Instructions, Locale, Password, TextColumns
from formwork.server.cli.terminal import INTERRUPTED, RESUME, give_up, progress, say
from formwork.server.extraction.records import ExtractionError

if TYPE_CHECKING:
    from formwork.server.tuning.report import Report

_LINES_SHOWN = 10


def tune(
    examples: Annotated[
        Path, Option(exists=True, dir_okay=False, help="Labelled rows, or an output that you have corrected.")
    ],
    schema: Annotated[str, Option(metavar="FILE|module:Class", help="A JSON Schema, or a Pydantic class.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    inputs: Annotated[
        list[str] | None, Argument(metavar="[INPUT...]", help="The documents that the rows' ids name.")
    ] = None,
    instructions: Instructions = None,
    model: Annotated[str | None, Option(help="The base model.", show_default="the largest that fits")] = None,
    minutes: Annotated[float, Option(help="How long the whole run may take.")] = 15,
    precision: Annotated[float, Option(help="The share of right values among those that skip review.")] = 0.9,
    seed: Annotated[int, Option(help="Picks the held-out rows and the order of training.")] = 0,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    column: TextColumns = None,
    id_column: IdColumn = None,
    locale: Locale = None,
    password: Password = None,
) -> None:
    """Train a small, fast model on labelled rows, which says which of its values need no review.

    Use the result with `extract --tuned DIR` or `serve --lora NAME=DIR`. After an interruption, run the
    same command again.
    """
    from formwork.server.tuning.tune import tune

    bar, advances = ExitStack(), list[Callable[[], None]]()

    def stage(line: str) -> None:
        bar.close()
        say(line, err=True)

    def on_step(step: int, steps: int) -> None:
        if not advances:
            advances.append(bar.enter_context(progress(steps, step - 1)))
        advances[0]()

    try:
        with bar:
            report = tune(
                examples,
                schema,
                output,
                inputs=inputs or (),
                instructions=instructions,
                model=model,
                minutes=minutes,
                precision=precision,
                seed=seed,
                device=device,
                column=column or "text",
                id_column=id_column,
                locale=locale,
                password=password,
                say=stage,
                on_step=on_step,
            )
    except (ExtractionError, ModelRefused) as error:
        give_up(error)
    except KeyboardInterrupt:
        say(f"Interrupted. {RESUME}")
        raise typer.Exit(INTERRUPTED) from None
    _print(report)


def _print(report: "Report") -> None:
    table = report.table()
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        say(
            name.ljust(widths[0])
            + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths[1:], strict=True))
        )
    for title, lines in report.sections().items():
        say("")
        say(title)
        for line in lines[:_LINES_SHOWN]:
            say(f"  {line}")
        if len(lines) > _LINES_SHOWN:
            say(f"  The page has {len(lines) - _LINES_SHOWN} more.")
    say("")
    say(f"The report with its plots is {report.folder / 'report.html'}. To use the result:")
    say(f"  formwork extract INPUT --tuned {report.folder} --output OUT.xlsx")
