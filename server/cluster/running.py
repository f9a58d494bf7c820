"""A cluster's life under the command: deploy, serve until a signal, drain and remove."""

import signal
from contextlib import suppress

from ray import serve

from formwork.server.cli.loading import fail, report
from formwork.server.cluster.application import application
from formwork.server.cluster.connection import connect, live_nodes
from formwork.server.cluster.resources import shortage
from formwork.server.cluster.settings import ClusterSettings
from formwork.server.http.listener import local_url, ready_message

APPLICATION = "formwork"


def run(settings: ClusterSettings) -> None:
    with suppress(KeyboardInterrupt), connect(settings.address):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if problem := shortage(settings, live_nodes()):
            if not settings.address:
                fail(f"{problem} Try --replicas, --cpus-per-replica or --gpus-per-replica.")
            report(f"{problem} Waiting for more nodes.")
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": settings.host, "port": settings.port},
            logging_config={"log_level": "WARNING", "enable_access_log": False},
        )
        try:
            _serve(settings)
        finally:
            _remove()


def _serve(settings: ClusterSettings) -> None:
    try:
        serve.run(application(settings), name=APPLICATION)
    except RuntimeError as error:
        deployments = serve.status().applications[APPLICATION].deployments.values()
        # A failed deployment's message ends with its traceback, whose last line names the cause.
        causes = [
            each.message.strip().splitlines()[-1] for each in deployments if "Traceback" in each.message
        ]
        fail(f"the replicas did not start. {causes[0] if causes else error}")
    report(ready_message(local_url(settings.host, settings.port), settings))
    while True:
        signal.pause()


def _remove() -> None:
    # Serve stops waiting after a minute, and the drain may be given longer.
    while APPLICATION in serve.status().applications:
        with suppress(TimeoutError):
            serve.delete(APPLICATION)
    # On a shared cluster, Serve may be running other people's applications.
    if not serve.status().applications:
        serve.shutdown()
