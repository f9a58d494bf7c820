"""What the commands that work on files have in common at the terminal."""

from typing import NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

FOUND_FAULTS = 1
COULD_NOT_RUN = 2
INTERRUPTED = 130


def say(line: str, *, err: bool = False) -> None:
    """A line may quote a file or a server, whose control characters must not reach the terminal."""
    typer.echo("".join(char if char.isprintable() else ascii(char)[1:-1] for char in line), err=err)


def give_up(error: Exception | str) -> NoReturn:
    say(f"formwork: {error}", err=True)
    raise typer.Exit(COULD_NOT_RUN)


def progress_bar() -> Progress:
    """On stderr, and only where that is a terminal."""
    console = Console(stderr=True)
    return Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "left",
        TimeRemainingColumn(),
        console=console,
        refresh_per_second=2,
        transient=True,
        disable=not console.is_terminal,
    )
