"""Tracks a reply's generated tokens and their place in its grammar, with support for rollback."""

from formwork.engine.errors import InvalidRequest
from formwork.engine.events import Token
from formwork.engine.request import Request, SamplingParams
from formwork.engine.thinking import ThinkingState
from formwork.engine.values.driver import Driver
from formwork.engine.values.policy import Pick
from formwork.engine.values.scores import Scores
from formwork.grammar.errors import ConstraintUnmet
from formwork.grammar.protocols import NO_RUN, Bitmask, ForcedRun, Grammar, Intervention
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import retokenizer_for
from formwork.grammar.vocabulary.tokens import forbid


class ConstraintState:
    """A reply's progress through its free thinking, if any, and then through its grammar, if any.

    A position is a count of generated tokens. The driver counts the answer's, after any that were given.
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
        self._driver: Driver | None = None
        self._pieces = vocabulary.pieces
        self._scores = Scores(request, vocabulary.pieces)
        self._thinks = request.thinking is not None
        self.may_force = self._thinks or (grammar is not None and request.coalesce)
        """Whether this reply can ever get forced tokens, from its grammar or its thinking markup."""
        self.constrained = grammar is not None and not self.thinking.active
        """Whether the grammar constrains the reply's next token."""
        self.ended = self.limit == 0

    @property
    def stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self._stop_tokens

    @property
    def cut_short(self) -> bool:
        return self._driver is not None and self._driver.cut_short

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        return () if self._driver is None else self._driver.interventions

    @property
    def is_in_form(self) -> bool:
        """Whether the reply follows its schema now.

        False while the model writes a value that will be repaired.
        """
        return self.driver.is_in_form

    @property
    def holds_back_stop(self) -> bool:
        return len(self.tokens) < self._request.min_tokens

    @property
    def driver(self) -> Driver:
        # Checked out on first use, so that a queued or thinking sequence holds no matcher.
        if self._driver is None:
            assert self.grammar
            room = self.limit - len(self.tokens)
            self._driver = start_driver(self._request, self.grammar, self._vocabulary, self._written, room)
        return self._driver

    def settle(self) -> int:
        """Returns how many of a reply's tokens can no longer be taken back, and so may be sent."""
        driver = self._driver
        return len(self.tokens) if driver is None else self._driver_start + driver.settle(self.ended)

    def sampling(self) -> tuple[SamplingParams, bool]:
        """Returns the next token's sampling settings, and whether to measure legal tokens' probability."""
        return self.driver.sampling()

    def scores_forced_token(self) -> bool:
        """Whether the model must compute logprobs for the next token although the grammar forces it."""
        return (
            self.driver.scores_forced_token() if self.constrained else self._scores.scores_forced_token(None)
        )

    def accept(self, token: int) -> bool:
        """Advances a reply's constraint by a draft token, if it is legal. `truncate` takes it back."""
        is_guided = self._is_guided(token) if self._thinks else self.constrained
        if is_guided and not self.driver.accept(token):
            return False
        self._append(token)
        return True

    def take(self, pick: Pick) -> Token | None:
        """Appends a sampled or forced token to a reply.

        Returns it as the client will get it, or None if the grammar refuses it.
        """
        is_guided = self._is_guided(pick.token) if self._thinks else self.constrained
        token = self.driver.take(pick) if is_guided else self._scores.token(pick, None)
        if token:
            self._append(pick.token)
        return token

    def review(self) -> bool:
        """Lets the JSON repair policies inspect the reply's last token.

        True if they rolled the reply back.
        """
        if self._driver is None or not self._driver.review():
            return False
        self._drop_tokens(self._driver_start + self._driver.position)
        return True

    def truncate(self, length: int) -> None:
        if length >= len(self.tokens):
            return
        if length < (self.thinking.answer_start or 0):
            self.release()
        elif self._driver is not None:
            self._driver.truncate(length - self._driver_start)
        self._drop_tokens(length)

    def recover(self, refused: int | None) -> None:
        """Rolls a reply back after a refused token or a dead end, to sample again. See `Driver.recover`."""
        self.driver.recover(refused)
        if self.driver.position < len(self._written):
            raise ConstraintUnmet("The reply can't go on validly from the start that was given.")
        self._drop_tokens(self._driver_start + self.driver.position)

    def forced_run(self) -> ForcedRun:
        if self._thinks and (tokens := self.thinking.forced_tokens()) is not None:
            return ForcedRun(tokens)
        return self.driver.forced_run() if self.grammar and self._request.coalesce else NO_RUN

    def fill_mask(self, mask: Bitmask) -> None:
        self.driver.fill_mask(mask)
        if self._thinks:
            self.thinking.relax(mask)
        if self.holds_back_stop:
            others = mask.copy()
            forbid(others, self._vocabulary.stop_tokens)
            # Where only the end is legal, the grammar wins over min_tokens.
            if others.any():
                mask[:] = others

    def known_mask(self) -> Bitmask | None:
        """Returns the next token's mask if it is cached, or else None. It must not be changed."""
        length = len(self.tokens)
        if not self.constrained or length < self._request.min_tokens or (self._thinks and not length):
            return None
        return self.driver.known_mask()

    def new_mask(self) -> Bitmask:
        mask = self._vocabulary.empty_mask()
        self.fill_mask(mask)
        return mask

    def release(self) -> None:
        if self._driver is not None:
            self._driver.release()
            self._driver = None

    @property
    def _driver_start(self) -> int:
        return (self.thinking.answer_start or 0) - len(self._written)

    def _is_guided(self, token: int) -> bool:
        return self.grammar is not None and not self.thinking.claims(token)

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self.text += self._pieces[token]
        self.ended = token in self._stop_tokens or len(self.tokens) >= self.limit
        if self._thinks:
            self.thinking.accept(token)
            self.constrained = self.grammar is not None and not self.thinking.active
            if self.thinking.active:
                self.release()

    def _drop_tokens(self, length: int) -> None:
        dropped = sum(map(len, map(self._pieces.__getitem__, self.tokens[length:])))
        del self.text[len(self.text) - dropped :]
        del self.tokens[length:]
        if self._thinks:
            self.thinking.truncate(length)
            self.constrained = self.grammar is not None and not self.thinking.active
        self.ended = self.stopped or len(self.tokens) >= self.limit


def written_tokens(request: Request, vocabulary: Vocabulary) -> tuple[int, ...]:
    """Tokenizes the start of the answer that the request prefilled, for the grammar to match."""
    return retokenizer_for(vocabulary).fewest_tokens(request.written.encode()) if request.written else ()


def start_driver(
    request: Request, grammar: Grammar, vocabulary: Vocabulary, written: tuple[int, ...], room: int
) -> Driver:
    """Starts matching a reply against its grammar, after any prefilled text, with `room` more tokens."""
    limit = room + len(written)
    guide = grammar.guide(limit if request.close_on_length else None, request.source, request.leading_space)
    driver = Driver(guide, request, vocabulary, limit)
    if not driver.give(written):
        driver.release()
        raise InvalidRequest("The message to continue is not the start of a valid reply.", "written")
    return driver
