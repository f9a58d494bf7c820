"""Null in place of a quote that the model did not mean.

Small models hardly ever choose `null` over an opening quotation mark, which stands for every string. The
mask then turns what they were about to invent into some passage of the source. That shows in the *support*:
the probability that the mask left the model, multiplied over the passage's first tokens.

Only the output changes. A small model that sees one null that it didn't choose writes null for every key.
"""

import json
import math
import re
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from formwork.engine.core.enum_search import Pick, text_after
from formwork.engine.events import Belief, Token
from formwork.grammar.protocols import Intervention, Value
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import retokenizer_for

HEAD_BYTES = 24
"""A quote is judged by its start. A late slip in a long passage says little about the whole."""
MIN_SUPPORT = 0.15
MIN_SUPPORT_TO_REUSE = 0.8
"""For a passage that another key of the same object has. Small models repeat one for every key."""

_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"')


def may_be_nulled(value: Value | None) -> TypeGuard[Value]:
    if value is None or not (value.is_quote and value.is_independent):
        return False
    return b"null" in value.listed and value.written[:1] in (b"", b'"')


def is_judged(value: Value | None) -> bool:
    """Whether the next token counts towards the support."""
    return may_be_nulled(value) and len(value.written) < HEAD_BYTES


@dataclass
class _Quote:
    start: int
    value: Value
    supports: list[float] = field(default_factory=list)
    """One for each of its tokens so far."""
    text: bytes = b""
    closed: bool = False
    unmeant: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.supports)

    @property
    def passage(self) -> tuple[int | None, str, bytes]:
        """What is the same for two keys of one object that quote the same words."""
        head = self.text[1:HEAD_BYTES].partition(b'"')[0]
        return self.value.call, self.value.pointer.rpartition("/")[0], head


class UnmeantQuotes:
    """Watches one reply's tokens as they are taken, and revises them as they settle."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.interventions: tuple[Intervention, ...] = ()
        self._vocabulary = vocabulary
        self._unsettled: list[_Quote] = []
        self._kept: set[tuple[int | None, str, bytes]] = set()

    def observe(self, position: int, before: Value, pick: Pick, after: Value | None) -> None:
        """A token was taken at `position`, in or before a value that `may_be_nulled`."""
        text = text_after(before, self._vocabulary.pieces[pick.token])
        if not before.written and text.startswith(b'"'):
            self._unsettled.append(_Quote(position, before))
        if not self._unsettled or (quote := self._unsettled[-1]).closed or quote.end != position:
            return
        quote.supports.append(self._support(pick) if is_judged(before) else 1.0)
        quote.text, quote.closed = text, after is None or after.pointer != before.pointer
        if quote.closed or len(before.written) < HEAD_BYTES <= len(text):
            earlier = self._kept | {each.passage for each in self._unsettled[:-1] if not each.unmeant}
            needed = MIN_SUPPORT_TO_REUSE if quote.passage in earlier else MIN_SUPPORT
            quote.unmeant = math.prod(quote.supports) < needed

    def truncate(self, position: int) -> None:
        self._unsettled = [quote for quote in self._unsettled if quote.start < position]
        if self._unsettled and position < (quote := self._unsettled[-1]).end:
            del quote.supports[position - quote.start :]
            quote.closed = False

    def settle(self, first: int, tokens: list[Token], settled: int, ended: bool) -> int:
        """Revise `tokens`, which start at `first`. Returns how far, up to `settled`, they may be sent."""
        while self._unsettled and (quote := self._unsettled[0]).start < settled:
            complete = quote.closed and quote.end <= settled
            if not (complete or ended or (len(quote.text) >= HEAD_BYTES and not quote.unmeant)):
                return quote.start
            if complete and quote.unmeant:
                span = slice(quote.start - first, quote.end - first)
                tokens[span] = self._nulled(quote, tokens[span])
            else:
                self._kept.add(quote.passage)
            del self._unsettled[0]
        return settled

    def _support(self, pick: Pick) -> float:
        if pick.scores is None:
            return 1.0
        support = math.exp(pick.scores.legal)
        if pick.scores.blocked_best:
            # Wanting the same word in another case is no sign of invention.
            token, logprob = pick.scores.blocked_best
            wanted, taken = self._vocabulary.pieces[token], self._vocabulary.pieces[pick.token]
            shared = min(len(wanted), len(taken))
            if wanted[:shared] != taken[:shared] and wanted[:shared].lower() == taken[:shared].lower():
                support += math.exp(logprob)
        return support

    def _nulled(self, quote: _Quote, tokens: list[Token]) -> list[Token]:
        """As many tokens as before, of which the first holds all the text."""
        text = b"".join(token.piece for token in tokens)
        string = _STRING.search(text)
        assert string
        piece = text[: string.start()] + b"null" + text[string.end() :]
        original = json.loads(string[0])
        self.interventions += (Intervention(quote.value.pointer, "nulled", original, quote.value.call),)
        null = retokenizer_for(self._vocabulary).split(b"null")[0]
        belief = Belief(math.log(1 - math.prod(quote.supports)))
        first = replace(tokens[0], id=null, origin="forced", piece=piece, belief=belief)
        return [first, *(replace(token, piece=b"", belief=None) for token in tokens[1:])]
