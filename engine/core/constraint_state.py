"""The part of a sequence that can be rewound: its generated tokens and their place in the constraint."""

from formwork.engine.errors import InvalidRequest
from formwork.engine.request import Request
from formwork.engine.thinking import ThinkingState
from formwork.grammar.errors import ConstraintUnmet
from formwork.grammar.protocols import Bitmask, ForcedRun, Grammar, Guide, Intervention, Value
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import retokenizer_for
from formwork.grammar.vocabulary.tokens import forbid


class ConstraintState:
    """Free thinking, if the request has any, and then the answer under its grammar, if it has one.

    A position is a count of generated tokens. The guide counts the answer's, after any that were given.
    """

    def __init__(self, request: Request, grammar: Grammar | None, vocabulary: Vocabulary) -> None:
        assert request.max_tokens is not None
        self.tokens: list[int] = []
        self.text = bytearray()
        self.limit = request.max_tokens
        self.grammar = grammar
        self.thinking = ThinkingState(request.thinking, vocabulary)
        self._request = request
        self._vocabulary = vocabulary
        self._stop_tokens = () if request.ignore_eos and grammar is None else vocabulary.stop_tokens
        self._written = written_tokens(request, vocabulary) if grammar else ()
        self._guide: Guide | None = None
        self._pieces = vocabulary.pieces
        self._thinks = request.thinking is not None
        self.may_force = self._thinks or (grammar is not None and request.coalesce)
        """Whether a forced run is ever possible."""
        self.constrained = grammar is not None and not self.thinking.active
        """Whether the next token is under a mask."""
        self.ended = self.limit == 0

    @property
    def stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self._stop_tokens

    @property
    def cut_short(self) -> bool:
        return self._guide is not None and self._guide.cut_short

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        return () if self._guide is None else self._guide.interventions

    @property
    def settled(self) -> int:
        """How many tokens no value check can take back."""
        if self._guide is None:
            return len(self.tokens)
        final = self._guide.conforming if self.ended else self._guide.settled
        return self._guide_start + max(final, len(self._written))

    @property
    def is_in_form(self) -> bool:
        """False while the model writes a value in its own form."""
        return self.guide.conforming == len(self.tokens) - self._guide_start

    @property
    def holds_back_stop(self) -> bool:
        return len(self.tokens) < self._request.min_tokens

    @property
    def guide(self) -> Guide:
        # Checked out on first use, so that a queued or thinking sequence holds no matcher.
        if self._guide is None:
            assert self.grammar
            self._guide = start_guide(
                self._request, self.grammar, self._written, self.limit - len(self.tokens)
            )
        return self._guide

    def value(self) -> Value | None:
        """The JSON value that the reply stands in, or just before."""
        return self.guide.value() if self.constrained else None

    def accept(self, token: int) -> bool:
        is_thought = self._thinks and self.thinking.claims(token)
        if self.grammar and not is_thought and not self.guide.accept(token):
            return False
        self.tokens.append(token)
        self.text += self._pieces[token]
        self.ended = token in self._stop_tokens or len(self.tokens) >= self.limit
        if self._thinks:
            self.thinking.accept(token)
            self.constrained = self.grammar is not None and not self.thinking.active
            if self.thinking.active:
                self.release()
        return True

    def truncate(self, length: int) -> None:
        if length >= len(self.tokens):
            return
        if length < (self.thinking.answer_start or 0):
            self.release()
        elif self._guide is not None:
            self._guide.truncate(length - self._guide_start)
        self._drop_tokens(length)

    def recover(self, refused: int | None) -> None:
        """Go back to where another choice can be made. See `Guide.recover`."""
        position = self.guide.recover(refused)
        if position < len(self._written):
            raise ConstraintUnmet("The reply can't go on validly from the start that was given.")
        self._drop_tokens(self._guide_start + position)

    def forced_run(self) -> ForcedRun:
        if self._thinks and (tokens := self.thinking.forced_tokens()) is not None:
            return ForcedRun(tokens)
        return self.guide.forced_run() if self.grammar and self._request.coalesce else ForcedRun([])

    def fill_mask(self, mask: Bitmask) -> None:
        self.guide.fill_mask(mask)
        if self._thinks:
            self.thinking.widen(mask)
        if self.holds_back_stop:
            others = mask.copy()
            forbid(others, self._vocabulary.stop_tokens)
            # Where only the end is legal, the grammar wins over min_tokens.
            if others.any():
                mask[:] = others

    def new_mask(self) -> Bitmask:
        mask = self._vocabulary.empty_mask()
        self.fill_mask(mask)
        return mask

    def release(self) -> None:
        if self._guide is not None:
            self._guide.release()
            self._guide = None

    @property
    def _guide_start(self) -> int:
        return (self.thinking.answer_start or 0) - len(self._written)

    def _drop_tokens(self, length: int) -> None:
        dropped = sum(len(self._pieces[token]) for token in self.tokens[length:])
        del self.text[len(self.text) - dropped :]
        del self.tokens[length:]
        self.thinking.truncate(length)
        self.constrained = self.grammar is not None and not self.thinking.active
        self.ended = self.stopped or len(self.tokens) >= self.limit


def written_tokens(request: Request, vocabulary: Vocabulary) -> tuple[int, ...]:
    """The given start of the answer, for a guide to read."""
    return retokenizer_for(vocabulary).fewest_tokens(request.written.encode()) if request.written else ()


def start_guide(request: Request, grammar: Grammar, written: tuple[int, ...], room: int) -> Guide:
    """A guide at the end of `written`, for an answer of at most `room` more tokens."""
    close_within = room + len(written) if request.close_on_length else None
    guide = grammar.guide(close_within, request.source, request.leading_space, request.descriptions)
    if not all(map(guide.accept, written)) or guide.conforming < len(written):
        guide.release()
        raise InvalidRequest("The message to continue is not the start of a valid reply.", "written")
    return guide
