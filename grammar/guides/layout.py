"""Tracks the whitespace style of the model's JSON, so that jump-forward decoding can continue it.

Where whitespace is free, a grammar fixes nothing past a `,` or a `:`. But a model keeps to the layout
it began with, so forced runs continue it. The masks stay as they are.
"""

import re
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from formwork.grammar.guides.probe import Probe

MAX_SETTLED_BYTES = 256
CACHED_STEPS = 4096

VALUE_STARTS = b'"0123456789-tfn[{'
_SCALAR_BYTES = b"0123456789.eE+-"
_CLOSERS = {b"{": b"}", b"[": b"]"}
STRING_BODY = re.compile(rb'(?>(?:[^"\\]+|\\.)*)', re.DOTALL)
WHITESPACE = b" \t\r\n"
QUOTE, BACKSLASH, COMMA, COLON = b'"\\,:'


class Container(NamedTuple):
    opener: bytes
    margin: bytes
    """The line break and indent of the line on which a JSON array or object opens."""
    padding: bytes | None
    """The whitespace before the first member of a JSON array or object."""
    parent: "Container | None"


class Place(NamedTuple):
    """A position in a JSON text, with its open containers and the whitespace style seen so far."""

    container: Container | None = None
    last: bytes = b""
    """The JSON text's last byte outside strings and whitespace. A string's closing quote counts."""
    gap: bytes = b""
    """The whitespace at the end of the JSON text so far."""
    in_string: bool = False
    escaped: bool = False
    is_key: bool = False
    margin: bytes = b"\n"
    after_colon: bytes | None = None
    after_comma: bytes | None = None
    """The whitespace that the reply puts after a comma within one line, once that is known."""

    def after(self, text: bytes) -> "Place":
        place = self
        index = 0
        while index < len(text):
            if place.in_string:
                place, index = place._through_string(text, index)
            else:
                place = place._after_byte(text[index : index + 1])
                index += 1
        return place

    def _through_string(self, text: bytes, start: int) -> tuple["Place", int]:
        body = STRING_BODY.match(text, start + self.escaped)
        assert body is not None
        ending = text[body.end() : body.end() + 1]
        if not ending and not self.escaped:
            return self, len(text)
        return self._after_string_byte(ending), body.end() + 1

    @lru_cache(CACHED_STEPS)  # noqa: B019 (a place is a small value)
    def _after_string_byte(self, byte: bytes) -> "Place":
        return self._replace(in_string=byte != b'"', escaped=byte == b"\\")

    @lru_cache(CACHED_STEPS)  # noqa: B019
    def _after_byte(self, byte: bytes) -> "Place":
        container, last, gap, _, _, _, margin, after_colon, after_comma = self
        if byte in WHITESPACE:
            return self._replace(gap=gap + byte)
        if b"\n" in gap:
            margin = gap[gap.rindex(b"\n") :]
        elif last == b":":
            after_colon = gap
        elif last == b",":
            after_comma = gap
        if container and last in _CLOSERS:
            container = container._replace(padding=gap)
        is_key = container is not None and container.opener == b"{" and last in (b"{", b",")
        if byte in _CLOSERS:
            container = Container(byte, margin, None, container)
        elif container and byte in b"}]":
            container, is_key = container.parent, False
        return Place(container, byte, b"", byte == b'"', False, is_key, margin, after_colon, after_comma)


class Layout:
    """Tracks the JSON layout of one reply as it grows and is rolled back, reading each byte once."""

    def __init__(self) -> None:
        self._text = b""
        self._places = [(0, Place())]

    def follow(self, text: bytes | bytearray) -> Place:
        while not text.startswith(memoryview(self._text)[: self._places[-1][0]]):
            self._places.pop()
        self._text = bytes(text)
        offset, place = self._places[-1]
        if offset < len(text):
            place = place.after(self._text[offset:])
            self._places.append((len(text), place))
        return place


def settled_text(probe: Probe, place: Place) -> bytes:
    """Returns the text that the grammar and the reply's whitespace style force next, and feeds it."""
    text = b""
    while len(text) < MAX_SETTLED_BYTES:
        step = probe.matcher.forced_bytes() or _layout_step(probe, place)
        if not step or not probe.take_text(step):
            break
        text += step
        place = place.after(step)
    return text


def _layout_step(probe: Probe, place: Place) -> bytes:
    """Returns the JSON whitespace that the reply's style predicts, and the next byte if it is forced."""
    container = place.container
    if place.in_string or container is None:
        return b""
    closer = _CLOSERS[container.opener]
    starts = b'"' if container.opener == b"{" else VALUE_STARTS
    if place.last == b":":
        gap, following = place.after_colon, _only_byte(probe, VALUE_STARTS)
    elif place.last == b",":
        gap = container.padding if _breaks_line(container.padding) else place.after_comma
        following = _only_byte(probe, starts)
    elif place.last in _CLOSERS:
        following = _only_byte(probe, closer + starts)
        gap = b"" if following == closer else _usual_padding(container) if following else None
    elif place.is_key:
        gap, following = b"", b":"
    else:
        following = _only_byte(probe, b"," + closer + (b"" if place.last in b'"]}' else _SCALAR_BYTES))
        gap = {b",": b"", closer: _closing_gap(container)}.get(following)
    if gap is None or not gap.startswith(place.gap):
        return b""
    return gap[len(place.gap) :] + following


def _only_byte(probe: Probe, candidates: bytes) -> bytes:
    legal = list(islice(probe.legal_bytes(candidates), 2))
    return legal[0] if len(legal) == 1 else b""


def _breaks_line(gap: bytes | None) -> bool:
    return gap is not None and b"\n" in gap


def _closing_gap(container: Container) -> bytes | None:
    return container.margin if _breaks_line(container.padding) else container.padding


def _usual_padding(container: Container) -> bytes | None:
    """Predicts the whitespace after a JSON object's opening brace, from the reply so far.

    An object is laid out as the one that holds it. Arrays and their items go either way.
    """
    parent = container.parent
    if container.opener == b"[" or parent is None or parent.padding is None:
        return None
    if not _breaks_line(parent.padding):
        return parent.padding if parent.opener == b"{" and parent.margin == container.margin else None
    if parent.opener == b"[":
        return None
    return container.margin + parent.padding.removeprefix(parent.margin)
