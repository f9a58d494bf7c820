"""Starts the engine's process, and gives the server a client for it."""

import asyncio
import logging
import signal
import socket
import subprocess
import time
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import astuple
from itertools import count
from operator import add
from typing import Any, Self

from formwork.engine.errors import ModelRefused, Unavailable
from formwork.engine.front import STALL_SECONDS, ImageSource
from formwork.engine.images import PromptImages
from formwork.engine.options import EngineOptions
from formwork.engine.output.stream import Stream
from formwork.engine.process import messages, worker
from formwork.engine.process.channel import Channel
from formwork.engine.request import Request
from formwork.engine.stats import Load, Totals
from formwork.grammar.backends.stats import CompilerStats
from formwork.grammar.compiler import Compiler
from formwork.grammar.interpreter import start_process

logger = logging.getLogger(__name__)


class EngineClient:
    """An `EngineFront` for an engine in another process. Making one blocks until the model is loaded."""

    def __init__(
        self,
        options: EngineOptions,
        progress: Callable[[str], None] = lambda _: None,
        loader: messages.Loader | None = None,
    ) -> None:
        self._process, self._channel = _spawn()
        self._stop = weakref.finalize(self, _stop, self._process)
        try:
            loaded = self._load(messages.Start(options, loader, logger.getEffectiveLevel()), progress)
        except BaseException:
            self._channel.close()
            self._stop()
            raise
        self.tokenizer, self.vocabulary, self.options, self.generation_config, self.max_length, _ = loaded
        self.fingerprint = ""
        self.vision = self if loaded.takes_images else None
        self.pid = self._process.pid
        self.compiler = Compiler(self.vocabulary)
        """A grammar compiler in the server's process, so that its work takes no time from the engine."""
        self._status = messages.Status(None, Totals(), Load(0, 0, 0.0), CompilerStats())
        self._heard = time.monotonic()
        self._refusal: str | None = "The engine has not started."
        self._numbers = count()
        self._replies: dict[int, asyncio.Future[messages.Reply]] = {}
        self._streams: dict[int, Stream] = {}

    async def __aenter__(self) -> Self:
        self._listening = asyncio.create_task(self._listen(await self._channel.attach()))
        self._refusal, self._heard = None, time.monotonic()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._listening.cancel()
        self._halt("The server has shut down.")
        self.compiler.close()
        await asyncio.sleep(0)  # The socket closes, at which the process winds down.
        # Not on a thread, since none can start once the interpreter is exiting.
        self._stop()

    @property
    def obstacle(self) -> str | None:
        is_silent = time.monotonic() - self._heard > STALL_SECONDS
        silence = f"The engine's process has been silent for over {STALL_SECONDS} seconds."
        return self._refusal or self._status.obstacle or (silence if is_silent else None)

    @property
    def healthy(self) -> bool:
        return self.obstacle is None

    @property
    def totals(self) -> Totals:
        return self._status.totals

    @property
    def grammar_stats(self) -> CompilerStats:
        return CompilerStats(*map(add, astuple(self._status.grammar_stats), astuple(self.compiler.stats)))

    def load(self) -> Load:
        return self._status.load

    async def submit(self, request: Request) -> Stream:
        self._check_health()
        number = next(self._numbers)
        stream = self._streams[number] = Stream(request.choices, lambda _: self._close(number))
        await self._call(number, messages.Submit(request))
        return stream

    async def encode(
        self, prompt: list[int], images: Sequence[ImageSource], cache_salt: str = ""
    ) -> tuple[list[int], PromptImages]:
        self._check_health()
        held = messages.HeldImages((), number=next(self._numbers))
        expanded = await self._call(held.number, messages.Encode(prompt, images, cache_salt))
        weakref.finalize(held, _call_soon, asyncio.get_running_loop(), self._close, held.number)
        return expanded, held

    async def drain(self, seconds: float) -> None:
        self._refusal = self._refusal or "The server is shutting down."
        if not self._listening.done():
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(seconds + worker.EXIT_SECONDS):
                    await self._call(next(self._numbers), messages.Drain(seconds))

    def _load(self, start: messages.Start, progress: Callable[[str], None]) -> messages.Loaded:
        if start.options.trust_remote_code:
            from transformers.dynamic_module_utils import init_hf_modules

            init_hf_modules()  # The tokenizer's class may be among them.
        self._channel.send(start)
        try:
            while not isinstance(message := self._channel.receive(), messages.Loaded):
                if isinstance(message, messages.Failure):
                    raise message.error()
                if isinstance(message, messages.Progress):
                    progress(message.message)
                else:
                    self._handle(message)
        except EOFError:
            raise ModelRefused(
                f"The engine's process {_fate(self._stop())} while it loaded the model."
            ) from None
        return message

    def _check_health(self) -> None:
        if obstacle := self.obstacle:
            raise Unavailable(obstacle)

    async def _call(self, number: int, work: messages.Submit | messages.Encode | messages.Drain) -> Any:
        """Sends a call to the engine's process and awaits its reply.

        A call that fails or is cancelled is closed.
        """
        self._replies[number] = future = asyncio.get_running_loop().create_future()
        try:
            self._channel.send(messages.Call(number, work))
            reply = await future
            if reply.failure:
                raise reply.failure.error()
            return reply.result
        except BaseException:
            self._close(number)
            raise
        finally:
            del self._replies[number]

    def _close(self, number: int) -> None:
        self._streams.pop(number, None)
        self._channel.send(messages.Close(number))

    async def _listen(self, incoming: AsyncIterator[Any]) -> None:
        try:
            async for message in incoming:
                self._handle(message)
        except Exception:
            logger.exception("The engine's process sent what could not be read")
        # Nothing more may be admitted while the process is reaped, which takes a moment if it held a GPU.
        self._refusal = "The engine died. The server's log has the cause."
        self._channel.close()
        fate = _fate(await asyncio.to_thread(self._stop))
        logger.error("The engine's process %s", fate)
        self._halt(f"The engine died: its process {fate}.")

    def _handle(self, message: messages.Items | messages.Status | messages.Reply | messages.Log) -> None:
        if isinstance(message, messages.Items):
            for number, item in message.items:
                if stream := self._streams.get(number):
                    stream.put(messages.unpack_item(item))
        elif isinstance(message, messages.Status):
            self._status, self._heard = message, time.monotonic()
        elif isinstance(message, messages.Reply):
            if (future := self._replies.get(message.number)) and not future.done():
                future.set_result(message)
        else:
            logging.getLogger(message.record["name"]).handle(logging.makeLogRecord(message.record))

    def _halt(self, reason: str) -> None:
        self._refusal = reason
        self._status = self._status._replace(load=Load(0, 0, 0.0))
        self._channel.close()
        for number in self._replies:
            self._handle(messages.Reply(number, failure=messages.Failure.of(Unavailable(reason))))
        for stream in self._streams.values():
            stream.put(Unavailable(reason))


def _spawn() -> tuple[subprocess.Popen[bytes], Channel]:
    ours, theirs = socket.socketpair()
    with theirs:
        descriptor = theirs.fileno()
        process = start_process(worker.main, descriptor, stdin=subprocess.PIPE, pass_fds=[descriptor])
    return process, Channel(ours)


def _stop(process: subprocess.Popen[bytes]) -> int:
    """Ends the engine's process, and returns its exit status."""
    assert process.stdin
    process.stdin.close()
    try:
        return process.wait(worker.EXIT_SECONDS + 1)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


def _fate(status: int | None) -> str:
    if status is not None and status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"ended with status {status}"


def _call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[int], None], number: int) -> None:
    with suppress(RuntimeError):  # The loop has closed, and the process has gone with it.
        loop.call_soon_threadsafe(callback, number)
