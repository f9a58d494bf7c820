from types import SimpleNamespace

import httpx
import pytest

from benchmarks.launch import MODEL
from benchmarks.soak.run import Soak
from benchmarks.soak.server import soak_server
from tests.operations.tools import scraping

SOAK_REQUESTS = 64


@pytest.fixture(scope="package")
def soaked(tmp_path_factory):
    """A short soak of the real model, watched by Prometheus where that is installed."""
    with soak_server(MODEL) as server:
        soak = Soak(server, seed=0)
        with scraping(server.url, tmp_path_factory.mktemp("prometheus")) as query:
            soak.overload(SOAK_REQUESTS)
            page = httpx.get(f"{server.url}/metrics").text
            yield SimpleNamespace(
                server=server, soak=soak, report=soak.report, metrics_page=page, query=query
            )
