"""Reads a reply that the tool grammar allowed back into content and calls, as it arrives."""

from dataclasses import dataclass

from formwork.grammar.constraints import ToolCalls
from formwork.grammar.tools.reader import Phase, Reader, Reading


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class Arguments:
    index: int
    text: str


Part = Content | CallStart | Arguments


class CallParser:
    """However the text is split, the parts join to the same content and calls."""

    def __init__(self, constraint: ToolCalls) -> None:
        self._reader = Reader(constraint)
        self._reading = Reading()

    @property
    def calls(self) -> int:
        return self._reading.calls

    @property
    def cut_off(self) -> bool:
        """Whether the text so far ends inside a call."""
        return self._reader.inside_call(self._reading)

    def feed(self, text: str) -> list[Part]:
        self._reading, spans = self._reader.read(self._reading, text.encode())
        parts: list[Part] = []
        for span in spans:
            if span.tool is None:
                parts.append(Content(span.text.decode()))
            elif span.text:
                parts.append(Arguments(span.call, span.text.decode()))
            else:
                parts.append(CallStart(span.call, span.tool))
        return parts

    def finish(self) -> list[Part]:
        """The content that was held back because a call might have followed."""
        reading = self._reading
        if reading.phase is not Phase.START or not reading.held or self.cut_off:
            return []
        self._reading = reading._replace(held=b"")
        return [Content(reading.held.decode())]
