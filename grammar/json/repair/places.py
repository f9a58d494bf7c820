"""Decides where in a document the model may leave the required form."""

import re
from functools import partial
from weakref import WeakKeyDictionary

from formwork.grammar.guides.layout import QUOTE
from formwork.grammar.guides.passages import Passages
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.repair.dates import Shape, shape_of
from formwork.grammar.json.repair.free import (
    FreeNumber,
    FreeString,
    FreeValue,
    InnerQuote,
    NearQuote,
    has_open_quote,
)
from formwork.grammar.json.repair.numbers import formatted_numbers
from formwork.grammar.schema.forms import Slot

CONTEXT_BYTES = 24
"""A string is taken to be copying the source where this much of its end is there."""

_HALF_DAY = re.compile(r"\d\s*[ap]\.?m\b", re.IGNORECASE)
_EARLY_HOUR = re.compile(rb'"(?:0[1-9]|1[0-2])(?::\d\d){0,2}')
_shapes: WeakKeyDictionary[Slot, Shape | None] = WeakKeyDictionary()


def free_value(cursor: JsonCursor) -> FreeValue | None:
    scan, text = cursor.scan, cursor.text
    passages, slot, last = scan.passages, scan.slot, scan.frame.last
    if passages is None or scan.frame.in_listed:
        return None
    if scan.scalar is not None:
        if slot is None:
            return None
        if text[scan.scalar] == QUOTE:
            return _in_string(cursor, passages, slot, scan.scalar)
        return _after_digits(cursor, passages, slot, scan.scalar)
    if last and text[last.end :] in (b"", b",", b" ", b", "):
        if text[last.start] == QUOTE:
            found = _after_string(cursor, passages, last.slot, last.start, last.end - 1)
        else:
            found = _after_digits(cursor, passages, last.slot, last.start)
        if found:
            return found
    if slot and _takes_numbers_but_no_strings(slot):
        return FreeNumber(len(text), cursor.pointer, cursor.call, False, slot, passages.source, None)
    return None


def _in_string(cursor: JsonCursor, passages: Passages, slot: Slot, start: int) -> FreeValue | None:
    written = cursor.written
    is_listed = "string" not in slot.types
    shape = None if is_listed or slot.quotes else _shape(cursor, slot)
    if shape or (is_listed and len(slot.listed) > 1):
        may_be_half_day = bool(shape and _EARLY_HOUR.fullmatch(written) and not shape.has_date)
        doubt = may_be_half_day and passages.memo(_HALF_DAY, lambda: bool(_HALF_DAY.search(passages.source)))
        return FreeString(start, cursor.pointer, cursor.call, doubt, slot, shape)
    if is_listed:
        return None
    if (
        has_open_quote(written)
        or _precedes_quote(passages, written)
        or _precedes_quote(passages, written + b" ")
    ):
        return InnerQuote(len(cursor.text), cursor.pointer, cursor.call, False, written, None)
    return (
        NearQuote(len(cursor.text), cursor.pointer, cursor.call, False, written, passages)
        if slot.quotes
        else None
    )


def _after_string(
    cursor: JsonCursor, passages: Passages, slot: Slot, start: int, quote: int
) -> FreeValue | None:
    before = bytes(cursor.text[start:quote])
    is_doubtful = before.endswith((b" ", b"(")) or has_open_quote(before) or _precedes_quote(passages, before)
    if not is_doubtful or "string" not in slot.types:
        return None
    return InnerQuote(
        quote, _pointer_of(cursor, start), cursor.call, True, before, bytes(cursor.text[quote + 1 :])
    )


def _after_digits(cursor: JsonCursor, passages: Passages, slot: Slot, start: int) -> FreeValue | None:
    if cursor.text[start] not in b"-0123456789":
        return None
    numbers = passages.memo(formatted_numbers, partial(formatted_numbers, passages.source))
    rests = numbers.get(bytes(cursor.text[start:]).removeprefix(b"-"))
    if rests is None:
        return None
    return FreeNumber(start, _pointer_of(cursor, start), cursor.call, True, slot, passages.source, rests)


def _pointer_of(cursor: JsonCursor, start: int) -> str:
    """Of the present or the last member, whichever starts here."""
    frame = cursor.scan.frame
    return frame.member_pointer(frame.members - (start != cursor.scan.scalar))


def _precedes_quote(passages: Passages, written: bytes) -> bool:
    """Whether the source has a `"` after this text, other than as the second of a pair around it."""
    if '"' not in passages.source:
        return False
    body = written[1:]
    return body[-CONTEXT_BYTES:] + b'\\"' in passages.text and b'\\"' + body + b'\\"' not in passages.text


def _shape(cursor: JsonCursor, slot: Slot) -> Shape | None:
    if slot not in _shapes:
        is_patterned = any("allOf" in form.keywords for form in slot.forms)
        _shapes[slot] = shape_of(partial(cursor.validator.admits, slot.nodes)) if is_patterned else None
    return _shapes[slot]


def _takes_numbers_but_no_strings(slot: Slot) -> bool:
    return (
        "number" in slot.types
        and "string" not in slot.types
        and not any(b'"' in text for text in slot.listed)
    )
