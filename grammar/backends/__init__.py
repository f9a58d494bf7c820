"""The grammar backends (xgrammar and llguidance), and the token tables that grammars share."""

import threading
from collections.abc import Callable
from functools import cache, cached_property
from typing import Protocol

from formwork.grammar.backends.bytes import byte_vocabulary
from formwork.grammar.backends.pool import MatcherPool
from formwork.grammar.backends.source import BackendName, Source
from formwork.grammar.backends.stats import CompilerStats
from formwork.grammar.backends.workers import Workers
from formwork.grammar.errors import ConstraintRefused, ConstraintUnmet
from formwork.grammar.protocols import Matcher
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import Retokenizer, retokenizer_for
from formwork.grammar.vocabulary.tokens import TokenIndex

__all__ = ["Backends", "MatcherPool", "Source"]


class Backend(Protocol):
    def compile(self, source: Source) -> Callable[[], Matcher]: ...


class Backends:
    """xgrammar, llguidance and the tables that one vocabulary's grammars share.

    Each part is built, and each backend imported, on first use.
    """

    def __init__(
        self, vocabulary: Vocabulary, stats: CompilerStats | None = None, only: BackendName | None = None
    ) -> None:
        self.vocabulary = vocabulary
        self.only = only
        """The backend to use for every JSON schema, or None to let each schema decide."""
        self.workers = Workers()
        self._stats = stats or CompilerStats()
        self._built: dict[BackendName, Backend] = {}
        self._building = threading.Lock()

    @cached_property
    def retokenizer(self) -> Retokenizer:
        return retokenizer_for(self.vocabulary)

    @cached_property
    def tokens(self) -> TokenIndex:
        return self.retokenizer.index

    def compile(self, source: Source, vet: bool = True) -> MatcherPool:
        """Compiles a grammar's text into a pool of matchers, blocking.

        With `vet`, a worker process that can be killed tries it first.
        """
        if vet:
            self.workers.call(try_source, source, preload=source.backend)
        return self.pool(self.backend(source.backend).compile(source))

    def pool(self, make: Callable[[], Matcher]) -> MatcherPool:
        return MatcherPool(make, self._stats)

    def backend(self, name: BackendName) -> Backend:
        with self._building:
            if name not in self._built:
                self._built[name] = _build(name, self.vocabulary)
            return self._built[name]


def try_source(source: Source) -> None:
    """Compiles a grammar and computes its first mask over a byte vocabulary, to see that both succeed."""
    vocabulary = byte_vocabulary()
    matcher = byte_backends().backend(source.backend).compile(source)()
    try:
        matcher.forced_bytes()
        matcher.fill_mask(vocabulary.empty_mask())
    except ConstraintUnmet as error:
        raise ConstraintRefused(str(error)) from None


@cache
def byte_backends() -> Backends:
    """Returns the grammar backends for a vocabulary of single bytes, which needs no model."""
    return Backends(byte_vocabulary())


def _build(name: BackendName, vocabulary: Vocabulary) -> Backend:
    if name == "xgrammar":
        from formwork.grammar.backends.xgr import XgrammarBackend

        return XgrammarBackend(vocabulary)
    from formwork.grammar.backends.llg import LlguidanceBackend

    return LlguidanceBackend(vocabulary)
