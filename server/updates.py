"""The one stream that every route writes its reply from: the engine's events, with tool calls parsed."""

import codecs
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from formwork.engine.events import Channel, Delta, Event, Finish, Token
from formwork.engine.request import Request
from formwork.grammar.constraints import ToolCalls
from formwork.grammar.tools.parser import Arguments, CallParser, CallStart, Content


@dataclass(frozen=True)
class Reasoning:
    text: str


Part = Reasoning | Content | CallStart | Arguments


class Piece(NamedTuple):
    token: Token
    channel: Channel
    text: str
    """The text that this token adds to the reply, in whole characters."""


@dataclass(slots=True)
class Update:
    """The output that one choice of a reply has added since its last update. The final one has `finish`."""

    choice: int
    parts: list[Part] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    finish: Literal["stop", "length", "tool_calls"] | None = None
    finished: Finish | None = None

    def extend(self, later: "Update") -> None:
        self.parts += later.parts
        self.pieces += later.pieces
        self.finish, self.finished = later.finish, later.finished


class ChoiceReader:
    """Turns the engine's events for one choice into the updates that routes write."""

    def __init__(self, request: Request, with_pieces: bool) -> None:
        constraint = request.constraint
        self._parser = CallParser(constraint, request.written) if isinstance(constraint, ToolCalls) else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace") if with_pieces else None

    def read(self, event: Event) -> Update:
        if isinstance(event, Delta):
            return Update(event.choice, self._parts(event), self._pieces(event))
        update = Update(event.choice, finish=event.reason, finished=event)
        if self._parser:
            update.parts += self._parser.finish()
            if self._parser.cut_off:
                update.finish = "length"
            elif self._parser.calls and event.reason == "stop":
                update.finish = "tool_calls"
        return update

    def _parts(self, delta: Delta) -> list[Part]:
        if not delta.text:
            return []
        if delta.channel == "reasoning":
            return [Reasoning(delta.text)]
        if self._parser is None:
            return [Content(delta.text)]
        return list(self._parser.feed(delta.text))

    def _pieces(self, delta: Delta) -> list[Piece]:
        if self._decoder is None:
            return []
        decode = self._decoder.decode
        return [Piece(token, delta.channel, decode(token.piece)) for token in delta.tokens if token.piece]
