"""Constraints in, grammars out: off the event loop, once for each, with a bounded cache."""

import asyncio
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from formwork.grammar.backends.stats import CompilerStats
from formwork.grammar.constraints import Constraint, JsonSchema, ToolCalls
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.protocols import Grammar
from formwork.grammar.vocabulary import Vocabulary

if TYPE_CHECKING:
    from formwork.grammar.backends import Backends

MAX_CACHED = 128
MAX_CACHED_CHARACTERS = 4 << 20
"""A grammar's memory grows with its constraint's text, so a few huge ones count as much as many."""
THREADS = 32
"""Most of them only wait for a worker, and quick compiles must not queue behind those."""


class Compiler:
    """Building one builds nothing else. With `backends="llguidance"`, torch is never imported."""

    def __init__(self, vocabulary: Vocabulary, backends: Literal["llguidance"] | None = None) -> None:
        self.stats = CompilerStats()
        self._vocabulary = vocabulary
        self._only = backends
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="compile")
        self._lock = threading.Lock()
        self._running: dict[Constraint, Future[Grammar]] = {}
        self._cache: OrderedDict[Constraint, tuple[Future[Grammar], int]] = OrderedDict()
        self._cached_characters = 0

    @cached_property
    def backends(self) -> "Backends":
        from formwork.grammar.backends import Backends

        return Backends(self._vocabulary, self.stats, self._only)

    async def compile(self, constraint: Constraint) -> Grammar:
        """Raises `ConstraintRefused`. A waiter that is cancelled leaves the compile to the others."""
        future = self._submit(constraint)
        if future.done():
            return future.result()
        outcome = asyncio.wrap_future(future)
        # A refusal that comes after its waiter has left would be logged as never retrieved.
        outcome.add_done_callback(lambda _: outcome.cancelled() or outcome.exception())
        return await asyncio.shield(outcome)

    def compile_now(self, constraint: Constraint) -> Grammar:
        """`compile` for callers without an event loop."""
        return self._submit(constraint).result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if "backends" in vars(self):
            self.backends.workers.close()

    def _submit(self, constraint: Constraint) -> Future[Grammar]:
        with self._lock:
            if constraint in self._cache:
                self.stats.cache_hits += 1
                self._cache.move_to_end(constraint)
                return self._cache[constraint][0]
            if constraint in self._running:
                self.stats.cache_hits += 1
            else:
                self.stats.cache_misses += 1
                self._running[constraint] = self._threads.submit(self._compile, constraint)
            return self._running[constraint]

    def _compile(self, constraint: Constraint) -> Grammar:
        started = time.perf_counter()
        grammar = None
        try:
            grammar = _build(constraint, self.backends)
            return grammar
        except ConstraintRefused:
            with self._lock:
                self.stats.refusals += 1
            raise
        finally:
            size = len(repr(constraint))
            with self._lock:
                self.stats.compiles += 1
                self.stats.compile_seconds += time.perf_counter() - started
                future = self._running.pop(constraint)
                if grammar is not None:
                    self._keep(constraint, future, size)

    def _keep(self, constraint: Constraint, future: Future[Grammar], size: int) -> None:
        self._cache[constraint] = future, size
        self._cached_characters += size
        while len(self._cache) > MAX_CACHED or (
            len(self._cache) > 1 and self._cached_characters > MAX_CACHED_CHARACTERS
        ):
            _, (_, evicted) = self._cache.popitem(last=False)
            self._cached_characters -= evicted
        self.stats.cached = len(self._cache)


def _build(constraint: Constraint, backends: "Backends") -> Grammar:
    # Its tables are built here, and not in the middle of a step.
    backends.retokenizer  # noqa: B018
    if isinstance(constraint, JsonSchema):
        from formwork.grammar.json.grammar import SchemaGrammar

        return SchemaGrammar(constraint, backends)
    if isinstance(constraint, ToolCalls):
        from formwork.grammar.tools.calls import ToolGrammar

        return ToolGrammar(constraint, backends)
    from formwork.grammar import text

    return text.build(constraint, backends)
