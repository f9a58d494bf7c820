"""The basic guide, which tracks one sequence through its constraint with a backend's matcher alone."""

from collections.abc import Iterable
from itertools import takewhile
from time import thread_time

from formwork.grammar.backends import Backends, MatcherPool
from formwork.grammar.errors import ConstraintUnmet, TokenRejected
from formwork.grammar.guides.checker import Cursor
from formwork.grammar.guides.forced import Coalescer
from formwork.grammar.protocols import Bitmask, ForcedRun, Guide, Intervention, Matcher, Transcript, Value

SLOW_MASK_SECONDS = 0.02
MAX_OVERRUN_SECONDS = 2.0
"""The time budget for one reply's token masks. Only time over `SLOW_MASK_SECONDS` a mask counts."""


class MatcherGuide:
    """Tracks a sequence through a constraint that token masks enforce in full, with no retries."""

    cut_short = False
    interventions: tuple[Intervention, ...] = ()

    def __init__(self, pool: MatcherPool, backends: Backends) -> None:
        self.backends = backends
        self.coalescer = Coalescer(backends)
        self.matcher: Matcher = pool.checkout()
        self.tokens: list[int] = []
        self._pool: MatcherPool | None = pool
        self._stop_tokens = backends.vocabulary.stop_tokens
        self._overrun = 0.0

    @property
    def settled(self) -> int:
        return len(self.tokens)

    @property
    def transcript(self) -> Transcript | None:
        return None

    @property
    def has_stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self._stop_tokens

    def cursor(self) -> Cursor | None:
        return None

    def value(self) -> Value | None:
        cursor = self.cursor()
        return cursor.value() if cursor else None

    def draft(self) -> bytes:
        cursor = self.cursor()
        return cursor.continuation()[0] if cursor else b""

    def fill_mask(self, mask: Bitmask) -> None:
        self.fill_matcher_mask(mask)

    def plain_tokens(self) -> Bitmask | None:
        return None

    def known_mask(self) -> Bitmask | None:
        return None

    def fill_matcher_mask(self, mask: Bitmask) -> None:
        started = thread_time()
        self.matcher.fill_mask(mask)
        self._overrun += max(0.0, thread_time() - started - SLOW_MASK_SECONDS)
        if self._overrun > MAX_OVERRUN_SECONDS:
            raise ConstraintUnmet("The constraint is too slow to match. Make it less ambiguous, or smaller.")

    def accept(self, token: int) -> bool:
        if not self.matcher.accept(token):
            return False
        self.tokens.append(token)
        return True

    def recover(self, refused: int | None) -> int:
        if refused is None:
            raise ConstraintUnmet("No token of this model can continue the reply within its constraint.")
        raise rejected(refused)

    def truncate(self, position: int) -> None:
        if position < len(self.tokens):
            self.matcher.rollback(len(self.tokens) - position)
            del self.tokens[position:]

    def forced_run(self) -> ForcedRun:
        return self.coalescer.run(self.matcher, self.tokens)

    def release(self) -> None:
        if self._pool is not None:
            self._pool.checkin(self.matcher)
            self._pool = None


def accepted_run(guide: Guide, position: int, tokens: Iterable[int]) -> list[int]:
    """Returns the longest prefix of `tokens` that the constraint accepts, and rolls back to `position`."""
    run = list(takewhile(guide.accept, tokens))
    guide.truncate(position)
    return run


def rejected(token: int) -> TokenRejected:
    return TokenRejected(f"The grammar rejected token {token}, which its mask had allowed.")
