"""Checks generated JSON for what the backend's mask can't enforce: layout, quotes and schema keywords."""

import json
from bisect import bisect_left
from typing import NamedTuple

from formwork.grammar.backends import Backends
from formwork.grammar.errors import ConstraintUnmet, InvalidDocument
from formwork.grammar.guides.checker import Violation
from formwork.grammar.guides.passages import Passages
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.frames import Frame, Scan
from formwork.grammar.json.lexer import LexerState, Mode, lexer_for
from formwork.grammar.json.quotes import Quotes
from formwork.grammar.json.scanner import Failed, Scanner
from formwork.grammar.prefixes import common_prefix
from formwork.grammar.protocols import Bitmask
from formwork.grammar.schema.plan import Plan
from formwork.grammar.schema.reading.values import json_string
from formwork.grammar.vocabulary.tokens import forbid

# A global is read several times as fast as an enum's attribute.
_DONE, _NUMBER = Mode.DONE, Mode.NUMBER
_LOOSE_MODES = {Mode.VALUE, Mode.OPENER}


class Progress(NamedTuple):
    start: int
    offset: int
    loose: int
    """The offset of the reply's trailing digits or whitespace, which a dead end may still roll back."""
    lexed: LexerState
    scan: Scan


class JsonChecker:
    """The value checker of one JSON schema. It stops reading where a root string or container closes."""

    def __init__(self, plan: Plan, backends: Backends) -> None:
        self.identity = object()
        """An object that identifies this compiled schema in caches, without keeping it alive."""
        self.has_quotes = any(slot.quotes for slot in plan.slots)
        self._slots = plan.slots
        self._tokens = backends.tokens
        self.lexer = lexer_for(backends, plan.whitespace, plan.max_digits)
        self._validator = plan.validator()
        self._quotes = Quotes(backends, self._validator)
        self._scanner = Scanner(plan, self._validator, self._quotes)

    def begin(self, offset: int, passages: Passages | None = None) -> Progress:
        return Progress(offset, offset, offset, LexerState(), self._scanner.begin(offset, passages))

    def advance(self, state: Progress, text: bytearray, end: int) -> Progress | Violation:
        start, offset, loose, before, scan = state
        lexed = self.lexer.after(before, bytes(text[offset:end]))
        if lexed is None:
            return Violation(
                ConstraintUnmet("The reply's whitespace, digits or nesting ran past their bounds."), end
            )
        if lexed.mode is _DONE:
            ends = range(offset, end + 1)
            end = next(n for n in ends if self.lexer.after(before, bytes(text[offset:n])) == lexed)
        try:
            scan = self._scanner.read(scan, text, end)
        except Failed as failure:
            return failure.violation
        # Only digits and whitespace are loose.
        if not (lexed.mode is _NUMBER or (lexed.run and lexed.mode in _LOOSE_MODES)):
            loose = end
        return Progress(start, end, loose, lexed, scan)

    def finish(self, state: Progress, text: bytearray) -> Violation | None:
        try:
            self._scanner.finish(state.scan, text, state.offset)
        except Failed as failure:
            return failure.violation
        blame = self._validator.objection((0,), json.loads(text[state.start : state.offset].decode()))
        if blame is None:
            return None
        message = f"The finished document failed its last validation: it breaks {blame}."
        return Violation(InvalidDocument(message, blame.pointer, blame.keyword), state.offset)

    def narrow(self, state: Progress, text: bytearray, mask: Bitmask) -> None:
        self.lexer.narrow(state.lexed, mask)
        self.narrow_by_values(state, text, mask)

    def narrows_by_values(self, state: Progress) -> bool:
        """Whether the next mask may depend on the source text, or on a `uniqueItems` array's items."""
        frame = state.scan.frame
        slot = frame.member
        return slot is not None and bool(slot.quotes or (not slot.forms and frame.seen and frame.unique))

    def narrow_by_values(self, state: Progress, text: bytearray, mask: Bitmask) -> None:
        if not self.narrows_by_values(state):
            return
        scan = state.scan
        written = b"" if scan.scalar is None else bytes(text[scan.scalar :])
        if written[:1] in b'"' and (quoted := scan.quoted):
            mask &= self._quotes.mask(*quoted, written)
        if written and scan.frame.seen:
            self._forbid_repeats(scan.frame, written, mask)

    def held(self, state: Progress) -> int:
        return min(state.loose, self._scanner.held(state.scan))

    def cursor(self, state: Progress, text: bytearray, call: int | None = None) -> JsonCursor:
        return JsonCursor(state.scan, text, call, self._slots, self._quotes, self._validator)

    def between_values(self, state: Progress) -> bool:
        return state.lexed.mode not in (Mode.STRING, Mode.DONE)

    def _forbid_repeats(self, frame: Frame, written: bytes, mask: Bitmask) -> None:
        """Masks out the enum strings that a `uniqueItems` array already has."""
        if frame.member is None or not frame.unique or not frame.member.is_listed:
            return
        taken = {json_string(item) for item in frame.seen if isinstance(item, str)}
        free = sorted(text for text in frame.member.listed if text.startswith(b'"') and text not in taken)
        for string in (string for string in taken if string.startswith(written)):
            index = bisect_left(free, string)
            shared = [len(common_prefix([string, other])) for other in free[max(index - 1, 0) : index + 1]]
            forbid(mask, self._tokens.starting_with(string[len(written) : max(shared, default=0) + 1]))
