"""The `formwork read` command, which prints the text that a model gets from a document."""

import asyncio
import sys
from collections.abc import Iterable
from contextlib import closing
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from formwork.server.cli.terminal import FOUND_FAULTS, give_up, printable, say
from formwork.server.documents.content import DocumentError
from formwork.server.documents.options import ReadOptions
from formwork.server.documents.reader import Reader
from formwork.server.extraction.records import ExtractionError

if TYPE_CHECKING:
    from formwork.server.extraction.documents import Document


def read(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Files, folders and globs, as `extract` takes them.")
    ],
    column: Annotated[
        list[str] | None, Option(metavar="NAME", help="A table's column of text.", show_default="text")
    ] = None,
    password: Annotated[str | None, Option(metavar="TEXT", help="Opens encrypted PDFs.")] = None,
) -> None:
    """Print the text that a model would get from each document. No model is loaded.

    Whatever can't be read is named on stderr.

    Exit status: 0 if everything was read, and not 0 otherwise.
    """
    from formwork.server.extraction.documents import InputColumns, find_documents

    try:
        documents = find_documents(inputs, InputColumns(column or ["text"]))
        if not (first := list(islice(documents, 2))):
            give_up(f"there are no documents in {', '.join(inputs)}")
        is_whole = asyncio.run(_print(chain(first, documents), len(first) > 1, ReadOptions(password)))
    except ExtractionError as error:
        give_up(error)
    if not is_whole:
        raise typer.Exit(FOUND_FAULTS)


async def _print(documents: Iterable["Document"], with_names: bool, options: ReadOptions) -> bool:
    """Prints each document's text, and returns whether all of them could be read in full."""
    is_whole = True
    with closing(Reader(processes=1)) as reader:
        for document in documents:
            try:
                content = await document.read(reader, options)
            except DocumentError as error:
                missing = [str(error)]
            else:
                missing, text = content.missing, content.text.removesuffix("\n")
                if with_names:
                    say(f"==> {document.id} <==")
                # A file or a pipe gets the exact text, so that a span's offsets hold in it.
                shown = printable(text, also="\n\t") if sys.stdout.isatty() else text
                typer.echo(shown + "\n" * with_names, color=True)
            for sentence in missing:
                say(f"{document.id}: {sentence}", err=True)
            is_whole &= not missing
    return is_whole
