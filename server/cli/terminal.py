"""Terminal output that the file commands share: messages, progress and exit statuses."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer
from tqdm import tqdm

FOUND_FAULTS = 1
COULD_NOT_RUN = 2
INTERRUPTED = 130
RESUME = "Run the same command again to go on."
_LOG_SECONDS = 30
_FAILURE_CHARACTERS = 400


def say(line: str, *, err: bool = False) -> None:
    typer.echo(printable(line), err=err)


def printable(text: str, also: str = "") -> str:
    """Escapes the control characters in a text from a file or a server, so that it is safe to print."""
    return "".join(char if char.isprintable() or char in also else ascii(char)[1:-1] for char in text)


def list_failures(count: int, first: list[str]) -> None:
    if count:
        say(f"  {count} failed" + (", among them:" if count > len(first) else ":"))
    for failure in first:
        say(f"    {failure[:_FAILURE_CHARACTERS]}")


def give_up(error: Exception | str) -> NoReturn:
    first, *rest = str(error).split("\n")
    say(f"formwork: {first}", err=True)
    for line in rest:
        say(f"  {line}", err=True)
    raise typer.Exit(COULD_NOT_RUN)


@contextmanager
def progress(total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Shows progress on stderr, as a bar or as occasional lines. Yields a function to call for each item."""
    logged = time.monotonic()

    def advance() -> None:
        nonlocal done, logged
        done += 1
        bar.update()
        if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            say(f"{done} of {total} done", err=True)

    # `disable=None` draws the bar only in a terminal.
    with tqdm(total=total, initial=done, mininterval=0.5, leave=False, disable=None) as bar:
        yield advance
