"""A guide that lets the model finish a value in its own form, and then puts it in the required one.

Only the mask is wider than the schema. A token outside the schema starts a *detour*: the value's remaining
tokens are collected here, and the inner guide never sees them. The token that ends the value is refused.
`recover` then goes back, and the text is held to the value's readings.
"""

import json
import re
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

from formwork.grammar.guides.matching import accepted_run
from formwork.grammar.guides.recovery import STOP
from formwork.grammar.guides.watched import WatchedGuide
from formwork.grammar.guides.wrapper import GuideWrapper
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.frames import NOTHING_HELD
from formwork.grammar.json.repair.echoes import Echo, Echoes
from formwork.grammar.json.repair.free import FreeValue, Misstep, free_tokens
from formwork.grammar.json.repair.loops import Loop, find_loop, held_by_loops
from formwork.grammar.json.repair.places import free_value
from formwork.grammar.prefixes import common_prefix
from formwork.grammar.protocols import Bitmask, ForcedRun, Guide, Intervention, Value
from formwork.grammar.schema.reading.values import json_string
from formwork.grammar.vocabulary.tokens import is_legal, mask_of

MAX_DETOUR_TOKENS = 32


class _Detour(NamedTuple):
    value: FreeValue
    tokens: list[int]
    """From the one with which the model left the form."""


class _Replacement(NamedTuple):
    """The text from `start` on must begin with one of the options."""

    start: int
    options: list[bytes]
    tentative: Hashable = None
    """The key of the repair, if it has changed nothing unless the replacement is written in full."""


