"""Runs a schema's value checks on arguments that the model writes in another notation than JSON."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from formwork.grammar.guides.checker import Cursor, Violation
from formwork.grammar.guides.passages import Passages
from formwork.grammar.json.checker import JsonChecker, Progress
from formwork.grammar.protocols import Bitmask, Value
from formwork.grammar.schema.reading.values import json_string
from formwork.grammar.tools.reader import Span
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.tokens import mask_of

_MAY_BE_MARKUP = re.compile(rb"""["'\\<>\x00-\x1f]""")


class Origin(NamedTuple):
    """A linked list that maps offsets in tool arguments translated to JSON back to the model's text."""

    span: Span
    offset: int
    earlier: "Origin | None"

    def reply_offset(self, offset: int) -> int:
        """Maps an offset in the translated JSON to the offset in the reply of the text that gave it."""
        origin = self
        while origin.earlier is not None and origin.offset > offset:
            origin = origin.earlier
        span, within = origin.span, offset - origin.offset
        if within >= len(span.text):
            return span.end
        return span.start + within if span.end - span.start == len(span.text) else span.start


class Translation(NamedTuple):
    json: bytes
    last: Origin
    checks: Progress
    """The state of the value checks on a tool call's arguments, whose offsets count in `json`."""


class TranslatedChecker:
    """Runs a schema's value checks on tool arguments translated to JSON, with offsets in the reply."""

    def __init__(self, checker: JsonChecker, vocabulary: Vocabulary) -> None:
        self._checker = checker
        self._not_literal = ~literal_tokens(vocabulary)

    def begin(self, offset: int, passages: Passages | None) -> Translation:
        return Translation(b"", Origin(Span(b"", offset, offset), 0, None), self._checker.begin(0, passages))

    def advance(self, state: Translation, span: Span, read: int) -> Translation | Violation:
        """Runs the value checks on one more span of tool arguments translated to JSON.

        `read` is how much of the reply has been read in all.
        """
        json, last = state.json + span.text, Origin(span, len(state.json), state.last)
        checks = self._checker.advance(state.checks, bytearray(json), len(json))
        if isinstance(checks, Violation):
            return _in_reply(checks, json, last, read)
        return Translation(json, last, checks)

    def finish(self, state: Translation, text: bytearray) -> Violation | None:
        violation = self._checker.finish(state.checks, bytearray(state.json))
        return violation and _in_reply(violation, state.json, state.last, len(text))

    def narrow(self, state: Translation, text: bytearray, mask: Bitmask) -> None:
        """Narrows the mask inside a string, for the tokens that mean the same in this notation as in JSON."""
        if state.last.span.end == len(text) and not self._checker.between_values(state.checks):
            narrowed = mask.copy()
            self._checker.narrow(state.checks, bytearray(state.json), narrowed)
            mask &= narrowed | self._not_literal

    def in_quote(self, state: Translation) -> bool:
        value = self._checker.cursor(state.checks, bytearray(state.json)).value()
        return value is not None and value.is_quote and value.written.startswith(b'"')

    def may_hold(self, state: Translation, held: bytes) -> bool:
        """Whether undecided text in a tool's string argument can validly end it, or be a part of it."""
        as_part = held if held == b"\\" else json_string(held.decode(errors="ignore"))[1:-1]
        texts = (bytearray(state.json + text) for text in (b'"', as_part))
        return any(not isinstance(self._checker.advance(state.checks, t, len(t)), Violation) for t in texts)

    def held(self, state: Translation) -> int:
        return state.last.reply_offset(self._checker.held(state.checks))

    def cursor(self, state: Translation, call: int, exits: list[bytes]) -> "TranslatedCursor":
        return TranslatedCursor(self._checker.cursor(state.checks, bytearray(state.json), call), exits)

    def between_values(self, state: Translation) -> bool:
        """Always False: no whitespace can be chosen between values, since the notation's markup fixes it."""
        return False


class TranslatedCursor:
    """The current position in tool arguments translated to JSON.

    It offers only text that both notations share.
    """

    def __init__(self, cursor: Cursor, exits: list[bytes]) -> None:
        self.pointer, self.call = cursor.pointer, cursor.call
        self._cursor = cursor
        self._exits = exits

    def value(self) -> Value | None:
        value = self._cursor.value()
        return value and value._replace(listed=(), is_closed=False)

    def continuation(self) -> tuple[bytes, int]:
        text, needed = self._cursor.continuation()
        plain = _MAY_BE_MARKUP.split(text, maxsplit=1)[0]
        return plain, needed if needed <= len(plain) else 0

    def examples(self) -> Iterator[bytes]:
        for example in (b"", *self._cursor.examples()):
            if not _MAY_BE_MARKUP.search(body := example.removesuffix(b'"')):
                yield from (body + text for text in self._exits) if body != example or not body else [body]


@lru_cache(maxsize=4)
def literal_tokens(vocabulary: Vocabulary) -> Bitmask:
    """Returns the mask of tokens that stand for their own bytes in any notation's string arguments."""
    pieces, special = vocabulary.pieces, vocabulary.special_tokens
    tokens = [t for t, piece in enumerate(pieces) if t not in special and not _MAY_BE_MARKUP.search(piece)]
    return mask_of(tokens, vocabulary.mask_words)


def _in_reply(violation: Violation, json: bytes, last: Origin, read: int) -> Violation:
    """Maps a failed check's offsets from tool arguments translated to JSON back to the reply.

    Markup is several tokens that stand for one byte, so a retry at that byte starts before all of them. A
    retry at a string's start goes to its first character: another delimiter would change nothing.
    """
    failed = violation.end - 1
    inside = (retreat + json.startswith(b'"', retreat) for retreat in violation.retreats)
    retreats = tuple(last.reply_offset(min(retreat, failed)) for retreat in inside)
    span = last.span
    if span.end - span.start == len(span.text):
        return violation._replace(end=min(last.reply_offset(failed) + 1, read), retreats=retreats)
    return violation._replace(end=read, retreats=retreats or (span.start,))
