"""Splits a reply into content and tool calls. The guide and the parser share it, so they can't disagree."""

import re
from enum import Enum, auto
from typing import Any, NamedTuple

from formwork.grammar.constraints import ToolCalls
from formwork.grammar.guides.layout import Place
from formwork.grammar.prefixes import common_prefix
from formwork.grammar.tools.arguments.scalars import start_of
from formwork.grammar.tools.formats import FORMATS


class Phase(Enum):
    START = auto()
    """The reader's phase before any tool call: free text, or a start that a call and an answer share."""
    ANSWER = auto()
    MARKUP = auto()
    ARGUMENTS = auto()


class Reading(NamedTuple):
    """The tool-call reader's state in a reply. It is immutable, so a rollback is keeping an earlier one."""

    phase: Phase = Phase.START
    offset: int = 0
    held: bytes = b""
    """The reply's text from `offset` on that the tool-call reader can't classify until more comes."""
    calls: int = 0
    tool: str | None = None
    within: Any = None
    """The parser's state inside a tool call's arguments, or the `Place` in a JSON answer."""

    @property
    def end(self) -> int:
        return self.offset + len(self.held)


class Span(NamedTuple):
    """A piece of a reply: content if `tool` is None, or else JSON arguments. An empty piece starts a call."""

    text: bytes
    start: int
    end: int
    """The offset in the reply at which the bytes that gave this span end."""
    tool: str | None = None
    call: int = 0
    ends_call: bool = False


Found = tuple[Reading, Span | None, int] | None
"""The result of a step in reading tool calls: the new state, the span found, and the bytes used.

None if it needs more text.
"""


class Reader:
    def __init__(self, constraint: ToolCalls) -> None:
        form = FORMATS[constraint.format]
        self._syntax = form.arguments
        self._ending = form.ending.encode()
        self._markers = [marker.encode() for marker in form.markers]
        self._tools = {tool.name: tool for tool in constraint.tools}
        self._required = constraint.required
        self._free_text = constraint.answer is None
        self._before_answer = form.before_answer.encode()
        self._after_last_call = (form.ending + form.closing).encode()
        heads = (each.first_head(tool) for each in form.variants for tool in constraint.tools)
        self._first_heads = tuple(head.lstrip().encode() for head in heads)
        self._triggers = (
            tuple(each.trigger.encode() for each in form.variants if each.trigger) or self._first_heads
        )
        self._trigger_start = common_prefix(self._triggers)
        name = re.escape(form.before_name) + "(.+?)" + (re.escape(form.before_arguments) or "(?=<)")
        openings = "|".join(re.escape(each.opening.lstrip()) for each in form.variants)
        self._first_head = re.compile(rf"\s*(?:{openings}){name}".encode())
        self._later_head = re.compile(rf"\s*{re.escape(form.ending + (form.separator or ''))}{name}".encode())

    def read(self, reading: Reading, text: bytes) -> tuple[Reading, list[Span]]:
        text, offset, spans = reading.held + text, reading.offset, []
        while found := self._find(reading, text, offset):
            reading, span, used = found
            text, offset = text[used:], offset + used
            if span is not None:
                spans.append(span)
        return reading._replace(offset=offset, held=text), spans

    def inside_call(self, reading: Reading) -> bool:
        if reading.phase is Phase.MARKUP:
            return not (reading.calls and self._after_last_call.startswith(reading.held.lstrip(b" ")))
        return reading.phase is Phase.ARGUMENTS

    def exits(self, reading: Reading) -> list[bytes]:
        """Returns the markup that ends an open tool argument, both whole and cut at a special token."""
        whole = self._syntax.exit(reading.within) or self._ending
        before_marker = whole[: min((start_of(marker, whole) for marker in self._markers), default=None)]
        return [text.removeprefix(reading.held) for text in dict.fromkeys([whole, before_marker])]

    def held_content(self, reading: Reading) -> bytes:
        """Returns the text that was held back from the content because a call might have followed."""
        return reading.held if reading.phase is Phase.START and not self._before_answer else b""

    def _find(self, reading: Reading, text: bytes, offset: int) -> Found:
        if reading.phase is Phase.ARGUMENTS:
            return self._find_arguments(reading, text, offset)
        if not text:
            return None
        if reading.phase is Phase.ANSWER:
            place = reading.within and reading.within.after(text)
            return reading._replace(within=place), Span(text, offset, offset + len(text)), len(text)
        if reading.phase is Phase.MARKUP:
            return self._find_head(reading, text, offset)
        if self._required:
            return Reading(Phase.MARKUP), None, 0
        if self._free_text and not self._before_answer:
            return self._find_trigger(text, offset)
        return self._tell_call_from_answer(text)

    def _find_trigger(self, text: bytes, offset: int) -> Found:
        """Reads free text up to the start of a tool call.

        A partial start and the whitespace before it are held.
        """
        start = start_of(self._trigger_start, text)
        while not any(text.startswith(t, start) or t.startswith(text[start:]) for t in self._triggers):
            start += 1 + start_of(self._trigger_start, text[start + 1 :])
        if content := text[:start].rstrip():
            return Reading(), Span(content, offset, offset + len(content)), len(content)
        return (Reading(Phase.MARKUP), None, start) if text.startswith(self._triggers, start) else None

    def _tell_call_from_answer(self, text: bytes) -> Found:
        # The parser is not given the whitespace that follows thinking, so it can't count.
        start = text.lstrip()
        if start.startswith(self._first_heads):
            return Reading(Phase.MARKUP), None, 0
        may_be_call = any(head.startswith(start) for head in self._first_heads)
        if may_be_call or not text.startswith(self._before_answer):
            return None
        place = None if self._free_text else Place()
        return Reading(Phase.ANSWER, within=place), None, len(self._before_answer)

    def _find_head(self, reading: Reading, text: bytes, offset: int) -> Found:
        head = (self._later_head if reading.calls else self._first_head).match(text)
        if head is None:
            return None
        tool, end = self._tools[head[1].decode()], offset + head.end()
        started = Reading(
            Phase.ARGUMENTS, calls=reading.calls + 1, tool=tool.name, within=self._syntax.begin(tool)
        )
        return started, Span(b"", end, end, tool.name, reading.calls), head.end()

    def _find_arguments(self, reading: Reading, text: bytes, offset: int) -> Found:
        step = self._syntax.read(reading.within, text)
        if step is None:
            return None
        closed = step.state is None
        span = Span(step.json, offset, offset + step.used, reading.tool, reading.calls - 1, closed)
        following = (
            Reading(Phase.MARKUP, calls=reading.calls) if closed else reading._replace(within=step.state)
        )
        return following, span if step.json else None, step.used
