"""Forced runs (jump-forward decoding): the text that a constraint fixes, as the model's own tokens."""

from collections.abc import Sequence

import numpy as np

from formwork.grammar.backends import Backends
from formwork.grammar.guides.layout import Place, settled_text
from formwork.grammar.guides.probe import Probe
from formwork.grammar.protocols import Bitmask, ForcedRun, Matcher
from formwork.grammar.vocabulary.retokenizer import CONTEXT_TOKENS
from formwork.grammar.vocabulary.tokens import are_legal, legal_tokens

FEW_TOKENS = 8
"""The most candidate tokens that are tried on a matcher one by one, before a full mask is computed."""


class Coalescer:
    """Finds the tokens that a grammar forces next, for jump-forward decoding. It keeps no sequence state."""

    def __init__(self, backends: Backends) -> None:
        self._vocabulary = backends.vocabulary
        self._retokenizer = backends.retokenizer

    def run(self, matcher: Matcher, tokens: Sequence[int], place: Place | None = None) -> ForcedRun:
        """Returns the tokens that the grammar forces after the accepted `tokens`.

        With a `place`, it also continues the layout of JSON.
        """
        if tokens and tokens[-1] in self._vocabulary.stop_tokens:
            return ForcedRun([])
        text = self.forced_text(matcher, place)
        return self.run_over(matcher, text, self.encode(tokens, text))

    def forced_text(self, matcher: Matcher, place: Place | None) -> bytes:
        with Probe(matcher, self._retokenizer) as probe:
            return matcher.forced_bytes() if place is None else settled_text(probe, place)

    def encode(self, before: Sequence[int], text: bytes) -> tuple[int, ...]:
        if not text:
            return ()
        # A space starts a new word, so the value before it can be left out, and the cache has the answer.
        is_new_word = text[0] == ord(" ") and before and self._vocabulary.pieces[before[-1]][-1:].strip()
        return self._retokenizer.encode(before[-1 if is_new_word else -CONTEXT_TOKENS :], text)

    def run_over(self, matcher: Matcher, text: bytes, encoded: tuple[int, ...]) -> ForcedRun:
        """Returns the tokens of grammar-forced text, minus a tail that a longer token could span."""
        run: list[int] = []
        with Probe(matcher, self._retokenizer) as probe:
            for token in encoded:
                piece = self._vocabulary.pieces[token]
                if self._could_be_spanned(probe, piece, text) or not probe.take(token):
                    break
                run.append(token)
                text = text[len(piece) :]
            if not text and (run or self._may_be_over(probe)):
                run += self._only_token(matcher)
        return ForcedRun(run, text)

    def _could_be_spanned(self, probe: Probe, piece: bytes, text: bytes) -> bool:
        """Whether the model might write `text`, which starts with `piece`, within a longer token."""
        if piece == text and len(piece) > 1 and piece.endswith(b" "):
            # Tokenizers give the last space of a run to the word that follows.
            return True
        longer = self._retokenizer.index.longer_than(text)
        if any(map(probe.allows, longer[:FEW_TOKENS].tolist())):
            return True
        return len(longer) > FEW_TOKENS and bool(are_legal(self._mask(probe.matcher), longer).any())

    def _may_be_over(self, probe: Probe) -> bool:
        """Whether the grammar may force the stop token here: a cheap test that mostly saves a mask."""
        return probe.allows(self._vocabulary.stop_tokens[0]) and not any(probe.legal_bytes(b"e"))

    def _only_token(self, matcher: Matcher) -> list[int]:
        """Returns the grammar's only legal next token in a list, or []. Stop tokens count as one."""
        mask = self._mask(matcher)
        stops = self._vocabulary.stop_tokens
        if np.bitwise_count(mask.view(np.uint32)).sum() > len(stops):
            return []
        distinct = {stops[0] if token in stops else token for token in legal_tokens(mask)}
        return list(distinct) if len(distinct) == 1 else []

    def _mask(self, matcher: Matcher) -> Bitmask:
        mask = self._vocabulary.empty_mask()
        matcher.fill_mask(mask)
        return mask
