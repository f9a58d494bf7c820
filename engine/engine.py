"""The engine: requests in, streams of events out."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from formwork.engine.cache.hashing import BlockHashes
from formwork.engine.cache.manager import Allocation, CacheManager
from formwork.engine.cache.sizing import CacheSizes
from formwork.engine.core.acceptor import Acceptor
from formwork.engine.core.admission import fit_request, room_for_answer
from formwork.engine.core.constraint_state import ConstraintState, start_driver, written_tokens
from formwork.engine.core.scheduler import Scheduler
from formwork.engine.core.sequence import Sequence
from formwork.engine.core.stepper import Stepper
from formwork.engine.errors import Overloaded, Unavailable
from formwork.engine.front import STALL_SECONDS
from formwork.engine.options import EngineOptions
from formwork.engine.output.processor import OutputProcessor
from formwork.engine.output.stream import Stream
from formwork.engine.protocols import Runner, Sampler
from formwork.engine.request import Request
from formwork.engine.speculative.drafter import Drafter
from formwork.engine.stats import Load, Totals
from formwork.engine.values.policies import is_repaired, prepare_tables
from formwork.grammar.backends.stats import CompilerStats
from formwork.grammar.compiler import Compiler
from formwork.grammar.protocols import Grammar
from formwork.grammar.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from formwork.engine.vision.encoder import ImageEncoder

logger = logging.getLogger(__name__)


class Engine:
    """The inference engine, running in this process. It implements `EngineFront`."""

    def __init__(
        self,
        runner: Runner,
        create_sampler: Callable[[], Sampler],
        tokenizer: "PreTrainedTokenizerBase",
        vocabulary: Vocabulary,
        options: EngineOptions,
        vision: "ImageEncoder | None" = None,
        generation_config: Mapping[str, Any] | None = None,
    ) -> None:
        """Builds an engine around a runner. `generation_config` has the checkpoint's sampling defaults."""
        self.vision = vision
        self.generation_config = generation_config or {}
        self.fingerprint = ""
        self.info = runner.info
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.options = options
        self.max_length = min(self.info.max_context, self.info.block_count * self.info.block_size)
        self.compiler = Compiler(vocabulary)
        self.totals = Totals()
        sizes = CacheSizes(
            self.info.block_count, self.info.windows, self.info.recurrent, self.info.idle_limit
        )
        self.cache = CacheManager(sizes, self.info.block_size, self.info.step_tokens)
        self.scheduler = Scheduler(self.info, self.cache, options.max_running, self.totals)
        self._changed = asyncio.Event()
        acceptor = Acceptor(self.scheduler, self.totals, self._changed.set)
        drafter = Drafter(vocabulary, self.cache, self.info.step_tokens)
        self._stepper = Stepper(runner, create_sampler(), self.scheduler, drafter, acceptor, self.totals)
        self._streams: dict[Stream, list[Sequence]] = {}
        self._steps: asyncio.Task[None] | None = None
        self._refusal: str | None = "The engine has not started."
        self._halted = False
        self._has_tables = False
        self._failure: str | None = None
        self._step_started: float | None = None

    async def __aenter__(self) -> Self:
        self._refusal = None
        self._steps = asyncio.create_task(self._run_steps())
        if self._failure:
            self._halt(self._failure)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._halt("The server has shut down.")
        if self._steps:
            await asyncio.wait([self._steps])
        self._stepper.close()
        self.compiler.close()
        if self.vision:
            self.vision.close()

    @property
    def obstacle(self) -> str | None:
        started = self._step_started
        stalled = started is not None and time.monotonic() - started > STALL_SECONDS
        return self._refusal or (
            f"A pass of the model has taken over {STALL_SECONDS} seconds." if stalled else None
        )

    @property
    def healthy(self) -> bool:
        return self.obstacle is None

    @property
    def grammar_stats(self) -> CompilerStats:
        return self.compiler.stats

    def load(self) -> Load:
        compiling = sum(stream.choices for stream, sequences in self._streams.items() if not sequences)
        residency = self.scheduler.residency
        return Load(len(residency.running), len(residency.waiting) + compiling, self.cache.usage)

    async def submit(self, request: Request) -> Stream:
        """Queues a request and returns its stream of events.

        An invalid request raises here, before any event.
        """
        self._check_capacity(request)
        request = replace(
            fit_request(request, self.info, self.vocabulary),
            coalesce=request.coalesce and self.options.coalesce,
            speculate=request.speculate and self.options.speculate,
            repair=self.options.repair if request.repair is None else request.repair,
        )
        stream = Stream(request.choices, self._drop)
        self._streams[stream] = []
        try:
            grammar = await self._compile(request)
            if self._halted:
                raise Unavailable(self._refusal)
            allocation = self._new_allocation(request)
            for choice in range(request.choices):
                self._start(request, choice, grammar, stream, allocation)
                allocation = allocation.fork()
        except BaseException:
            stream.close()
            raise
        self._changed.set()
        return stream

    async def drain(self, seconds: float) -> None:
        """Shuts down gracefully: refuses new requests, and fails those that outlast `seconds`."""
        self._refusal = self._refusal or "The server is shutting down."
        deadline = asyncio.get_running_loop().time() + seconds
        while self._busy() and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.02)
        self._halt("The server shut down before the reply was finished.")

    def fail(self, reason: str) -> None:
        """Stops the engine, and fails open and later requests with this reason. Any thread may call it."""
        self._failure = reason
        if self._steps and not self._halted:
            with suppress(RuntimeError):  # The loop has closed.
                self._steps.get_loop().call_soon_threadsafe(self._halt, reason)

    def _busy(self) -> bool:
        return any(
            not sequences or not all(each.output.finished for each in sequences)
            for sequences in self._streams.values()
        )

    def _check_capacity(self, request: Request) -> None:
        if obstacle := self.obstacle:
            raise Unavailable(obstacle)
        held = sum(stream.choices for stream in self._streams)
        if held and held + request.choices > self.options.max_running + self.options.max_waiting:
            raise Overloaded(
                f"The server holds {held} requests, and takes {self.options.max_running} running "
                f"and {self.options.max_waiting} waiting. Try again shortly."
            )

    async def _compile(self, request: Request) -> Grammar | None:
        if request.constraint is None:
            return None
        grammar = await self.compiler.compile(request.constraint)
        if is_repaired(request) and (request.locale or not self._has_tables):
            await asyncio.to_thread(prepare_tables, self.vocabulary, request.locale)
            self._has_tables |= request.locale is None
        if request.close_on_length or request.written:
            written, room = (
                written_tokens(request, self.vocabulary),
                room_for_answer(request, self.vocabulary),
            )
            # This refuses a start that is not valid, and a limit that even the shortest document can't meet.
            start = partial(start_driver, request, grammar, self.vocabulary, written, room)
            await asyncio.to_thread(lambda: start().release())
        return grammar

    def _new_allocation(self, request: Request) -> Allocation:
        size, images = self.info.block_size, request.images.spans if request.images else ()
        # Prompts mostly part ways after the system's turn, and a conversation goes on after the last turn.
        turn_ends = [
            index for index, token in enumerate(request.prompt) if token in self.vocabulary.stop_tokens
        ]
        branch_points = {index // size for index in turn_ends[:1] + turn_ends[-1:]}
        hashes = BlockHashes(
            size, request.cache_salt, request.adapter, images, request.user, request.shared_tokens
        )
        return Allocation(hashes, branch_points)

    def _start(
        self, request: Request, choice: int, grammar: Grammar | None, stream: Stream, allocation: Allocation
    ) -> None:
        state = ConstraintState(request, grammar, self.vocabulary)
        output = OutputProcessor(request, choice, grammar, self.vocabulary, stream, self.totals)
        sequence = Sequence(request, state, output, allocation, self.vocabulary)
        self._streams[stream].append(sequence)
        self.scheduler.add(sequence)

    def _drop(self, stream: Stream) -> None:
        for sequence in self._streams.pop(stream):
            sequence.output.finished = True
            self.scheduler.abort(sequence)
        self._changed.set()

    async def _run_steps(self) -> None:
        try:
            while True:
                self._step_started = time.monotonic()
                self._changed.clear()
                stepped = await self._stepper.step()
                self._step_started = None
                if not stepped:
                    await self._changed.wait()
        except Exception as error:
            logger.exception("The engine died")
            self._halt(f"The engine died: {type(error).__name__}. The server's log has the cause.")

    def _halt(self, reason: str) -> None:
        self._refusal, self._halted = reason, True
        if self._steps:
            self._steps.cancel()
        for sequences in self._streams.values():
            for sequence in sequences:
                sequence.output.fail(Unavailable(reason))
