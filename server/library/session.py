"""An engine on a thread and an event loop of its own, so that it needs nothing of the caller's."""

import asyncio
import gc
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any, TypeVar

from formwork.engine.opening import open_engine
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.settings import EngineSettings

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront
    from formwork.server.service import Service

Result = TypeVar("Result")

_CLOSED = "The model has been closed."


class Session:
    """Runs an engine on a thread of its own.

    The coroutines are for `submit`. The other methods are for any thread but the engine's.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.context = 0
        """The model's context length in tokens, once the session has started."""
        self.vision = False
        self.max_running = settings.max_running
        self._lock = threading.RLock()
        self._closed = False
        self._service: Service | None = None
        self._thread: threading.Thread | None = None
        self._stop = asyncio.Event()

    @property
    def started(self) -> bool:
        return self._service is not None

    def start(self) -> None:
        """Loads the model, unless that is done."""
        with self._lock:
            if self._closed:
                raise RuntimeError(_CLOSED)
            if self.started:
                return
            engine = open_engine(self.settings.engine_options())
            self.context, self.vision = engine.max_length, engine.vision is not None
            self.max_running = engine.options.max_running
            ready: Future[None] = Future()
            self._thread = threading.Thread(
                target=asyncio.run, args=(self._serve(engine, ready),), name="formwork-engine", daemon=True
            )
            self._thread.start()
            # A daemon thread that is still freeing tensors as Python ends would abort the process.
            # `atexit` is too late: by then the thread pools have shut down under a running step.
            threading._register_atexit(self._stop_and_wait)  # type: ignore[attr-defined]
            ready.result()

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        with self._lock:
            if self._closed:
                work.close()
                raise RuntimeError(_CLOSED)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def stop(self) -> None:
        """Fails the requests that are running, and ends the engine's threads and processes in a moment."""
        with self._lock:
            if self.started and not self._closed:
                self._loop.call_soon_threadsafe(self._stop.set)
            self._closed = True

    def close(self) -> None:
        """Stops the session's engine, and waits until its memory is freed."""
        self._stop_and_wait()
        if self._thread is None:
            return
        import torch

        # The engine's parts refer to each other.
        gc.collect()
        torch.cuda.empty_cache()

    async def answer(self, route: str, body: bytes) -> Json:
        try:
            return await self._running().answer(route, body)
        except ApiError as error:
            # A client of the server is sent to the log for the cause. This caller can have it.
            if error.code == "internal_error":
                raise error from error.__context__
            raise

    async def stream(self, route: str, body: bytes, emit: Callable[[Json], object]) -> None:
        async with (
            self._running().generation(route, body) as generation,
            aclosing(generation.streamed()) as batches,
        ):
            async for events in batches:
                for event in events:
                    if error := event.get("error"):
                        status = 500 if error["type"] == "server_error" else 422
                        raise ApiError(error["message"], error["param"], status=status, code=error["code"])
                    emit(event)

    def _stop_and_wait(self) -> None:
        self.stop()
        if self._thread:
            self._thread.join()

    def _running(self) -> "Service":
        if self._service is None:
            raise RuntimeError(_CLOSED)
        return self._service

    async def _serve(self, engine: "EngineFront", ready: Future[None]) -> None:
        from formwork.server.service import Service

        self._loop = asyncio.get_running_loop()
        try:
            with closing(Service(engine, self.settings.name, thinking=self.settings.thinking)) as service:
                async with engine:
                    self._service = service
                    ready.set_result(None)
                    await self._stop.wait()
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)
        finally:
            self._service = None
