"""The `formwork` command. A command imports torch, transformers or Ray only once it runs."""

from typing import Annotated

import typer

from formwork.server.cli.batch import batch
from formwork.server.cli.bench import bench
from formwork.server.cli.check import check
from formwork.server.cli.cluster import cluster
from formwork.server.cli.extract import extract
from formwork.server.cli.read import read
from formwork.server.cli.serve import serve
from formwork.server.cli.tune import tune
from formwork.version import VERSION

app = typer.Typer(
    help="An OpenAI-compatible inference server built for structured output.",
    epilog="A model's or a server's flag is also a variable: --max-running is FORMWORK_MAX_RUNNING.",
    no_args_is_help=True,
    add_completion=False,
    # Rich's table cuts long flags short in 80 columns.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(serve)
app.command()(cluster)
app.command()(batch)
app.command(context_settings={"auto_envvar_prefix": "FORMWORK"})(extract)
app.command(context_settings={"auto_envvar_prefix": "FORMWORK"})(read)
app.command(context_settings={"auto_envvar_prefix": "FORMWORK"})(tune)
app.command()(check)
app.command(context_settings={"auto_envvar_prefix": "FORMWORK"})(bench)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"formwork {VERSION}")
        raise typer.Exit


@app.callback()
def _common_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    app()
