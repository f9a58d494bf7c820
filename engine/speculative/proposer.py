"""The likeliest next tokens of one reply.

Sources propose text: what token healing left, the request's prediction, the place in the prompt
that a value comes from, an earlier occurrence of the last tokens, what the model chose here behind a wrong
guess. History then says how often each source, or a plain token, was right in contexts like this one.
"""

import re
from collections.abc import Hashable
from typing import NamedTuple

from formwork.engine.core.constraint_state import ConstraintState
from formwork.engine.request import Request
from formwork.engine.speculative.copying import Copier, Field, field_at_end
from formwork.engine.speculative.history import History, Outcome
from formwork.engine.speculative.word_starts import SHAPES
from formwork.grammar.vocabulary.retokenizer import Retokenizer

PREDICTION = "prediction"
PREVIEW = "preview"
LOOKAHEAD_BYTES = 24
MATCH_TOKENS = (24, 6, 3, 2)

_NEXT_WORD = re.compile(rb"\W*\w*")


class Guess(NamedTuple):
    token: int
    chance: float
    predicted: bool


class Forecast:
    """What is expected at one position."""

    def __init__(self, history: History, previews: dict[Hashable, int], place: Hashable) -> None:
        self._previews = previews
        self._place = place
        self.proposals: dict[str, int] = {}
        self.prior: dict[Outcome, float] = {}
        self.contexts: list[Hashable] = []
        self.smoothing = 1.0
        self._history = history

    def guesses(self) -> list[Guess]:
        """Best first."""
        chances: dict[int, float] = {}
        for outcome, chance in self._history.odds(self.prior, self.contexts, self.smoothing).items():
            if (token := self._token_for(outcome)) is not None:
                chances[token] = chances.get(token, 0) + chance
        predicted = self.proposals.get(PREDICTION)
        guesses = [Guess(token, min(chance, 1), token == predicted) for token, chance in chances.items()]
        return sorted(guesses, key=lambda guess: -guess.chance)

    def has_come_before(self, token: int) -> bool:
        """Whether a reply had this token, or followed its source, in the most specific context."""
        return token in map(self._token_for, self._history.outcomes(self.contexts[-1]))

    def preview(self, token: int) -> None:
        """Notes the token that the model chose here behind a wrong guess, to propose it later.

        A wrong guess in one field seldom changes what the model writes in the next.
        """
        if self._place:
            self._previews[self._place] = token

    def learn(self, token: int | None) -> None:
        self._previews.pop(self._place, None)
        source = next((name for name, proposed in self.proposals.items() if proposed == token), None)
        self._history.observe(self.contexts, source or ("rollback" if token is None else token))

    def _token_for(self, outcome: Outcome) -> int | None:
        return self.proposals.get(outcome) if isinstance(outcome, str) else outcome


