"""A cluster's life under the command: deploy, serve until a signal, drain and remove."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ProxyStatus

from formwork.server.cluster.application import application
from formwork.server.cluster.connection import connect, live_nodes
from formwork.server.cluster.resources import shortage
from formwork.server.cluster.settings import ClusterSettings
from formwork.server.http.listener import local_url, ready_message
from formwork.server.observability.logs import report

APPLICATION = "formwork"
PROXY_SECONDS = 300
_ADVICE = "The machine may be overloaded or short of memory. See Ray's logs, by default under /tmp/ray."


class ClusterFailed(Exception):
    """The cluster can't start or go on. The message is for the user."""


def run(settings: ClusterSettings, on_listening: Callable[[], None]) -> None:
    with suppress(KeyboardInterrupt), ExitStack() as connection:
        try:
            connection.enter_context(connect(settings.address))
        # Ray gives up on a slow node with a bare Exception.
        except Exception as error:
            doing = f"can't join Ray at {settings.address}" if settings.address else "Ray did not start"
            raise ClusterFailed(f"{doing}. {_last_line(error)}") from error
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        _check_room(settings)
        try:
            _start_proxy(settings)
            on_listening()
            _serve(settings)
        except (RayActorError, TimeoutError) as error:
            raise ClusterFailed(f"a process of Ray Serve died or did not answer. {_ADVICE}") from error
        except (RayError, RayServeException) as error:
            raise ClusterFailed(f"Ray Serve did not start. {_last_line(error)}") from error
        finally:
            # Where Serve itself is dead, there is nothing to remove.
            with suppress(RayActorError):
                _remove()


def _check_room(settings: ClusterSettings) -> None:
    if problem := shortage(settings, live_nodes()):
        if not settings.address:
            raise ClusterFailed(f"{problem} Try --replicas, --cpus-per-replica or --gpus-per-replica.")
        report(f"{problem} Waiting for more nodes.")


def _start_proxy(settings: ClusterSettings) -> None:
    """Starts Serve's HTTP proxy, and waits for its retries.

    Serve kills a proxy that takes 15 seconds to start, and gives each next one longer. `serve.start` waits
    only for the first, and raises when that is killed.
    """
    try:
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": settings.host, "port": settings.port},
            logging_config={"log_level": "WARNING", "enable_access_log": False},
        )
    except (RayActorError, TimeoutError):
        report("Ray Serve is slow to start. Waiting for it.")
        deadline = time.monotonic() + PROXY_SECONDS
        while ProxyStatus.HEALTHY not in serve.status().proxies.values():
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def _serve(settings: ClusterSettings) -> None:
    try:
        serve.run(application(settings), name=APPLICATION)
    except RuntimeError as error:
        deployments = serve.status().applications[APPLICATION].deployments.values()
        causes = [each.message for each in deployments if "Traceback" in each.message]
        cause = _last_line(causes[0]) if causes else f"{error} {_ADVICE}"
        raise ClusterFailed(f"the replicas did not start. {cause}") from error
    report(ready_message(local_url(settings.host, settings.port), settings))
    while True:
        signal.pause()


def _last_line(problem: Exception | str) -> str:
    """Returns the last line of one of Ray's error messages, which names the cause."""
    return str(problem).strip().rpartition("\n")[2]


def _remove() -> None:
    # Serve stops waiting after a minute, and the drain may be given longer.
    while APPLICATION in serve.status().applications:
        with suppress(TimeoutError):
            serve.delete(APPLICATION)
    # On a shared cluster, Serve may be running other people's applications.
    if not serve.status().applications:
        serve.shutdown()
