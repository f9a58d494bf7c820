"""A pool that reuses the matchers of one compiled grammar."""

import threading
from collections.abc import Callable

from formwork.grammar.backends.stats import CompilerStats
from formwork.grammar.protocols import Matcher

MAX_IDLE = 16
_counting = threading.Lock()


class MatcherPool:
    """Lends out the matchers of one grammar.

    A matcher has one owner at a time and never serves another grammar. Reuse keeps its caches warm.
    """

    def __init__(self, make: Callable[[], Matcher], stats: CompilerStats) -> None:
        self.make = make
        self._stats = stats
        self._idle: list[Matcher] = []

    def checkout(self) -> Matcher:
        try:
            matcher = self._idle.pop()
        except IndexError:
            matcher = self.make()
        with _counting:
            self._stats.matchers_checked_out += 1
        return matcher

    def checkin(self, matcher: Matcher) -> None:
        with _counting:
            self._stats.matchers_checked_out -= 1
        if len(self._idle) < MAX_IDLE:
            matcher.reset()
            self._idle.append(matcher)
