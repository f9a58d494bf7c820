"""The matching backends, and all else that the grammars of one vocabulary share."""

import threading
from collections.abc import Callable
from functools import cache, cached_property
from typing import Protocol

import numpy as np

from formwork.grammar.backends.bytes import byte_vocabulary
from formwork.grammar.backends.pool import MatcherPool
from formwork.grammar.backends.source import EngineName, Source
from formwork.grammar.compiler.stats import CompilerStats
from formwork.grammar.compiler.worker import Workers
from formwork.grammar.errors import ConstraintRefused, ConstraintUnmet
from formwork.grammar.guides.forced import Coalescer
from formwork.grammar.protocols import Matcher
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.tokens import TokenIndex

__all__ = ["Backends", "MatcherPool", "Source"]


class Engine(Protocol):
    def compile(self, source: Source) -> Callable[[], Matcher]: ...


class Backends:
    """Each part is built, and each engine imported, on first use."""

    def __init__(
        self, vocabulary: Vocabulary, stats: CompilerStats | None = None, only: EngineName | None = None
    ) -> None:
        self.vocabulary = vocabulary
        self.only = only
        """The engine for every JSON schema, where the schema is not to decide."""
        self.workers = Workers()
        self._stats = stats or CompilerStats()
        self._built: dict[EngineName, Engine] = {}
        self._building = threading.Lock()

    @cached_property
    def coalescer(self) -> Coalescer:
        return Coalescer(self.vocabulary)

    @cached_property
    def tokens(self) -> TokenIndex:
        return self.coalescer.retokenizer.index

    def compile(self, source: Source, vet: bool = True) -> MatcherPool:
        """Blocks. With `vet`, a process that can be killed tries the source first."""
        if vet:
            self.workers.call(try_source, source, preload=source.engine)
        return self.pool(self.engine(source.engine).compile(source))

    def pool(self, make: Callable[[], Matcher]) -> MatcherPool:
        return MatcherPool(make, self._stats)

    def engine(self, name: EngineName) -> Engine:
        with self._building:
            if name not in self._built:
                self._built[name] = _build(name, self.vocabulary)
            return self._built[name]


def try_source(source: Source) -> None:
    """Compile a source and take its first step, over a vocabulary of bytes."""
    vocabulary = byte_vocabulary()
    matcher = _over_bytes(source.engine).compile(source)()
    try:
        matcher.forced_bytes()
        matcher.fill_mask(np.zeros(vocabulary.mask_words, np.int32))
    except ConstraintUnmet as error:
        raise ConstraintRefused(str(error)) from None


@cache
def _over_bytes(name: EngineName) -> Engine:
    return _build(name, byte_vocabulary())


def _build(name: EngineName, vocabulary: Vocabulary) -> Engine:
    if name == "xgrammar":
        from formwork.grammar.backends.xgr import XgrammarEngine

        return XgrammarEngine(vocabulary)
    from formwork.grammar.backends.llg import LlguidanceEngine

    return LlguidanceEngine(vocabulary)
