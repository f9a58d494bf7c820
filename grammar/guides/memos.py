"""A cache of token masks and forced tokens, for the grammar states that many replies pass through."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from formwork.grammar.backends import Backends
from formwork.grammar.guides.layout import Place
from formwork.grammar.guides.matching import rejected
from formwork.grammar.protocols import Bitmask, ForcedRun, Matcher

MAX_BYTES = 32 << 20
ENTRY_BYTES = 400
"""The estimated memory of one entry in the mask cache, not counting the mask itself."""


@dataclass(slots=True, eq=False)
class Memo:
    in_free_string: bool
    """Whether a grammar state is inside a string in which any plain text is legal and changes nothing."""
    mask: Bitmask | None = None
    is_dead_end: bool = False
    """Whether a grammar state allows no token at all."""
    following: "dict[int, Memo]" = field(default_factory=dict)
    """The tokens that a grammar state is known to accept, each with the cached state after it."""
    forced_texts: dict[Place | None, bytes] = field(default_factory=dict)
    forced_runs: dict[tuple[bytes, tuple[int, ...]], ForcedRun] = field(default_factory=dict)
    """The cached jump-forward results in this grammar state, by the forced text and its tokens."""


class Memos:
    """A bounded cache of the token masks and forced tokens of grammar states.

    Any thread may use it. When it is full all entries are dropped, and the busy ones soon come back.
    """

    def __init__(self) -> None:
        self._memos: dict[Hashable, Memo] = {}
        self._masks: dict[bytes, Bitmask] = {}
        self._bytes = 0

    def of(self, state: Hashable, in_free_string: bool, size: int) -> Memo:
        if (memo := self._memos.get(state)) is None:
            self.charge(size)
            memo = self._memos[state] = Memo(in_free_string)
        return memo

    def keep(self, mask: Bitmask) -> Bitmask:
        """Returns a cached copy of a mask, which all states with an equal mask share."""
        content = mask.tobytes()
        if (kept := self._masks.get(content)) is None:
            self.charge(len(content))
            kept = self._masks[content] = np.frombuffer(content, np.int32)
        return kept

    def charge(self, size: int = 0) -> None:
        self._bytes += ENTRY_BYTES + size
        if self._bytes > MAX_BYTES:
            dropped, self._memos, self._masks, self._bytes = self._memos, {}, {}, 0
            # A reply that stands in one of them must not keep the rest alive.
            for memo in list(dropped.values()):
                memo.following = {}


@lru_cache(maxsize=4)
def memos_for(backends: Backends) -> Memos:
    return Memos()


class DeferredMatcher:
    """A grammar matcher that queues tokens known to be legal, and consumes them only when queried."""

    def __init__(self, matcher: Matcher) -> None:
        self.inner = matcher
        self.deferred: list[int] = []

    def fill_mask(self, mask: Bitmask) -> None:
        self._caught_up().fill_mask(mask)

    def accept(self, token: int) -> bool:
        return self._caught_up().accept(token)

    def rollback(self, count: int) -> None:
        unseen = min(count, len(self.deferred))
        del self.deferred[len(self.deferred) - unseen :]
        self.inner.rollback(count - unseen)

    def forced_bytes(self) -> bytes:
        return self._caught_up().forced_bytes()

    def reset(self) -> None:
        self.deferred.clear()
        self.inner.reset()

    def _caught_up(self) -> Matcher:
        if self.deferred:
            tokens, self.deferred = self.deferred, []
            for token in tokens:
                if not self.inner.accept(token):
                    raise rejected(token)
        return self.inner
