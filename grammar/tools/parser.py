"""Parses a streamed reply into content and tool calls, as it arrives."""

from dataclasses import dataclass

from formwork.grammar.constraints import ToolCalls
from formwork.grammar.tools.reader import Reader, Reading


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class Arguments:
    """A piece of a call's arguments, which are JSON whatever notation the model wrote."""

    index: int
    text: str
    start: int = 0
    end: int = 0
    """The end offset of the reply's bytes that gave this piece of arguments.

    It counts the parser's `written` too. If the bytes are as long as the piece, they match it one to one.
    """


Part = Content | CallStart | Arguments


class CallParser:
    """Splits a streamed reply into content and tool calls.

    However the text is split, the parts join to the same content and calls.
    """

    def __init__(self, constraint: ToolCalls, written: str = "") -> None:
        """Creates a parser of tool calls.

        `written` is a start of the reply that the client already has: its calls are parsed again, and its
        content is not repeated.
        """
        self._reader = Reader(constraint)
        self._unread = written.encode()
        self._written = len(self._unread)
        self._reading = Reading()

    @property
    def calls(self) -> int:
        return self._reading.calls

    @property
    def cut_off(self) -> bool:
        """Whether the text so far ends inside a call."""
        return self._reader.inside_call(self._reading)

    def feed(self, text: str) -> list[Part]:
        self._reading, spans = self._reader.read(self._reading, self._unread + text.encode())
        self._unread = b""
        parts: list[Part] = []
        for span in spans:
            if span.tool is None:
                parts += self._new_content(span.text, span.start)
            elif span.text:
                parts.append(Arguments(span.call, span.text.decode(), span.start, span.end))
            else:
                parts.append(CallStart(span.call, span.tool))
        return parts

    def finish(self) -> list[Part]:
        """Returns the content and tool-call pieces that were still buffered when the reply ended."""
        return self.feed("") + self._new_content(
            self._reader.held_content(self._reading), self._reading.offset
        )

    def _new_content(self, text: bytes, start: int) -> list[Part]:
        new = text[max(self._written - start, 0) :]
        return [Content(new.decode())] if new else []
