"""Restricts a JSON string to passages copied from the source text, by narrowing the token mask."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial

from formwork.grammar.backends import Backends, Source, byte_backends
from formwork.grammar.guides.layout import QUOTE
from formwork.grammar.guides.passages import Passages
from formwork.grammar.protocols import Bitmask
from formwork.grammar.schema.forms import Slot
from formwork.grammar.schema.reading.validator import Validator
from formwork.grammar.vocabulary.tokens import mask_of

DRAFT_BYTES = 96
LOOKAHEAD_BYTES = 256
"""How many bytes of a source passage are tried against a string's pattern before it is assumed to fit."""
MAX_LOOKAHEAD_STEPS = 100_000
"""The most matcher steps spent, for one source text, on finding passages that fit a string's pattern.

Later passages are assumed to fit, and the reply is rolled back if one does not.
"""


class Quotes:
    """Builds the token masks that restrict a JSON string to passages of the source text.

    `written` is always a string's text so far, with its opening quote.
    """

    def __init__(self, backends: Backends, validator: Validator) -> None:
        self._tokens = backends.tokens
        self._words = backends.vocabulary.mask_words
        self._validator = validator

    def admits(self, passages: Passages, slot: Slot, written: bytes, is_closed: bool) -> bool:
        if any(listed.startswith(written) for listed in slot.listed):
            return True
        fitting = self._fitting(passages, slot)
        if is_closed:
            return fitting.has(written[1:-1]) or (written == b'""' and _may_be_empty(passages, slot))
        return fitting.has_prefix(written[1:]) or (written == b'"' and not slot.listed)

    def mask(self, passages: Passages, slot: Slot, written: bytes) -> Bitmask:
        """Returns the mask of tokens that keep a JSON string a passage of the source text.

        Before the string opens, it forbids only the tokens that would start it wrongly.
        """
        if len(written) > 1:
            return self._inside(passages, slot, written)
        compute = partial(self._inside, written=written) if written else self._opening
        # Most quotes have neither keywords nor listed strings, and so share these two masks.
        key = (slot if is_restricted(slot) else slot.listed, _may_be_empty(passages, slot), written)
        return passages.memo(key, lambda: compute(passages, slot))

    def continuation(self, passages: Passages, slot: Slot, written: bytes) -> tuple[bytes, int]:
        """Returns the source's unique continuation of a partial quote, and how many bytes of it must come."""
        if len(written) < 2 or any(listed.startswith(written) for listed in slot.listed):
            return b"", 0
        offsets = self._fitting(passages, slot).after(written[1:])
        text = passages.common_text(offsets, DRAFT_BYTES)
        if not text:
            return b"", 0
        return text, min(passages.next_end(offset) - offset for offset in offsets)

    def endings(self, passages: Passages, slot: Slot, written: bytes) -> Iterator[bytes]:
        """Yields ways to finish a string quoted from the source: each occurrence's shortest valid one."""
        for offset in self._fitting(passages, slot).after(written[1:]):
            start = offset - len(written) + 1
            if end := self._valid_end(
                passages, slot, start, max(offset, start + 1), offset + LOOKAHEAD_BYTES
            ):
                yield passages.text[offset:end] + b'"'

    def _opening(self, passages: Passages, slot: Slot) -> Bitmask:
        wrong = []
        for token, piece in self._tokens.with_quote:
            body, closer, _ = piece[piece.index(b'"') + 1 :].partition(b'"')
            is_closed = bool(closer) and not body.endswith(b"\\")
            if not self.admits(passages, slot, b'"' + body + closer, is_closed):
                wrong.append(token)
        return ~mask_of(wrong, self._words)

    def _inside(self, passages: Passages, slot: Slot, written: bytes) -> Bitmask:
        index, text = self._tokens, passages.text
        tokens: list[int] = []
        if self.admits(passages, slot, written + b'"', is_closed=True):
            tokens += index.starting_with(b'"')
        for listed in slot.listed:
            if listed.startswith(written):
                tokens += index.along(listed[len(written) :])
        walked = b"\xff"
        for offset in self._fitting(passages, slot).after(written[1:]):
            # The offsets are sorted by their text, so neighbours often have the same tokens.
            if text.startswith(walked, offset):
                continue
            for end in range(offset + 1, len(text) + 1):
                walked = text[offset:end]
                if not index.has_prefix(walked):
                    break
                tokens += index.equal_to(walked)
                if walked in index.before_quote and passages.is_end(end):
                    tokens += index.before_quote[walked]
            else:
                walked = b"\xff"
        return mask_of(tokens, self._words)

    def _fitting(self, passages: Passages, slot: Slot) -> Passages:
        """Returns the passages without those that can't meet the string's lengths and patterns."""
        if not is_restricted(slot):
            return passages
        return passages.memo(slot, lambda: self._filter(passages, slot))

    def _filter(self, passages: Passages, slot: Slot) -> Passages:
        schema = json.dumps({"anyOf": [form.keywords for form in slot.quotes]})
        matcher = byte_backends().backend("llguidance").compile(Source("llguidance", "json_schema", schema))()
        of_byte = byte_backends().tokens.of_byte
        matcher.accept(of_byte[QUOTE])
        steps = 0

        def can_fit(start: int) -> bool:
            nonlocal steps
            if steps > MAX_LOOKAHEAD_STEPS:
                return True
            taken, fits = 0, False
            for byte in passages.text[start : start + LOOKAHEAD_BYTES]:
                if fits or not matcher.accept(of_byte[byte]):
                    break
                taken += 1
                if passages.is_end(start + taken) and matcher.accept(of_byte[QUOTE]):
                    matcher.rollback(1)
                    fits = self._is_valid(slot, passages.text[start : start + taken])
            matcher.rollback(taken)
            steps += taken + 1
            return fits or taken == LOOKAHEAD_BYTES

        return passages.starting_where(can_fit)

    def _valid_end(self, passages: Passages, slot: Slot, start: int, first: int, last: int) -> int | None:
        ends = passages.ends[bisect_right(passages.ends, first - 1) : bisect_right(passages.ends, last)]
        return next((end for end in ends if self._is_valid(slot, passages.text[start:end])), None)

    def _is_valid(self, slot: Slot, passage: bytes) -> bool:
        return not is_restricted(slot) or self._validator.admits(slot.nodes, json.loads(b'"%s"' % passage))


def is_restricted(slot: Slot) -> bool:
    """Whether a string quoted from the source also has lengths or patterns, which a passage may fail."""
    return any(len(form.keywords) > 1 or form.unmasked for form in slot.quotes)


def _may_be_empty(passages: Passages, slot: Slot) -> bool:
    """Whether a quoted string may be empty: only if the source is, and the schema lists no other value."""
    return not passages.text and not slot.listed
