"""The `formwork serve` command, which starts the HTTP server."""

from formwork.server.cli.flags import with_settings
from formwork.server.heap import importing
from formwork.server.settings import Settings


@with_settings(Settings, argument="model")
def serve(settings: Settings) -> None:
    """Serve a model over the OpenAI API."""
    with importing():
        from formwork.server.cli.loading import load
        from formwork.server.http.listener import Server, bind
        from formwork.server.observability.logs import configure_logging

    configure_logging(settings)
    # Before the model, so that a busy port is reported at once.
    with bind(settings.host, settings.port) as listener:
        Server(load(settings), settings).run([listener])
