"""Guides for a reply that may call tools."""

from functools import lru_cache

from formwork.grammar.backends import Backends, MatcherPool
from formwork.grammar.guides.watched import WatchedGuide
from formwork.grammar.json.layout import Place
from formwork.grammar.protocols import Bitmask
from formwork.grammar.tools.watcher import ToolState, ToolWatcher
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.tokens import is_legal, mask_of


class ToolGuide(WatchedGuide[ToolState]):
    def place(self) -> Place | None:
        state = self.states[-1]
        return None if state.document is None else state.reading.place


class CallOrAnswerGuide(ToolGuide):
    """The first token is chosen freely, and one that starts no call means an answer.

    A model that is done with its tools mostly wants to go on in prose. With prose masked, a call
    would often be its second choice, and an agent would never finish.
    """

    def __init__(
        self, pool: MatcherPool, backends: Backends, watcher: ToolWatcher, call_starts: Bitmask
    ) -> None:
        super().__init__(pool, backends, watcher)
        self._call_starts = call_starts
        self._free = True
        self._declined = False

    def fill_mask(self, mask: Bitmask) -> None:
        super().fill_mask(mask)
        if self.tokens:
            return
        if self._free:
            mask |= telling_tokens(self.backends.vocabulary)
        elif self._declined:
            mask &= ~self._call_starts

    def recover(self, refused: int | None) -> int:
        was_free, self._free = self._free and not self.tokens, False
        if was_free and refused is not None and not is_legal(self._call_starts, refused):
            self._declined = True
            return 0
        return super().recover(refused)


@lru_cache(maxsize=4)
def telling_tokens(vocabulary: Vocabulary) -> Bitmask:
    """All but whitespace, which could lead to a call as well as to an answer."""
    return mask_of(
        [token for token, piece in enumerate(vocabulary.pieces) if piece.strip()], vocabulary.mask_words
    )
