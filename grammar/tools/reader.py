"""Tells the parts of a reply apart. The guide and the parser share it, so they can't disagree."""

import re
from enum import Enum, auto
from typing import NamedTuple

from formwork.grammar.constraints import ToolCalls
from formwork.grammar.json.layout import Place
from formwork.grammar.tools.formats import FORMATS


class Phase(Enum):
    START = auto()
    """Free text, or a start that a call and an answer have in common."""
    ANSWER = auto()
    MARKUP = auto()
    ARGUMENTS = auto()


class Reading(NamedTuple):
    """How far a reply has been read. Immutable, so that going back is keeping an earlier one."""

    phase: Phase = Phase.START
    held: bytes = b""
    calls: int = 0
    tool: str | None = None
    place: Place = Place()
    """Within the arguments or the answer."""


class Span(NamedTuple):
    """Content where `tool` is None. Otherwise arguments, after an empty span that starts the call."""

    text: bytes
    tool: str | None = None
    call: int = 0
    ends_call: bool = False
    unread: int = 0
    """For a call or an answer: how many bytes of the text that was given come after this span."""


Step = tuple[Reading, Span | None, bytes]
"""The new reading, what was found, and the text still to read."""


class Reader:
    def __init__(self, constraint: ToolCalls) -> None:
        form = FORMATS[constraint.format]
        self._required = constraint.required
        self._free_text = constraint.answer is None
        self._trigger = form.trigger.encode()
        self._after_last_call = (form.ending + form.closing).encode()
        self._first_heads = [
            (form.opening + form.before_name + tool.name + form.before_arguments).encode()
            for tool in constraint.tools
        ]
        self._head = re.compile(
            f"{re.escape(form.before_name)}(.+?){re.escape(form.before_arguments)}".encode()
        )

    def read(self, reading: Reading, text: bytes) -> tuple[Reading, list[Span]]:
        spans = []
        while text:
            reading, span, text = self._step(reading, text)
            if span is not None:
                spans.append(span._replace(unread=len(text)))
        return reading, spans

    def inside_call(self, reading: Reading) -> bool:
        if reading.phase is Phase.MARKUP:
            return not (reading.calls and self._after_last_call.startswith(reading.held.lstrip(b" ")))
        return reading.phase is Phase.ARGUMENTS

    def _step(self, reading: Reading, text: bytes) -> Step:
        if reading.phase is Phase.ARGUMENTS:
            return _read_arguments(reading, text)
        if reading.phase is Phase.ANSWER:
            return reading._replace(place=reading.place.after(text)), Span(text), b""
        text = reading.held + text
        if reading.phase is Phase.MARKUP or self._required:
            return self._read_markup(reading, text)
        return self._read_free_text(text) if self._free_text else self._read_start(text)

    def _read_free_text(self, text: bytes) -> Step:
        """Whitespace before a call is not content, so it is held along with a partial trigger."""
        start = text.find(self._trigger)
        if start >= 0:
            content = text[:start].rstrip()
            return Reading(Phase.MARKUP), Span(content) if content else None, text[start:]
        partial = next(n for n in reversed(range(len(self._trigger))) if text.endswith(self._trigger[:n]))
        content = text[: len(text) - partial].rstrip()
        return Reading(held=text[len(content) :]), Span(content) if content else None, b""

    def _read_start(self, text: bytes) -> Step:
        if any(text.startswith(head) for head in self._first_heads):
            return Reading(Phase.MARKUP), None, text
        if any(head.startswith(text) for head in self._first_heads):
            return Reading(held=text), None, b""
        return Reading(Phase.ANSWER), None, text

    def _read_markup(self, reading: Reading, text: bytes) -> Step:
        head = self._head.search(text)
        if head is None:
            return Reading(Phase.MARKUP, text, reading.calls), None, b""
        tool = head[1].decode()
        # The markup has shown the model a layout, and the arguments follow it.
        place = Place(after_colon=b" ", after_comma=b" ")
        started = Reading(Phase.ARGUMENTS, b"", reading.calls + 1, tool, place)
        return started, Span(b"", tool, reading.calls), text[head.end() :]


def _read_arguments(reading: Reading, text: bytes) -> Step:
    end = text.find(b"}") + 1 or len(text)
    place = reading.place.after(text[:end])
    closed = place.container is None and place.last == b"}"
    span = Span(text[:end], reading.tool, reading.calls - 1, closed)
    return (
        Reading(Phase.MARKUP, calls=reading.calls) if closed else reading._replace(place=place),
        span,
        text[end:],
    )
