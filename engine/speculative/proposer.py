"""Proposes candidate draft tokens for the next position of one reply.

Tokens are proposed by: the request's prediction, what token healing left, the value that is being written,
an earlier occurrence of the last tokens, what followed the same context in earlier replies, and what the
model chose here behind a wrong guess. `forecast.py` weighs them.
"""

from collections.abc import Hashable

from formwork.engine.core.constraint_state import ConstraintState
from formwork.engine.request import Request
from formwork.engine.speculative.fields import MAX_FIELD_BYTES, field_at_end
from formwork.engine.speculative.forecast import Forecast
from formwork.engine.speculative.history import FieldHistory, History
from formwork.engine.speculative.next_tokens import NextTokens
from formwork.engine.speculative.values import LOOKAHEAD_BYTES, OpenValue, ValueProposer
from formwork.grammar.protocols import Bitmask

MATCH_TOKENS = (2, 3, 6, 24)


class Proposer:
    def __init__(self, request: Request, history: History, next_tokens: NextTokens) -> None:
        self._history = history
        self._next_tokens = next_tokens
        self._retokenizer = next_tokens.retokenizer
        self._tenant = hash(request.private_salt)
        self._prediction = request.prediction.encode(errors="replace")
        self._previews: dict[Hashable, int] = {}
        tenant, schema = history.tenant(self._tenant), hash((self._tenant, request.constraint))
        self._weights = tenant.weights
        self._values = ValueProposer(request.prompt, history, tenant, schema, next_tokens)
        self._open: OpenValue | None = None

    def study(self, state: ConstraintState) -> None:
        """Learns from the values that the reply has closed. Call it while the reply holds no drafts."""
        if state.constrained:
            self._values.study(state.text)

    def forecast(self, state: ConstraintState, healing_text: bytes, mask: Bitmask | None) -> Forecast:
        """Forecasts the reply's next token. `mask` is that of the position, if it is known."""
        forecast = self._in_answer(state, healing_text) if state.constrained else self._in_free_text(state)
        if self._prediction and not state.thinking.active:
            self._propose_prediction(forecast, state)
        if self._previews:
            forecast.propose(self._previews.get(forecast.place), "preview")
        forecast.weigh(mask)
        return forecast

    def _new(self, field: FieldHistory) -> Forecast:
        return Forecast(self._history, self._weights, field, self._previews)

    def _in_free_text(self, state: ConstraintState) -> Forecast:
        forecast, last = self._new(self._values.field(b"")), state.tokens[-3:]
        self._propose_repeat(forecast, state, "text")
        forecast.propose_followers("one token", (self._tenant, *last[-1:]))
        forecast.propose_followers("three tokens", (self._tenant, "text", *last))
        return forecast

    def _in_answer(self, state: ConstraintState, healing_text: bytes) -> Forecast:
        text, opened = state.text, self._open
        if opened and not text.startswith(opened.lead, opened.start - len(opened.lead)):
            opened = None
        if opened and opened.quoted and not healing_text:
            value = bytes(text[opened.start : opened.start + MAX_FIELD_BYTES])
            if b'"' not in value and len(value) < MAX_FIELD_BYTES:
                return self._in_value(state, opened, value)
        at = field_at_end(text)
        if at.value is None or healing_text:
            return self._between_values(state, at.key, at.value == b"", healing_text)
        if not opened or opened.start != len(text) - len(at.value):
            opened = self._open = self._values.open(text, at)
        return self._in_value(state, opened, at.value)

    def _between_values(
        self, state: ConstraintState, key: bytes, is_before: bool, healing_text: bytes
    ) -> Forecast:
        field = self._values.field(key)
        forecast, last = self._new(field), state.tokens[-1:]
        if healing_text:
            tokens = self._retokenizer.encode(last, healing_text)
            forecast.propose(tokens[0] if tokens else None, ("healing", min(len(healing_text), 2)))
        else:
            self._propose_repeat(forecast, state, "layout")
        if is_before:
            forecast.place = key, healing_text
        # Nulls come in runs.
        follows_null = state.text.find(b"null", -len(key) - LOOKAHEAD_BYTES) >= 0
        forecast.propose_followers("any layout", (self._tenant, healing_text, follows_null, *last))
        forecast.propose_followers("field's layout", (field.identity, healing_text, *last))
        return forecast

    def _in_value(self, state: ConstraintState, opened: OpenValue, value: bytes) -> Forecast:
        forecast = self._new(opened.field)
        forecast.place = place = opened.field.identity, opened.quoted, value[-LOOKAHEAD_BYTES:]
        if not value:
            self._values.propose_start(forecast, opened)
            forecast.propose_followers("first token", place)
            return forecast
        if not self._values.propose_rest(forecast, opened, value):
            forecast.propose(self._next_tokens.of(value, state.driver.draft()), "guide's draft")
            forecast.propose_followers("two tokens", (self._tenant, *state.tokens[-2:]))
        forecast.propose_followers("same value", place)
        return forecast

    def _propose_prediction(self, forecast: Forecast, state: ConstraintState) -> None:
        if self._prediction.startswith(state.text):
            level, following = len(MATCH_TOKENS), self._prediction[len(state.text) :][:LOOKAHEAD_BYTES]
        else:
            level, following = self._look_up(state, self._prediction)
        if following and (tokens := self._retokenizer.encode(state.tokens, following)):
            forecast.predicted = tokens[0]
            forecast.propose(tokens[0], ("prediction", level))

    def _propose_repeat(self, forecast: Forecast, state: ConstraintState, name: str) -> None:
        level, following = max(self._look_up(state, state.text), self._look_up(state, self._values.prompt))
        if following and (tokens := self._retokenizer.encode(state.tokens, following)):
            forecast.propose(tokens[0], (f"same {name}", level))

    def _look_up(self, state: ConstraintState, source: bytes | bytearray) -> tuple[int, bytes]:
        """An n-gram lookup of the reply's last tokens in `source`. Returns the match's level and sequel."""
        best, pieces = (0, b""), self._retokenizer.pieces
        for level, count in enumerate(MATCH_TOKENS, 1):
            ending = b"".join(map(pieces.__getitem__, state.tokens[-count:]))
            found = source.rfind(ending, 0, len(source) - 1) if len(state.tokens) >= count else -1
            if found < 0:
                break
            best = level, bytes(source[found + len(ending) : found + len(ending) + LOOKAHEAD_BYTES])
        return best
