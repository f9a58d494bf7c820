"""One engine, with the routes of a single server, as a Ray Serve replica."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing

from prometheus_client import Metric
from ray import serve
from starlette.types import Message

from formwork.engine.opening import open_engine
from formwork.server.cluster.connection import keep_replica_on_loopback
from formwork.server.cluster.relay import Relayed, play
from formwork.server.heap import freeze_heap
from formwork.server.manifest import checked_manifests
from formwork.server.observability.logs import configure_logging, report
from formwork.server.settings import Settings

REPLICA_HEADER = b"x-formwork-replica"


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        self._resources = AsyncExitStack()
        # Here, so that only replicas import torch.
        from formwork.server.http.app import create_app

        keep_replica_on_loopback()
        configure_logging(settings)
        self._name = serve.get_replica_context().replica_id.unique_id
        # The settings were checked on the driver, whose copy of a tuned folder may be another.
        await asyncio.to_thread(checked_manifests, settings.adapters.values())
        self._engine = await asyncio.to_thread(open_engine, settings.engine_options(), report)
        freeze_heap()
        self._app = create_app(self._engine, settings, instance=self._name)
        await self._resources.enter_async_context(self._engine)

    async def respond(self, request: Relayed) -> AsyncIterator[list[Message]]:
        async with aclosing(play(self._app, request)) as batches:
            async for messages in batches:
                if messages[0]["type"] == "http.response.start":
                    messages[0]["headers"] = [*messages[0]["headers"], (REPLICA_HEADER, self._name.encode())]
                yield messages

    async def metrics(self) -> tuple[str, list[Metric]]:
        return self._name, list(self._app.state.service.metrics.registry.collect())

    async def check_health(self) -> None:
        """Raises if the replica's engine can't serve, so that Ray Serve replaces the replica."""
        if obstacle := self._engine.obstacle:
            raise RuntimeError(obstacle)

    async def __del__(self) -> None:
        """Shuts the replica's engine down. Ray Serve awaits this once the replica's requests have ended."""
        await self._resources.aclose()
