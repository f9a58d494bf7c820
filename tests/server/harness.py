"""A real server on a real socket, over any engine."""

import threading
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from formwork.server.http.listener import Server, bind, local_url
from formwork.server.settings import Settings
from tests.waiting import wait_until


class Served:
    def __init__(self, server, engine, address):
        self.engine = engine
        self.address = address
        self.url = local_url(*address)
        self.http = httpx.Client(base_url=self.url, timeout=60)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self._server = server

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        (value,) = [s.value for s in samples if s.name == f"formwork_{name}" and s.labels == labels]
        return value

    def stop(self):
        """Stops the server, as SIGTERM does."""
        self._server.should_exit = True


@contextmanager
def serving(engine, **settings):
    """Serves an engine on a thread for the block. The engine must not have been started."""
    server = Server(engine, Settings(**{"model": engine.options.model, "shutdown_seconds": 0} | settings))
    with bind("127.0.0.1", 0) as listener:
        served = Served(server, engine, listener.getsockname())
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            with served.http, served.client:
                yield served
        finally:
            served.stop()
            thread.join(30)
