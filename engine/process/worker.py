"""The engine's process: it loads the model, and answers its client's calls until the client has gone."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from formwork.engine.events import Event
from formwork.engine.images import PromptImages
from formwork.engine.output.stream import Stream
from formwork.engine.process import messages
from formwork.engine.process.channel import Channel

if TYPE_CHECKING:
    from formwork.engine.engine import Engine

STATUS_SECONDS = 0.25
EXIT_SECONDS = 5
"""The most seconds that the engine's process may outlive the server's."""
COLLECTOR_THRESHOLD = 50_000
"""The garbage collector's threshold in the engine's process, above what one large step allocates."""


def main(descriptor: int) -> None:
    # The client decides when to stop, so that a signal to the whole service still lets requests drain.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)
    loaded = threading.Event()
    threading.Thread(target=_exit_with_client, args=(loaded,), daemon=True).start()
    os.set_inheritable(descriptor, False)
    channel, sending = Channel(socket.socket(fileno=descriptor)), threading.Lock()

    def send(message: object) -> None:
        with sending:
            channel.send(message)

    logs = _LogForwarder(send)
    try:
        engine = _load(channel.receive(), logs, send)
    except Exception as error:
        send(messages.Failure.of(error))
        return
    loaded.set()
    gc.collect()
    gc.freeze()
    gc.set_threshold(COLLECTOR_THRESHOLD)
    asyncio.run(_Worker(engine, channel).serve(logs))
    gc.unfreeze()  # Or native bindings report leaks at exit.


def _load(start: messages.Start, logs: logging.Handler, send: Callable[[object], None]) -> "Engine":
    logging.basicConfig(handlers=[logs], force=True)
    logging.getLogger("formwork").setLevel(start.log_level)
    loader = start.loader
    if loader is None:
        from formwork.engine.loading import load_engine as loader
    assert loader
    engine = loader(start.options, lambda message: send(messages.Progress(message)))
    facts = engine.tokenizer, engine.vocabulary, engine.options, engine.generation_config, engine.max_length
    send(messages.Loaded(*facts, takes_images=engine.vision is not None))
    return engine


def _exit_with_client(loaded: threading.Event) -> None:
    """Ends the engine's process when the server's has gone.

    Nothing is written to our input. It ends when the server does, however that comes about.
    """
    os.read(sys.stdin.fileno(), 1)
    time.sleep(EXIT_SECONDS if loaded.is_set() else 0)
    os._exit(1)


class _LogForwarder(logging.Handler):
    """Forwards the engine process's log records to its client, which formats and writes them."""

    def __init__(self, send: Callable[[object], Any]) -> None:
        super().__init__()
        self.send = send

    def emit(self, record: logging.LogRecord) -> None:
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
        fields = {name: getattr(record, name) for name in ("name", "levelno", "levelname", "created")}
        with suppress(RuntimeError):  # The loop has closed, since the client has gone.
            self.send(messages.Log(fields | {"msg": record.getMessage(), "exc_text": trace}))


class _Worker:
    def __init__(self, engine: "Engine", channel: Channel) -> None:
        self._engine = engine
        self._channel = channel
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._streams: dict[int, Stream] = {}
        self._images: dict[int, PromptImages] = {}
        self._items: list[tuple[int, messages.PackedItem]] = []

    async def serve(self, logs: _LogForwarder) -> None:
        logs.send = partial(asyncio.get_running_loop().call_soon_threadsafe, self._channel.send)
        incoming = await self._channel.attach()
        async with self._engine:
            reporting = asyncio.create_task(self._report())
            async for message in incoming:
                if isinstance(message, messages.Close):
                    self._close(message.number)
                else:
                    self._begin(*message)
            reporting.cancel()
        self._channel.close()

    def _begin(self, number: int, work: messages.Submit | messages.Encode | messages.Drain) -> None:
        # At once, since the next message may close the call that holds the images.
        if isinstance(work, messages.Submit) and isinstance(held := work.request.images, messages.HeldImages):
            work = messages.Submit(replace(work.request, images=self._images[held.number]))
        self._tasks[number] = asyncio.create_task(self._answer(number, work))

    async def _answer(self, number: int, work: messages.Submit | messages.Encode | messages.Drain) -> None:
        engine, result = self._engine, None
        try:
            if isinstance(work, messages.Submit):
                self._streams[number] = await engine.submit(work.request)
                self._streams[number].divert(partial(self._post, number))
            elif isinstance(work, messages.Encode):
                assert engine.vision
                result, self._images[number] = await engine.vision.encode(*work)
            else:
                await engine.drain(work.seconds)
        except Exception as error:
            self._flush(messages.Reply(number, failure=messages.Failure.of(error)))
        else:
            self._flush(messages.Reply(number, result))

    def _close(self, number: int) -> None:
        if task := self._tasks.pop(number, None):
            task.cancel()
        self._images.pop(number, None)
        if stream := self._streams.pop(number, None):
            stream.close()

    def _post(self, number: int, item: Event | Exception) -> None:
        """Queues an event for the client.

        A step's events travel together, as soon as the step frees the loop.
        """
        if not self._items:
            asyncio.get_running_loop().call_soon(self._flush)
        self._items.append((number, messages.pack_item(item)))

    def _flush(self, *replies: messages.Reply) -> None:
        engine, items, self._items = self._engine, self._items, []
        status = messages.Status(engine.obstacle, engine.totals, engine.load(), engine.grammar_stats)
        self._channel.send(status, messages.Items(items), *replies)

    async def _report(self) -> None:
        while True:
            self._flush()
            await asyncio.sleep(STATUS_SECONDS)
