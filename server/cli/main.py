"""The `formwork` command. A command imports torch, transformers or Ray only once it runs."""

import typer

from formwork.server.cli.batch import batch
from formwork.server.cli.bench import bench
from formwork.server.cli.check import check
from formwork.server.cli.cluster import cluster
from formwork.server.cli.serve import serve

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
app.command()(check)
app.command(context_settings={"auto_envvar_prefix": "FORMWORK"})(bench)


def main() -> None:
    app()
