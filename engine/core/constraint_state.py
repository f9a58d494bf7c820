"""The part of a sequence that can be rewound: its generated tokens and their place in the constraint."""

import numpy as np

from formwork.engine.core.admission import end_tokens
from formwork.engine.request import Request
from formwork.grammar.protocols import Bitmask, ForcedRun, Grammar, Guide
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import retokenizer_for
from formwork.grammar.vocabulary.tokens import forbid


class ConstraintState:
    """Free thinking, if the request has any, and then the answer under its grammar, if it has one."""

    def __init__(self, request: Request, grammar: Grammar | None, vocabulary: Vocabulary) -> None:
        assert request.max_tokens is not None
        self.tokens: list[int] = []
        self.text = bytearray()
        self.limit = request.max_tokens
        self.grammar = grammar
        self.answer_start: int | None = None if request.thinking else 0
        """How many tokens the thinking took. None while it goes on."""
        self._request = request
        self._vocabulary = vocabulary
        self._guide: Guide | None = None

    @property
    def thinking(self) -> bool:
        return self.answer_start is None

    @property
    def constrained(self) -> bool:
        """Whether the next token is under a mask."""
        return self.grammar is not None and not self.thinking

    @property
    def stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self._vocabulary.stop_tokens

    @property
    def ended(self) -> bool:
        return self.stopped or len(self.tokens) >= self.limit

    @property
    def cut_short(self) -> bool:
        return self._guide is not None and self._guide.cut_short

    @property
    def settled(self) -> int:
        """How many tokens no value check can take back."""
        if self._guide is None or self.ended:
            return len(self.tokens)
        return (self.answer_start or 0) + self._guide.settled

    @property
    def holds_back_stop(self) -> bool:
        return len(self.tokens) < self._request.min_tokens

    def accept(self, token: int) -> bool:
        if self.constrained and not self._checked_out().accept(token):
            return False
        self.tokens.append(token)
        self.text += self._vocabulary.pieces[token]
        if self.thinking and self._rest_of_gap() == b"":
            self.answer_start = len(self.tokens)
        return True

    def truncate(self, length: int) -> None:
        if length >= len(self.tokens):
            return
        self._drop_tokens(length)
        if self.answer_start is not None and length < self.answer_start:
            self.answer_start = None
            self.release()
        elif self._guide is not None:
            self._guide.truncate(length - (self.answer_start or 0))

    def recover(self, refused: int | None) -> None:
        """Go back to where another choice can be made. See `Guide.recover`."""
        self._drop_tokens((self.answer_start or 0) + self._checked_out().recover(refused))

    def forced_run(self) -> ForcedRun:
        if self.thinking and self._request.thinking:
            if gap := self._rest_of_gap():
                return ForcedRun(list(retokenizer_for(self._vocabulary).encode(self.tokens, gap)))
            spent = len(self.tokens) == self._request.thinking.budget
            return ForcedRun(self.end_of_thinking() if spent else [])
        if self.constrained and self._request.coalesce:
            return self._checked_out().forced_run()
        return ForcedRun([])

    def end_of_thinking(self) -> list[int]:
        assert self._request.thinking
        return end_tokens(self._request.thinking, self._vocabulary)

    def fill_mask(self, mask: Bitmask) -> None:
        self._checked_out().fill_mask(mask)
        if self.holds_back_stop:
            others = mask.copy()
            forbid(others, self._vocabulary.stop_tokens)
            # Where only the end is legal, the grammar wins over min_tokens.
            if others.any():
                mask[:] = others

    def new_mask(self) -> Bitmask:
        mask = np.empty(self._vocabulary.mask_words, np.int32)
        self.fill_mask(mask)
        return mask

    def release(self) -> None:
        if self._guide is not None:
            self._guide.release()
            self._guide = None

    def _rest_of_gap(self) -> bytes | None:
        """What is still due between the thinking and the answer, or None while the thinking goes on."""
        thinking = self._request.thinking
        assert thinking
        end, gap = thinking.end.encode(), thinking.gap.encode()
        last = len(self._vocabulary.pieces[self.tokens[-1]]) if self.tokens else 0
        _, found, written = bytes(self.text[-len(end) - len(gap) - last :]).partition(end)
        if not found:
            return None
        return gap[len(written) :] if gap.startswith(written) else b""

    def _checked_out(self) -> Guide:
        # On first use, so that a queued or thinking sequence holds no matcher.
        if self._guide is None:
            assert self.grammar
            room = self.limit - len(self.tokens)
            self._guide = self.grammar.guide(room if self._request.close_on_length else None)
        return self._guide

    def _drop_tokens(self, length: int) -> None:
        dropped = sum(len(self._vocabulary.pieces[token]) for token in self.tokens[length:])
        del self.text[len(self.text) - dropped :]
        del self.tokens[length:]
