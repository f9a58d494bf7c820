"""Lookahead on a grammar matcher: tries tokens or bytes, then rolls them back."""

from collections.abc import Iterable, Iterator

from formwork.grammar.protocols import Matcher
from formwork.grammar.vocabulary.retokenizer import Retokenizer


class Probe:
    """A context manager that tries text on a grammar matcher, and rolls it back on exit."""

    def __init__(self, matcher: Matcher, retokenizer: Retokenizer) -> None:
        self.matcher = matcher
        self._retokenizer = retokenizer
        self._taken = 0

    def __enter__(self) -> "Probe":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._taken:
            self.matcher.rollback(self._taken)

    def take(self, token: int) -> bool:
        accepted = self.matcher.accept(token)
        self._taken += accepted
        return accepted

    def take_text(self, text: bytes) -> bool:
        """Feeds `text` to the grammar's matcher, and says if it is legal. A failure stops partway."""
        return all(self.take(token) for token in self._retokenizer.split(text)) and self._retokenizer.covers(
            text
        )

    def allows(self, token: int) -> bool:
        accepted = self.matcher.accept(token)
        if accepted:
            self.matcher.rollback(1)
        return accepted

    def legal_bytes(self, candidates: Iterable[int]) -> Iterator[bytes]:
        for byte in candidates:
            piece = bytes([byte])
            token = self._retokenizer.token(piece)
            if token is not None and self.allows(token):
                yield piece