class RepairingGuide(GuideWrapper):
    def __init__(
        self, inner: Guide, plain: WatchedGuide[Any], limit: int | None, descriptions: Sequence[str]
    ) -> None:
        """`inner` is `plain`, or wraps it in order to close within `limit` tokens."""
        super().__init__(inner)
        self._plain = plain
        self._limit = limit
        self._vocabulary = plain.backends.vocabulary
        self._free_tokens = free_tokens(self._vocabulary)
        self._echoes = Echoes(descriptions) if descriptions else None
        self._detour: _Detour | None = None
        self._replacement = _Replacement(0, [])
        self._repaired: dict[Hashable, tuple[int, Intervention] | None] = {}
        """Each place is repaired once. What was done there, if anything, is kept with its offset."""
        self._found: tuple[JsonCursor | None, FreeValue | None] = None, None
        """The last cursor that was looked at, and the free value there."""
        plain.also_held = self._held

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        latest = {(done.call, done.pointer): done for _, done in filter(None, self._repaired.values())}
        return (*latest.values(), *self.inner.interventions)

    def value(self) -> Value | None:
        return None if self._detour or self._rests() else self.inner.value()

    def draft(self) -> bytes:
        if self._detour or self._rests():
            return b""
        value = self._free_value()
        return (
            self._text_of(self.inner.forced_run().tokens)
            if value and value.doubts_forced_run
            else self.inner.draft()
        )

    def fill_mask(self, mask: Bitmask) -> None:
        if self._detour:
            mask[:] = self._free_tokens.any
            return
        self.inner.fill_mask(mask)
        if rests := self._rests():
            tokens = [token for rest in rests for token in self._free_tokens.index.along(rest)]
            mask &= mask_of([*tokens, *(self._vocabulary.stop_tokens if STOP in rests else ())], len(mask))
        elif (value := self._free_value()) and mask.any():
            value.widen(mask, self._free_tokens)

    def accept(self, token: int) -> bool:
        if detour := self._detour:
            if self._ends_detour(detour, token):
                return False
            detour.tokens.append(token)
            return True
        if rests := self._rests():
            piece = self._piece(token)
            if not any(rest.startswith(piece) or piece.startswith(rest) for rest in rests):
                return False
        if not self.inner.accept(token):
            return not rests and self._start_detour(token)
        if self._loop() or self._echo():
            self.inner.truncate(self._position - 1)
            return False
        return True

    def recover(self, refused: int | None) -> int:
        if self._detour:
            return self._rewrite(self._detour, refused)
        if self._rests():
            # The schema has no room for the replacement, so the mask alone decides.
            self._repaired[self._replacement.tentative] = None
            self._replacement = _Replacement(0, [])
            return self._position
        if refused is not None:
            if self.inner.accept(refused):
                return self._end_echo(echo) if (echo := self._echo()) else self._end_loop()
            if (value := self._free_value()) and self._was_widened_for(value, refused):
                return self._rewrite(_Detour(value, []), refused)
        position = self.inner.recover(refused)
        self._replacement = _Replacement(0, [])
        self._forget_from(len(self._plain.text))
        return position

    def truncate(self, position: int) -> None:
        if self._detour and position <= self._position:
            self._detour = None
        elif self._detour:
            del self._detour.tokens[position - self._position :]
        self.inner.truncate(position)

    def forced_run(self) -> ForcedRun:
        if self._detour:
            return ForcedRun([])
        if rests := self._rests():
            # A closing quote or a space is left, since its token may hold what follows too.
            shared = re.sub(rb'(?<!\\)"$| $', b"", common_prefix(rests))
            tokens = self._plain.backends.retokenizer.encode(self._plain.tokens, shared) if shared else None
            return ForcedRun(accepted_run(self, self._position, tokens or self.inner.forced_run().tokens))
        value = self._free_value()
        return ForcedRun([]) if value and value.doubts_forced_run else self.inner.forced_run()

    @property
    def _position(self) -> int:
        return len(self._plain.tokens)

    def _cursor(self) -> JsonCursor | None:
        cursor = None if self._plain.has_stopped or self.inner.cut_short else self._plain.cursor()
        return cursor if isinstance(cursor, JsonCursor) else None

    def _free_value(self) -> FreeValue | None:
        cursor = self._cursor()
        value = self._free_value_at(cursor) if cursor else None
        return value if value and value.key not in self._repaired else None

    def _free_value_at(self, cursor: JsonCursor) -> FreeValue | None:
        if self._found[0] is not cursor:
            self._found = cursor, free_value(cursor)
        return self._found[1]

    def _loop(self) -> Loop | None:
        """One that the last token has completed."""
        cursor = self._cursor()
        loop = find_loop(cursor, self._plain.offsets[-2]) if cursor else None
        return loop if loop and loop not in self._repaired else None

    def _echo(self) -> Echo | None:
        """One that the last token has completed."""
        if self._echoes is None or (cursor := self._cursor()) is None:
            return None
        echo = self._echoes.find(cursor, self._plain.offsets[-2])
        return echo if echo and echo not in self._repaired else None

    def _held(self) -> int:
        if (cursor := self._cursor()) is None:
            return NOTHING_HELD
        value = self._free_value_at(cursor)
        by_echo = self._echoes.held(cursor) if self._echoes else NOTHING_HELD
        return min(held_by_loops(cursor), by_echo, value.start if value else NOTHING_HELD)

    def _rests(self) -> list[bytes]:
        """What may come next, while a replacement is being written."""
        start, options, _ = self._replacement
        if not options or len(self._plain.text) < start or self._plain.has_stopped:
            return []
        written = bytes(self._plain.text[start : start + max(map(len, options))])
        if any(map(written.startswith, options)):
            return []
        return [option[len(written) :] for option in options if option.startswith(written)]

    def _start_detour(self, token: int) -> bool:
        if (value := self._free_value()) is None:
            return False
        # In this order, since the second test fills a mask, and drafts try many tokens.
        if self._ends_detour(_Detour(value, []), token) or not self._was_widened_for(value, token):
            return False
        self._detour = _Detour(value, [token])
        return True

    def _was_widened_for(self, value: FreeValue, token: int) -> bool:
        mask = self._vocabulary.empty_mask()
        self.inner.fill_mask(mask)
        if is_legal(mask, token) or self._is_at_limit(self._position):
            return False
        value.widen(mask, self._free_tokens)
        return is_legal(mask, token)

    def _ends_detour(self, detour: _Detour, token: int) -> bool:
        count = len(detour.tokens)
        is_spent = count >= MAX_DETOUR_TOKENS or self._is_at_limit(self._position + count)
        return (
            is_spent
            or token in self._vocabulary.stop_tokens
            or detour.value.is_over(self._written(detour, token))
        )

    def _is_at_limit(self, position: int) -> bool:
        return self._limit is not None and position >= self._limit - 1

    def _rewrite(self, detour: _Detour, last: int | None) -> int:
        value, written = detour.value, self._written(detour, last)
        original, options = value.rewrite(written)
        self._detour = None
        done = Intervention(value.pointer, "rewritten", original, value.call)
        self._repaired[value.key] = None if options == [json_string(original)] else (value.start, done)
        if not options or not value.is_over(written):
            return self._position
        return self._replace(value.start, options, value.key if isinstance(value, Misstep) else None)

    def _end_loop(self) -> int:
        loop, cursor = self._loop(), self._cursor()
        assert loop and cursor
        self._forget_from(loop.end)
        self._repaired[loop] = loop.end, Intervention(loop.pointer, "loop_ended", call=cursor.call)
        # After a member, whitespace can lead only to the closing bracket.
        return self._replace(loop.end, [loop.closer, b" ", b"\n"], loop)

    def _end_echo(self, echo: Echo) -> int:
        cursor, text = self._cursor(), bytes(self._plain.text)
        assert cursor
        original = json.loads(text[echo.start : echo.end])
        kind: Literal["nulled", "rewritten"] = "nulled" if echo.may_be_null else "rewritten"
        self._repaired[echo] = echo.start, Intervention(echo.pointer, kind, original, cursor.call)
        if echo.may_be_null:
            return self._replace(echo.start, [b"null"], echo)
        self.inner.truncate(self._plain.position_of(echo.start + 1))
        self._plain.forbid(text[: echo.start] + echo.beginning)
        return self._position

    def _forget_from(self, offset: int) -> None:
        """The text from here on has been taken back, so its repairs are no longer reported."""
        self._repaired = {
            key: done if done and done[0] < offset else None for key, done in self._repaired.items()
        }

    def _replace(self, start: int, options: list[bytes], tentative: Hashable) -> int:
        """Go back to the first token that the options don't all agree with."""
        text = bytes(self._plain.text)
        agreed = start + len(common_prefix([text[start:], *options]))
        self.inner.truncate(self._plain.position_of(agreed))
        kept = min(len(self._plain.text), start)
        self._replacement = _Replacement(kept, [text[kept:start] + option for option in options], tentative)
        return self._position

    def _written(self, detour: _Detour, last: int | None) -> bytes:
        ending = STOP if last is None else self._piece(last)
        return bytes(self._plain.text[detour.value.start :]) + self._text_of(detour.tokens) + ending

    def _piece(self, token: int) -> bytes:
        return STOP if token in self._vocabulary.stop_tokens else self._vocabulary.pieces[token]

    def _text_of(self, tokens: list[int]) -> bytes:
        return b"".join(map(self._piece, tokens)).removesuffix(STOP)
