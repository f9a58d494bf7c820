"""The `formwork cluster` command, which serves a model from several replicas."""

import os
import socket
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from formwork.server.cli.flags import with_settings
from formwork.server.cluster.settings import ClusterSettings


@with_settings(ClusterSettings, argument="model")
def cluster(settings: ClusterSettings) -> None:
    """Serve a model from several replicas, on Ray Serve."""
    from formwork.server.cli.loading import fail
    from formwork.server.observability.logs import report

    if not find_spec("ray"):
        fail('this command needs the cluster extra. In the checkout, run: pip install ".[cluster]"')
    # Otherwise Ray drops one replica's log lines where they resemble another's.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    with ExitStack() as reservation:
        if not settings.address:
            reservation.enter_context(_reserve(settings.host, settings.port))
        report("Joining Ray" if settings.address else "Starting Ray")
        from formwork.server.cluster.running import ClusterFailed, run

        try:
            run(with_absolute_paths(settings), on_listening=reservation.close)
        except ClusterFailed as error:
            fail(str(error))


def _reserve(host: str, port: int) -> socket.socket:
    """Binds the cluster's port to reserve it, or exits with the reason. Close it once Serve's proxy listens.

    Left free, the port could go to one of Ray's own sockets, or to a second cluster, whose proxy would then
    share it with ours. Only a socket with SO_REUSEPORT, as the proxy's is, can join this one.
    """
    from formwork.server.http.listener import bind

    reservation = bind(host, port)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    os.environ["SERVE_SOCKET_REUSE_PORT_ENABLED"] = "1"
    return reservation


def with_absolute_paths(settings: ClusterSettings) -> ClusterSettings:
    """Makes the local paths in a cluster's settings absolute, since replicas run in another folder."""

    def absolute(name: str) -> str:
        return str(Path(name).absolute()) if Path(name).exists() else name

    paths = {
        "model": absolute(settings.model),
        "chat_template": settings.chat_template and absolute(settings.chat_template),
        "lora": [f"{name}={absolute(path)}" for name, path in settings.adapters.items()],
    }
    return settings.model_copy(update=paths)
