"""Tracks a sequence through the constraint of a reply that may call tools."""

from functools import lru_cache

from formwork.grammar.backends import Backends, MatcherPool
from formwork.grammar.guides.checked import CheckedGuide
from formwork.grammar.guides.layout import Place
from formwork.grammar.guides.passages import Passages
from formwork.grammar.protocols import Bitmask
from formwork.grammar.tools.checker import ToolChecker, ToolState
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.tokens import forbid, is_legal, mask_of


class ToolGuide(CheckedGuide[ToolState]):
    def __init__(
        self,
        pool: MatcherPool,
        backends: Backends,
        checker: ToolChecker,
        passages: Passages | None,
        markers: list[int],
    ) -> None:
        """Creates a guide for tool calls. `markers` are the special tokens that the grammar uses."""
        super().__init__(pool, backends, checker, passages=passages)
        self._markers = markers

    def fill_mask(self, mask: Bitmask) -> None:
        super().fill_mask(mask)
        # A marker can end a string, so a failed value check can rule one out.
        text, pieces = self.text, self._pieces
        forbid(
            mask,
            (t for t in self._markers if is_legal(mask, t) and self._dead.cover(text + pieces[t], len(text))),
        )

    def place(self) -> Place | None:
        within = self.states[-1].reading.within
        return within if isinstance(within, Place) else None


class CallOrAnswerGuide(ToolGuide):
    """Constrains a reply to either tool calls or a JSON answer, as its first token decides.

    The first token is chosen freely, and one that starts no call means an answer.

    A model that is done with its tools mostly wants to go on in prose. With prose masked, a call
    would often be its second choice, and an agent would never finish.
    """

    def __init__(
        self,
        pool: MatcherPool,
        backends: Backends,
        checker: ToolChecker,
        passages: Passages | None,
        markers: list[int],
        call_starts: Bitmask,
    ) -> None:
        super().__init__(pool, backends, checker, passages, markers)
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
    """Returns the mask of tokens that show whether a call or an answer begins: all but whitespace."""
    return mask_of(
        [token for token, piece in enumerate(vocabulary.pieces) if piece.strip()], vocabulary.mask_words
    )
