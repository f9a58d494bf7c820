"""The repair that turns a quoted value into null if the grammar's mask chose it, and not the model.

Small models hardly ever choose `null` over an opening quotation mark, which stands for every string. The mask
then turns what they were about to invent into some passage of the source. That shows in the *support*: the
probability that the mask left the model, multiplied over the passage's first tokens.

Only the output changes. A small model that sees one null that it didn't choose writes null for every key.
"""

import math
from typing import TypeGuard

from formwork.engine.values.policy import WANTS_LEGAL_MASS, Redact, Reply, Step, ValuePolicy
from formwork.engine.values.strings import STRING, string_at
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.frames import NOTHING_HELD
from formwork.grammar.protocols import Intervention, Value

HEAD_BYTES = 24
"""How many leading bytes of a quoted value decide whether the model meant it, or it becomes null."""
MIN_SUPPORT = 0.15
MIN_RECASED_SUPPORT = 0.5
"""The least probability of a quoted value that keeps it from becoming null, if a repair changed its case."""


class Nulling(ValuePolicy):
    """The repair that writes null for a value quoted from the source text which the model did not mean.

    A passage of which each token was the model's own first choice is kept, whatever its support, unless
    the model wrote it in another case.
    """

    @staticmethod
    def suits(reply: Reply) -> bool:
        return reply.may_quote

    def wants_scores(self, value: Value | None) -> int:
        return WANTS_LEGAL_MASS if _is_judged(value) else 0

    def held(self, cursor: JsonCursor) -> int:
        reply, start = self.reply, cursor.scan.scalar
        if start is not None:
            value = cursor.value()
        else:
            # The guide may yet take back a closing quote that only whitespace or a comma follows.
            position = len(reply.offsets) - 2
            while position >= 0 and not reply.piece(reply.tokens[position]).strip(b", \t\r\n"):
                position -= 1
            value = reply.steps[position].value if position >= 0 else None
            start = reply.offsets[position] - len(value.written) if value else 0
        if not _may_be_nulled(value) or not value.written:
            return NOTHING_HELD
        return start if len(value.written) < HEAD_BYTES or self._is_unmeant(start) else NOTHING_HELD

    def review(self, cursor: JsonCursor) -> Redact | None:
        reply = self.reply
        value, last = reply.steps[-1].value, reply.offsets[-2]
        if not _may_be_nulled(value) or (quote := reply.text.find(b'"', last)) < 0:
            return None
        start = last - len(value.written) if value.written else quote
        is_other = not value.written and reply.text[last:quote].strip()
        string = STRING.match(reply.text, start)
        if is_other or not string or not reply.text.startswith(b'"', string.end()):
            return None
        written = bytes(reply.text[start : string.end() + 1])
        if not self._is_unmeant(start):
            return None
        nulled = Intervention(value.pointer, "nulled", string_at(written), value.call)
        return Redact(start, start + len(written), b"null", nulled)

    def _is_unmeant(self, start: int) -> bool:
        """Whether the grammar's mask, and not the model, chose the quoted value at this offset."""
        reply = self.reply
        first, last = reply.position_of(start), reply.position_of(start + HEAD_BYTES - 1)
        # A mended slip is judged by the token that the model chose, and not by the server's text for it.
        own = (reply.departures.get(at, step) for at, step in enumerate(reply.steps[first : last + 1], first))
        steps = [step for step in own if _is_judged(step.value)]
        # A token that the request wrote was no choice, and is never revised.
        if not steps or reply.offsets[first] < len(reply.request.written.encode()):
            return False
        support = math.exp(sum(step.pick.scores.legal for step in steps if step.pick.scores))
        if any(map(self._was_recased, range(first, last + 1))):
            return support < MIN_RECASED_SUPPORT
        return support < MIN_SUPPORT and any(map(self._was_overruled, steps))

    def _was_recased(self, position: int) -> bool:
        """Whether a repair changed the letter case of this token to match the source text."""
        reply = self.reply
        if position not in reply.departures:
            return False
        own, start = reply.piece(reply.departures[position].pick.token), reply.offsets[position]
        ours, theirs = (each.decode(errors="ignore") for each in (reply.text[start : start + len(own)], own))
        return ours != theirs and ours.casefold() == theirs.casefold()

    def _was_overruled(self, step: Step) -> bool:
        """Whether the mask blocked a token with which the model would have written a different string."""
        if step.value is None or step.pick.scores is None or step.pick.scores.blocked_best is None:
            return False
        wanted, taken = self.reply.piece(step.pick.scores.blocked_best[0]), self.reply.piece(step.pick.token)
        return not step.value.written or wanted.partition(b'"')[:2] != taken.partition(b'"')[:2]


def _may_be_nulled(value: Value | None) -> TypeGuard[Value]:
    if value is None or not (value.is_quote and value.is_independent):
        return False
    return b"null" in value.listed and value.written[:1] in (b"", b'"')


def _is_judged(value: Value | None) -> bool:
    """Whether the next token's probability counts towards replacing a quoted value with null."""
    return _may_be_nulled(value) and len(value.written) < HEAD_BYTES
