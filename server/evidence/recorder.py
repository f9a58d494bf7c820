"""Keeps a choice's tokens as they arrive, and gives the evidence for its documents at the end."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from formwork.engine.events import Delta, Event, Token
from formwork.engine.request import Request
from formwork.grammar.constraints import JsonSchema, ToolCalls
from formwork.grammar.guides.layout import QUOTE
from formwork.grammar.tools.parser import Arguments
from formwork.server.evidence.confidence import ScoredToken, confidence, probabilities
from formwork.server.evidence.leaves import Leaf, leaves
from formwork.server.evidence.spans import Span, SpanFinder

DIGITS = 6


@dataclass
class _Document:
    """A JSON text, and the stretch of the reply that each piece of it came from."""

    text: bytearray = field(default_factory=bytearray)
    piece_starts: list[int] = field(default_factory=list)
    origins: list[tuple[int, int, bool]] = field(default_factory=list)
    """The start and end in the reply, and whether the piece stands there byte for byte."""

    def add(self, piece: bytes, start: int, end: int) -> None:
        self.piece_starts.append(len(self.text))
        self.origins.append((start, end, end - start == len(piece)))
        self.text += piece

    def in_reply(self, leaf: Leaf) -> tuple[int, int]:
        first, last = (
            bisect_right(self.piece_starts, leaf.start) - 1,
            bisect_left(self.piece_starts, leaf.end) - 1,
        )
        start, _, verbatim = self.origins[first]
        start += (leaf.start - self.piece_starts[first]) * verbatim
        last_start, end, verbatim = self.origins[last]
        return start, last_start + leaf.end - self.piece_starts[last] if verbatim else end


class EvidenceRecorder:
    def __init__(self, request: Request, source_message: int | None) -> None:
        """`source_message` is the index of the message that `request.source` is the text of."""
        constraint = request.constraint
        self._answers_in_json = isinstance(
            constraint.answer if isinstance(constraint, ToolCalls) else constraint, JsonSchema
        )
        self._source_message = source_message
        self._finder = SpanFinder(request.source)
        self._reply = bytearray(request.written.encode())
        self._tokens: list[Token] = []
        self._token_starts: list[int] = []
        self._calls: dict[int, _Document] = {}
        self._complete = False
        self._originals: dict[tuple[int | None, str], str] = {}

    def add(self, event: Event, parts: Iterable[object]) -> None:
        """An event, and the parts that were parsed from it."""
        if not isinstance(event, Delta):
            self._complete = event.reason == "stop"
            self._originals = {
                (each.call, each.pointer): each.original
                for each in event.interventions
                if each.original and each.kind == "rewritten"
            }
        elif event.channel == "content":
            for token in event.tokens:
                self._tokens.append(token)
                self._token_starts.append(len(self._reply))
                self._reply += token.piece
        for part in parts:
            if isinstance(part, Arguments):
                self._calls.setdefault(part.index, _Document()).add(part.text.encode(), part.start, part.end)

    def items(self) -> list[dict[str, Any]]:
        """One for each finished leaf of the answer, or of the calls' arguments."""
        documents: dict[int | None, _Document] = dict(self._calls.items())
        if self._answers_in_json and not documents:
            documents[None] = _Document()
            documents[None].add(bytes(self._reply), 0, len(self._reply))
        return [item for call, document in documents.items() for item in self._items(document, call)]

    def _items(self, document: _Document, call: int | None) -> Iterator[dict[str, Any]]:
        text = bytes(document.text)
        for leaf in leaves(text, self._complete):
            written, tokens = text[leaf.start : leaf.end], self._scored_tokens(*document.in_reply(leaf))
            span = self._find(written, self._originals.get((call, leaf.pointer)))
            item: dict[str, Any] = {
                "pointer": leaf.pointer,
                "confidence": round(confidence(tokens), DIGITS),
                "span": span and {"message": self._source_message, "start": span[0], "end": span[1]},
            }
            if shares := probabilities(written, tokens):
                item["probabilities"] = {
                    _name(option): round(share, DIGITS) for option, share in shares.items()
                }
            yield item if call is None else item | {"call": call}

    def _scored_tokens(self, start: int, end: int) -> list[ScoredToken]:
        # Only the token after a number says that it has no more digits.
        reach = end + self._reply[end - 1 : end].isdigit()
        inner_start, inner_end = start + (self._reply[start] == QUOTE), end - (self._reply[end - 1] == QUOTE)
        first, scored = max(bisect_right(self._token_starts, start) - 1, 0), []
        for index in range(first, bisect_left(self._token_starts, reach)):
            token, offset = self._tokens[index], self._token_starts[index]
            if token.belief:
                before, lead = bytes(self._reply[start:offset]), bytes(self._reply[offset:start])
                has_content = offset < inner_end and offset + len(token.piece) > inner_start
                scored.append(ScoredToken(before, lead, has_content, token.belief))
        return scored

    def _find(self, written: bytes, original: str | None) -> Span | None:
        if original and (span := self._finder.find_text(original)):
            return span
        value = json.loads(written, parse_float=Decimal, parse_int=Decimal)
        if isinstance(value, Decimal):
            return self._finder.find_number(value)
        return self._finder.find_text(value) if isinstance(value, str) else None


def _name(option: bytes) -> str:
    """A string stands for itself, and any other value for its JSON."""
    return json.loads(option) if option.startswith(b'"') else option.decode()
