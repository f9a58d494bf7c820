"""Runs the inference service in the benchmark's own process, to read its internal state."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from formwork.engine.opening import open_engine
from formwork.engine.options import EngineOptions
from formwork.server.service import Service


@asynccontextmanager
async def service_for(model: str) -> AsyncIterator[Service]:
    engine = open_engine(EngineOptions(model=model))
    with closing(Service(engine, model)) as service:
        async with engine:
            yield service