class Proposer:
    def __init__(
        self, request: Request, history: History, retokenizer: Retokenizer, pieces: list[bytes]
    ) -> None:
        self._history = history
        self._retokenizer = retokenizer
        self._pieces = pieces
        self._tenant = request.private_salt
        self._schema = hash(request.constraint)
        self._prediction = request.prediction.encode(errors="replace")
        self._prompt = b"".join(pieces[token] for token in request.prompt)
        self._previews: dict[Hashable, int] = {}
        self._copier = Copier(self._prompt, history, self._tenant, self._schema)

    def study(self, state: ConstraintState) -> None:
        """Call while the reply holds no drafts."""
        if state.constrained:
            self._copier.study(state.text)

    def forecast(self, state: ConstraintState, healing_text: bytes) -> Forecast:
        field = field_at_end(state.text) if state.constrained else None
        place = field if field and field.value is not None and not healing_text else None
        forecast = Forecast(self._history, self._previews, place)
        predicted = self._propose_prediction(forecast, state)
        if previewed := place in self._previews:
            forecast.proposals[PREVIEW] = self._previews[place]
        if field is None:
            contexts = self._in_free_text(forecast, state)
        elif field.value is None or healing_text:
            contexts = self._between_values(forecast, state, field, healing_text)
        else:
            contexts = self._in_value(forecast, state, field, field.value)
        forecast.contexts = [(self._tenant, predicted, previewed, *context) for context in contexts]
        if predicted or previewed:
            forecast.prior = {outcome: chance / 4 for outcome, chance in forecast.prior.items()}
            forecast.prior[PREDICTION if predicted else PREVIEW] = 0.75
        return forecast

    def _in_free_text(self, forecast: Forecast, state: ConstraintState) -> list[tuple[Hashable, ...]]:
        matched = self._propose_repeat(forecast, state)
        forecast.smoothing = 3
        last = state.tokens[-3:]
        return [("text", matched), *(("text", matched, *last[-count:]) for count in (1, 2, 3))]

    def _between_values(
        self, forecast: Forecast, state: ConstraintState, field: Field, healing_text: bytes
    ) -> list[tuple[Hashable, ...]]:
        if healing_text:
            self._propose(forecast, state, "healing_text", healing_text, 0.6)
        else:
            self._propose_repeat(forecast, state)
        ending = bytes(state.text[-1:]).translate(SHAPES) + healing_text.translate(SHAPES)
        return [
            ("layout", ending),
            ("layout", ending, healing_text, *state.tokens[-2:]),
            ("layout", self._schema, field.key, healing_text, *state.tokens[-1:]),
        ]

    def _in_value(
        self, forecast: Forecast, state: ConstraintState, field: Field, value: bytes
    ) -> list[tuple[Hashable, ...]]:
        sources = self._copier.sources(field)
        following = b""
        for name, start in sources.items():
            following = self._prompt[start + len(value) : start + len(value) + LOOKAHEAD_BYTES]
            self._propose(
                forecast, state, "copy" if value else name, following.replace(b"\n", b" "), 0.6 / len(sources)
            )
        place = (self._schema, field.key, field.quoted)
        if not value:
            return [("start", field.quoted, *sources), ("start", *place, *sources)]
        if not sources and self._propose(forecast, state, "quote", state.driver.draft(), 0.6):
            return [("quote", *place)]
        if not sources:
            matched = self._propose_repeat(forecast, state)
            return [("own", field.quoted, matched), ("own", *place, value[-LOOKAHEAD_BYTES:])]
        shape = (value[-1:] + following[:2]).translate(SHAPES)
        if not following[:1].isalnum():
            for closer in (b'",', b'"') if field.quoted else (b",",):
                if (token := self._retokenizer.token(closer)) is not None:
                    forecast.prior[token] = 0.2
        word = _NEXT_WORD.match(following)
        return [
            ("copy", field.quoted, shape),
            ("copy", field.quoted, shape, *sources, min(len(value), 4)),
            ("copy", *place, shape),
            ("copy", *place, shape, word[0] if word else b""),
        ]

    def _propose_prediction(self, forecast: Forecast, state: ConstraintState) -> int:
        if not self._prediction or state.thinking.active:
            return 0
        if self._prediction.startswith(state.text):
            matched, following = MATCH_TOKENS[0], self._prediction[len(state.text) :][:LOOKAHEAD_BYTES]
        else:
            matched, following = self._look_up(state, self._prediction)
        return matched if self._propose(forecast, state, PREDICTION, following, 0) else 0

    def _propose_repeat(self, forecast: Forecast, state: ConstraintState) -> int:
        matched, following = max(self._look_up(state, state.text), self._look_up(state, self._prompt))
        self._propose(forecast, state, "repeat", following, matched / (matched + 4))
        return matched

    def _look_up(self, state: ConstraintState, source: bytes | bytearray) -> tuple[int, bytes]:
        """How many of the reply's last tokens occur in `source`, and what follows them there."""
        best = 0, b""
        for count in reversed(MATCH_TOKENS):
            ending = b"".join(self._pieces[token] for token in state.tokens[-count:])
            found = source.rfind(ending, 0, len(source) - 1) if len(state.tokens) >= count else -1
            if found < 0:
                break
            best = count, bytes(source[found + len(ending) : found + len(ending) + LOOKAHEAD_BYTES])
        return best

    def _propose(
        self, forecast: Forecast, state: ConstraintState, source: str, text: bytes, prior: float
    ) -> bool:
        tokens = self._retokenizer.encode(state.tokens, text) if text else ()
        if tokens:
            forecast.proposals[source] = tokens[0]
            forecast.prior[source] = prior
        return bool(tokens)
