"""The `formwork check` command, which checks a schema and documents with no model."""

import json
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from formwork.grammar.constraints import JsonSchema
from formwork.grammar.errors import GrammarError
from formwork.server.cli.terminal import FOUND_FAULTS, give_up, say
from formwork.server.errors import placed
from formwork.server.extraction.schema import unwrap_schema
from formwork.server.jsontext import NotJson, decode, parse

if TYPE_CHECKING:
    from formwork.grammar.json.grammar import SchemaGrammar


def check(
    schema: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A JSON Schema.")],
    documents: Annotated[
        list[Path] | None,
        typer.Argument(
            exists=True, dir_okay=False, help="JSON documents that a model should be able to write."
        ),
    ] = None,
    strict: Annotated[
        bool,
        typer.Option("--strict", envvar="FORMWORK_STRICT", help="Close objects, as `strict: true` does."),
    ] = False,
) -> None:
    """Say whether a schema is accepted, what is checked on close, and where a document leaves it.

    It needs no model. Exit status: 0 if all are accepted, 1 if any is not, 2 if a file can't be opened.
    """
    from formwork.grammar.backends.bytes import byte_vocabulary
    from formwork.grammar.compiler import Compiler

    try:
        with closing(Compiler(byte_vocabulary(), backends="llguidance")) as compiler:
            try:
                grammar = cast("SchemaGrammar", compiler.compile_now(_read_schema(schema, strict)))
            except (NotJson, GrammarError) as error:
                say(f"{schema}: refused: {_reason(error)}")
                raise typer.Exit(FOUND_FAULTS) from None
            say(f"{schema}: accepted")
            for pointer in grammar.checked_on_close:
                say(f"  checked on close: {pointer}")
            accepted = [_check_document(path, grammar) for path in documents or []]
    except OSError as error:
        give_up(error)
    if not all(accepted):
        raise typer.Exit(FOUND_FAULTS)


def _read_schema(path: Path, strict: bool) -> JsonSchema:
    text = decode(path.read_bytes())
    given = parse(text)
    schema, is_strict = unwrap_schema(given)
    return JsonSchema(text if schema is given else json.dumps(schema), strict or is_strict)


def _check_document(path: Path, grammar: "SchemaGrammar") -> bool:
    from formwork.server.cli.rejections import find_rejection

    try:
        rejection = find_rejection(grammar, decode(path.read_bytes()))
    except (NotJson, GrammarError) as error:
        say(f"{path}: rejected: {_reason(error)}")
        return False
    if rejection is None:
        say(f"{path}: accepted")
        return True
    say(f"{path}:{rejection.line}:{rejection.column}: rejected at {rejection.ahead or 'its end'}")
    say(f"  {rejection.reason}")
    return False


def _reason(error: NotJson | GrammarError) -> str:
    return placed(error) if isinstance(error, GrammarError) else f"it is {error}"
