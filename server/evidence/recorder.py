"""Keeps a choice's tokens as they arrive, and gives the evidence for its documents at the end."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from formwork.engine.events import Delta, Event, Token
from formwork.engine.request import Request
from formwork.grammar.constraints import JsonSchema, ToolCalls
from formwork.grammar.pointers import pointer_of
from formwork.grammar.protocols import Intervention
from formwork.grammar.tools.parser import Arguments, CallStart
from formwork.server.evidence.beliefs import (
    Likelihood,
    ScoredToken,
    adds_key_word,
    likelihood,
    option_shares,
    revised_likelihood,
    with_key_words_merged,
)
from formwork.server.evidence.confidence import confidence
from formwork.server.evidence.fields import read_fields
from formwork.server.evidence.labels import Labels, key_words
from formwork.server.evidence.leaves import Document, Leaf, Path, key_of, leaves
from formwork.server.evidence.occurrences import OccurrenceFinder
from formwork.server.evidence.reasons import reason_for
from formwork.server.evidence.signals import Kind, Observed, Signals, signals_of
from formwork.server.evidence.spans import Origin, Wanted, find_origins

DIGITS = 6


class Finding(NamedTuple):
    """One value of a JSON reply, with its passage in the source text and the features for its confidence."""

    call: int | None
    observed: Observed
    origin: Origin | None
    signals: Signals


class EvidenceRecorder:
    def __init__(self, request: Request, source_message: int | None) -> None:
        """Starts collecting one choice's tokens, to compute its evidence.

        `source_message` is the index of the message whose text the values are looked up in.
        """
        self._request = request
        self._source_message = source_message
        self._reply = bytearray(request.written.encode())
        self._tokens: list[Token] = []
        self._token_starts: list[int] = []
        self._calls: dict[int, Document] = {}
        self._complete = False
        self._interventions: dict[tuple[int | None, str], Intervention] = {}

    def add(self, event: Event, parts: Iterable[object]) -> None:
        """Records an engine event, and the parts of tool calls that were parsed from it."""
        if not isinstance(event, Delta):
            self._complete = event.reason == "stop"
            self._interventions = {(each.call, each.pointer): each for each in event.interventions}
        elif event.channel == "content":
            for token in event.tokens:
                self._tokens.append(token)
                self._token_starts.append(len(self._reply))
                self._reply += token.piece
        for part in parts:
            if isinstance(part, CallStart):
                assert isinstance(self._request.constraint, ToolCalls)
                tools = {tool.name: tool for tool in self._request.constraint.tools}
                self._calls[part.index] = Document(tools[part.name].parameters)
            elif isinstance(part, Arguments):
                self._calls[part.index].add(part.text.encode(), part.start, part.end)

    def items(self) -> list[dict[str, Any]]:
        """Returns the reply's `evidence`: an item for each value."""
        return [self._item(finding) for finding in self.findings()]

    def findings(self) -> Iterator[Finding]:
        """Yields the evidence for each complete scalar of the JSON answer, or of tool calls' arguments."""
        finder = OccurrenceFinder(self._request.source, self._request.locale)
        for call, document in self._documents().items():
            found = leaves(bytes(document.text), self._complete)
            values = [self._observe(document, leaf, call) for leaf in found]
            fields = read_fields(document.schema)
            labels = Labels(finder.lowercase, fields.descriptions)
            origins = find_origins(finder, labels, list(map(_wanted, values)))
            signals = signals_of(values, origins, fields.formatted, self._request.images is not None)
            yield from (Finding(call, *each) for each in zip(values, origins, signals, strict=True))

    def _documents(self) -> dict[int | None, Document]:
        constraint = self._request.constraint
        answer = constraint.answer if isinstance(constraint, ToolCalls) else constraint
        if self._calls or not isinstance(answer, JsonSchema):
            return dict(self._calls.items())
        document = Document(answer.text)
        document.add(bytes(self._reply), 0, len(self._reply))
        return {None: document}

    def _observe(self, document: Document, leaf: Leaf, call: int | None) -> Observed:
        start, end = document.in_reply(leaf)
        # Only the token after a number says that it has no more digits.
        reach = end + self._reply[end - 1 : end].isdigit()
        first = max(bisect_right(self._token_starts, start) - 1, 0)
        tokens = [
            (self._token_starts[index] - start, self._tokens[index])
            for index in range(first, bisect_left(self._token_starts, reach))
        ]
        scored = [ScoredToken(offset, token.piece, token.belief) for offset, token in tokens if token.belief]
        text, written = bytes(document.text[leaf.start : leaf.end]), bytes(self._reply[start:end])
        words = key_words(key_of(leaf.path))
        replaced = [(offset, token.replaced) for offset, token in tokens if token.replaced]
        if intervention := self._interventions.get((call, leaf.pointer)):
            kind = intervention.kind
            if kind == "mismatch" and replaced and adds_key_word(intervention.original or "", text, words):
                kind = "rewritten"
            believed = revised_likelihood(kind, written, scored, replaced)
        else:
            merged = with_key_words_merged(written, scored, words)
            believed, intervention = likelihood(written, merged), self._ended_loop(call, leaf.path)
        shares = option_shares(text, scored)
        if not intervention and (len(shares) == 1 if shares else not scored):
            return Observed(leaf.path, text, "fixed", Likelihood(), shares, None)
        # A value that the server wrote has no scores, but the model's first text for it had.
        first_text = (token.belief for _, own in replaced for token in own if token.belief)
        is_choice = bool(shares) or any(text in belief.options for belief in first_text)
        return Observed(leaf.path, text, _kind(text, is_choice), believed, shares, intervention)

    def _ended_loop(self, call: int | None, path: Path) -> Intervention | None:
        """Returns the intervention that stopped repetition in an array or object around a value, if any."""
        depths = range(len(path)) if self._interventions else ()
        around = (self._interventions.get((call, pointer_of(path[:depth]))) for depth in depths)
        return next((each for each in around if each and each.kind == "loop_ended"), None)

    def _item(self, finding: Finding) -> dict[str, Any]:
        call, observed, origin, signals = finding
        item: dict[str, Any] = {
            "pointer": pointer_of(observed.path),
            "confidence": round(confidence(signals), DIGITS),
            "likelihood": round(signals.probability, DIGITS),
            "span": origin and self._span(origin),
            "intervention": signals.intervention,
        }
        if observed.intervention:
            item["reason"] = reason_for(observed.intervention)
        if shares := observed.shares:
            rounded = (round(share, DIGITS) for share in shares.values())
            item["probabilities"] = dict(zip(_names(list(shares)), rounded, strict=True))
        return item if call is None else item | {"call": call}

    def _span(self, origin: Origin) -> dict[str, Any]:
        start, end = origin.start, origin.end
        return {
            "message": self._source_message,
            "start": start,
            "end": end,
            "text": self._request.source[start:end],
        }


def _kind(text: bytes, is_choice: bool) -> Kind:
    if text == b"null":
        return "null"
    if is_choice or text in (b"true", b"false"):
        return "choice"
    return "text" if text.startswith(b'"') else "number"


def _wanted(observed: Observed) -> Wanted:
    try:
        value = json.loads(observed.text, parse_float=Decimal, parse_int=Decimal)
    except InvalidOperation:  # An exponent of 19 digits or more.
        value = None
    done = observed.intervention
    original = done.original if done and done.kind == "rewritten" else None
    return Wanted(observed.path, value if isinstance(value, str | Decimal) else None, original)


def _names(options: list[bytes]) -> list[str]:
    """Returns an enum's options as the keys of the evidence's `probabilities`.

    Strings lose their quotes, unless `1` and `"1"` would clash.
    """
    plain = [json.loads(option) if option.startswith(b'"') else option.decode() for option in options]
    return plain if len(set(plain)) == len(plain) else [option.decode() for option in options]
