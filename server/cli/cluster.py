"""`formwork cluster`."""

import os
from importlib.util import find_spec
from pathlib import Path

from formwork.server.cli.flags import with_settings
from formwork.server.cluster.settings import ClusterSettings


@with_settings(ClusterSettings, argument="model")
def cluster(settings: ClusterSettings) -> None:
    """Serve a model from several replicas, on Ray Serve."""
    from formwork.server.cli.loading import fail, report
    from formwork.server.http.listener import bind

    if not find_spec("ray"):
        fail('this command needs the cluster extra. In the checkout, run: pip install ".[cluster]"')
    if not settings.address:
        bind(settings.host, settings.port).close()
    # Replicas run in another folder.
    if Path(settings.model).is_dir():
        settings.model = str(Path(settings.model).absolute())
    # Otherwise Ray drops one replica's log lines where they resemble another's.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    report("Joining Ray" if settings.address else "Starting Ray")
    from formwork.server.cluster.running import run

    run(settings)
