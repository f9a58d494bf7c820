"""Lets a reply start with a space, for tokenizers that put one before every text, as SentencePiece does."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from formwork.grammar.backends import Backends
from formwork.grammar.guides.matching import accepted_run
from formwork.grammar.protocols import Bitmask, ForcedRun, Guide, Intervention, Transcript, Value
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import retokenizer_for
from formwork.grammar.vocabulary.tokens import are_legal, forbid, mask_of


class LeadingSpaceGuide:
    """A constraint wrapper that strips a leading space from the reply's first token before matching it."""

    def __init__(self, inner: Guide, backends: Backends) -> None:
        self.inner = inner
        self._vocabulary = backends.vocabulary
        self._retokenizer = backends.retokenizer
        self._first: int | None = None
        """How many tokens the reply's first token became without its space, once there is one."""

    @property
    def settled(self) -> int:
        return self._outer(self.inner.settled)

    @property
    def cut_short(self) -> bool:
        return self.inner.cut_short

    @property
    def transcript(self) -> Transcript | None:
        return self.inner.transcript

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        return self.inner.interventions

    def value(self) -> Value | None:
        return self.inner.value()

    def draft(self) -> bytes:
        return self.inner.draft()

    def release(self) -> None:
        self.inner.release()

    def fill_mask(self, mask: Bitmask) -> None:
        self.inner.fill_mask(mask)
        if self._first is not None:
            return
        spaced, heads, is_single = _spaced_tokens(self._vocabulary)
        is_legal = are_legal(mask, heads)
        doubtful = spaced[is_legal & ~is_single].tolist()
        legal = spaced[is_legal & is_single].tolist() + [token for token in doubtful if self._allows(token)]
        if mask.any():
            legal += self._retokenizer.index.equal_to(b" ")
        forbid(mask, spaced.tolist())
        mask |= mask_of(legal, len(mask))

    def plain_tokens(self) -> Bitmask | None:
        return None if self._first is None else self.inner.plain_tokens()

    def known_mask(self) -> Bitmask | None:
        return None if self._first is None else self.inner.known_mask()

    def accept(self, token: int) -> bool:
        if self._first is not None:
            return self.inner.accept(token)
        tokens = self._unspaced(token)
        if not all(map(self.inner.accept, tokens)):
            self.inner.truncate(0)
            return False
        self._first = len(tokens)
        return True

    def recover(self, refused: int | None) -> int:
        if self._first is None and refused is not None:
            refused = next((token for token in self._unspaced(refused) if not self.inner.accept(token)), None)
        position = self._outer(self.inner.recover(refused))
        if not position:
            self.truncate(0)
        return position

    def truncate(self, position: int) -> None:
        if not position:
            self._first = None
        self.inner.truncate(0 if self._first is None else position - 1 + self._first)

    def forced_run(self) -> ForcedRun:
        run = self.inner.forced_run()
        if self._first is not None:
            return run
        pieces, special = self._vocabulary.pieces, self._vocabulary.special_tokens
        if not run.tokens or run.tokens[0] in special:
            return ForcedRun(run.tokens, run.healing_text if run.tokens else b"")
        head = self._retokenizer.split(b" " + pieces[run.tokens[0]])
        return ForcedRun([*head, *run.tokens[1:]], run.healing_text)

    def _allows(self, token: int) -> bool:
        tokens = self._unspaced(token)
        return len(accepted_run(self.inner, 0, tokens)) == len(tokens)

    def _unspaced(self, token: int) -> tuple[int, ...]:
        piece = self._vocabulary.pieces[token]
        return self._retokenizer.split(piece[1:]) if piece.startswith(b" ") else (token,)

    def _outer(self, position: int) -> int:
        return 0 if self._first is None or position < self._first else position - self._first + 1


@lru_cache(maxsize=4)
def _spaced_tokens(vocabulary: Vocabulary) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]:
    """Returns three arrays about the vocabulary's tokens that start with a space.

    They hold the tokens, the first token of each one's text after the space, and whether that is all of the
    text.
    """
    retokenizer = retokenizer_for(vocabulary)
    spaced = retokenizer.index.longer_than(b" ").tolist()
    rests = {token: rest for token in spaced if (rest := retokenizer.split(vocabulary.pieces[token][1:]))}
    return (
        np.array(list(rests), np.int64),
        np.array([rest[0] for rest in rests.values()], np.int64),
        np.array([len(rest) == 1 for rest in rests.values()], bool),
    )
