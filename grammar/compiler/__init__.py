"""Compiles constraints into grammars off the event loop, once each, with a bounded cache."""

import asyncio
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from operator import itemgetter
from typing import Literal

from cachetools import LRUCache

from formwork.grammar.backends import Backends
from formwork.grammar.backends.stats import CompilerStats
from formwork.grammar.backends.workers import PROCESSES, size_class
from formwork.grammar.constraints import Constraint, Dfa, JsonSchema, ToolCalls
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.protocols import Grammar
from formwork.grammar.vocabulary import Vocabulary

MAX_CACHED = 128
MAX_CACHED_CHARACTERS = 4 << 20
"""The capacity of the grammar cache, in characters of the constraints' text.

A grammar's memory grows with that text. A short one counts for more, so that at most `MAX_CACHED` are kept.
"""
THREADS = dict(zip(PROCESSES, (32, 4, 2), strict=True))
"""The number of compile threads for each size of constraint, so that small ones never queue behind large."""


class Compiler:
    """Compiles constraints into grammars, and caches them.

    Building one builds nothing else. With `backends="llguidance"`, torch is never imported.
    """

    def __init__(self, vocabulary: Vocabulary, backends: Literal["llguidance"] | None = None) -> None:
        self.stats = CompilerStats()
        self._vocabulary = vocabulary
        self._only = backends
        self._threads = {size: ThreadPoolExecutor(count, "compile") for size, count in THREADS.items()}
        self._lock = threading.Lock()
        self._running: dict[Constraint, Future[Grammar]] = {}
        self._cache = LRUCache[Constraint, tuple[Future[Grammar], int]](MAX_CACHED_CHARACTERS, itemgetter(1))

    @cached_property
    def backends(self) -> Backends:
        return Backends(self._vocabulary, self.stats, self._only)

    async def compile(self, constraint: Constraint) -> Grammar:
        """Compiles a constraint, or raises `ConstraintRefused`.

        A cancelled caller leaves the compile to others.
        """
        future = self._submit(constraint)
        if future.done():
            return future.result()
        outcome = asyncio.wrap_future(future)
        # A refusal that comes after its waiter has left would be logged as never retrieved.
        outcome.add_done_callback(lambda _: outcome.cancelled() or outcome.exception())
        return await asyncio.shield(outcome)

    def compile_now(self, constraint: Constraint) -> Grammar:
        """Compiles a constraint and blocks until it is done, for callers without an event loop."""
        return self._submit(constraint).result()

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)
        if "backends" in vars(self):
            self.backends.workers.close()

    def _submit(self, constraint: Constraint) -> Future[Grammar]:
        with self._lock:
            if constraint in self._cache:
                self.stats.cache_hits += 1
                return self._cache[constraint][0]
            if constraint in self._running:
                self.stats.cache_hits += 1
            else:
                self.stats.cache_misses += 1
                size = _size(constraint)
                self._running[constraint] = self._threads[size_class(size)].submit(
                    self._compile, constraint, size
                )
            return self._running[constraint]

    def _compile(self, constraint: Constraint, size: int) -> Grammar:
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
            with self._lock:
                self.stats.compiles += 1
                self.stats.compile_seconds += time.perf_counter() - started
                future = self._running.pop(constraint)
                if grammar is not None:
                    weight = min(max(size, MAX_CACHED_CHARACTERS // MAX_CACHED), MAX_CACHED_CHARACTERS)
                    self._cache[constraint] = future, weight
                    self.stats.cached = len(self._cache)


def _size(constraint: Constraint) -> int:
    """Estimates a constraint's size in characters, without writing out a large automaton."""
    return 16 * len(constraint.transitions) if isinstance(constraint, Dfa) else len(repr(constraint))


def _build(constraint: Constraint, backends: Backends) -> Grammar:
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
