"""A grammar matcher that accepts what either of two matchers does: tool calls, or a JSON answer.

A call and an answer can start alike, and within one grammar llguidance's lexer would commit to one
of them too early.
"""

import numpy as np

from formwork.grammar.prefixes import common_prefix
from formwork.grammar.protocols import Bitmask, Matcher


class EitherMatcher:
    def __init__(self, first: Matcher, second: Matcher) -> None:
        self._alive: list[tuple[Matcher, ...]] = [(first, second)]
        """For each token position, which of the two grammar matchers have accepted every token so far."""

    def fill_mask(self, mask: Bitmask) -> None:
        first, *others = self._alive[-1]
        first.fill_mask(mask)
        for other in others:
            allowed = np.empty_like(mask)
            other.fill_mask(allowed)
            mask |= allowed

    def accept(self, token: int) -> bool:
        alive = tuple(matcher for matcher in self._alive[-1] if matcher.accept(token))
        if alive:
            self._alive.append(alive)
        return bool(alive)

    def rollback(self, count: int) -> None:
        position = len(self._alive) - count
        for matcher in self._alive[0]:
            matcher.rollback(sum(matcher in alive for alive in self._alive[position:]))
        del self._alive[position:]

    def forced_bytes(self) -> bytes:
        forced = [matcher.forced_bytes() for matcher in self._alive[-1]]
        return common_prefix(forced)

    def reset(self) -> None:
        for matcher in self._alive[0]:
            matcher.reset()
        del self._alive[1:]
