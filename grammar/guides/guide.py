"""A guide and a grammar over any matcher."""

from time import thread_time

import numpy as np

from formwork.grammar.backends import Backends, MatcherPool
from formwork.grammar.errors import ConstraintUnmet, TokenRejected
from formwork.grammar.guides.closing import ClosingGuide, search_ending
from formwork.grammar.protocols import Bitmask, ForcedRun, Guide, Intervention, Value, Verdict
from formwork.grammar.vocabulary.tokens import is_legal

SLOW_MASK_SECONDS = 0.02
MAX_OVERRUN_SECONDS = 2.0
"""What one reply's masks may take in all, beyond `SLOW_MASK_SECONDS` each."""


class MatcherGuide:
    """For a constraint that the masks enforce in full, so that nothing is ever taken back."""

    cut_short = False
    interventions: tuple[Intervention, ...] = ()

    def __init__(self, pool: MatcherPool, backends: Backends) -> None:
        self.backends = backends
        self.matcher = pool.checkout()
        self.tokens: list[int] = []
        self._pool: MatcherPool | None = pool
        self._overrun = 0.0

    @property
    def settled(self) -> int:
        return len(self.tokens)

    @property
    def conforming(self) -> int:
        return len(self.tokens)

    def value(self) -> Value | None:
        return None

    def draft(self) -> bytes:
        return b""

    def fill_mask(self, mask: Bitmask) -> None:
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
        return self.backends.coalescer.run(self.matcher, self.tokens)

    def release(self) -> None:
        if self._pool is not None:
            self._pool.checkin(self.matcher)
            self._pool = None


class MatcherGrammar:
    checked_on_close: tuple[str, ...] = ()

    def __init__(self, pool: MatcherPool, backends: Backends) -> None:
        self.pool = pool
        self.backends = backends

    def guide(self, close_within: int | None = None, source: str = "", leading_space: bool = False) -> Guide:
        guide = self.plain_guide()
        return guide if close_within is None else ClosingGuide(guide, close_within, self.find_ending)

    def plain_guide(self) -> MatcherGuide:
        return MatcherGuide(self.pool, self.backends)

    def find_ending(self, guide: MatcherGuide, enough: int) -> list[int] | None:
        return search_ending(guide, enough)

    def check(self, text: str, source: str | None = None) -> Verdict:
        guide = self.guide()
        try:
            return check_text(guide, self.backends, text)
        finally:
            guide.release()


def rejected(token: int) -> TokenRejected:
    return TokenRejected(f"The grammar rejected token {token}, which its mask had allowed.")


def check_text(guide: Guide, backends: Backends, text: str) -> Verdict:
    """Feed a text to a fresh guide as generation would: a mask, then a token, and a stop token last."""
    vocabulary = backends.vocabulary
    mask = np.zeros(vocabulary.mask_words, np.int32)
    encoded = text.encode(errors="surrogatepass")
    passed = 0

    def take(token: int | None) -> bool:
        guide.fill_mask(mask)
        return token is not None and is_legal(mask, token) and guide.accept(token)

    for token, piece in _spell(encoded, backends):
        if take(token):
            passed += len(piece)
            continue
        # Byte by byte finds the exact place, and spells as plain text what looks like a special token.
        for byte in piece:
            if not take(backends.tokens.of_byte.get(byte)):
                return Verdict(False, len(encoded[:passed].decode(errors="ignore")))
            passed += 1
    return Verdict(True) if take(vocabulary.stop_tokens[0]) else Verdict(False, len(text))


def _spell(text: bytes, backends: Backends) -> list[tuple[int | None, bytes]]:
    """The tokenizer's own tokens, with their bytes. Text that they don't give back is left without one."""
    vocabulary = backends.vocabulary
    tokens = vocabulary.tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=False).ids
    pieces = [vocabulary.pieces[token] for token in tokens]
    if b"".join(pieces) != text:
        return [(None, text)]
    return [
        (None if token in vocabulary.stop_tokens else token, piece)
        for token, piece in zip(tokens, pieces, strict=True)
    ]
