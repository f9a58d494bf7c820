"""Decides where in a JSON reply the model may break the schema, so that its text can be rewritten."""

import re
from bisect import bisect_left
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

from formwork.engine.values.policy import ValuePolicy
from formwork.engine.values.rewriting.forms import FreeNumber, FreeString, OwnForm
from formwork.engine.values.rewriting.slips import (
    UNFINISHED_ESCAPE,
    Escape,
    InnerQuote,
    JoinedLines,
    OtherCase,
    has_open_quote,
)
from formwork.engine.values.rewriting.spellings import Shape, shape_of
from formwork.engine.values.rewriting.tokens import FreeTokens, free_tokens
from formwork.engine.values.strings import string_at
from formwork.grammar.guides.layout import QUOTE
from formwork.grammar.guides.passages import Passages
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.protocols import Bitmask
from formwork.grammar.schema.forms import Slot

CONTEXT_BYTES = 24
"""How many of a JSON string's last bytes must be in the source text for the string to count as copied."""
MAX_RESTS = 32
"""The most numbers or words in the source text that are examined as continuations of a value."""

_HALF_DAY = re.compile(r"\d\s*[ap]\.?m\b", re.IGNORECASE)
_EARLY_HOUR = re.compile(rb'"(?:0[1-9]|1[0-2])(?::\d\d){0,2}')
_LEADING_YEAR = re.compile(r"(?<![0-9])([0-9]{4})(?=[^-0-9] ?[0-9])")
# Digits and their separators, with the word or sign that follows.
_NUMBER = re.compile(
    r"[0-9]+(?>(?:[,.'\u2019][0-9]+| [0-9]{3}(?![0-9]))*)(?:,-| ?[^\s0-9,.;:\"{}\[\]]{1,12})?"
)
# More letters, another word, or a sign as in `C++` and `B-`.
_GOES_ON = re.compile(r" ?\w|[-+#*\u2212]")
_shapes: WeakKeyDictionary[Slot, Shape | None] = WeakKeyDictionary()

_Fields = tuple[ValuePolicy, int, Hashable, bool, FreeTokens, str, int | None]
_SlipFields = tuple[*_Fields, int]
_ValueFields = tuple[*_Fields, Slot, Callable[[Any], bool]]


class Places:
    """Finds the places in one JSON reply where the model may break the schema, to be rewritten afterwards."""

    def __init__(self, policy: ValuePolicy) -> None:
        self._policy = policy
        self._source = policy.reply.request.source
        self._tokens = free_tokens(policy.reply.vocabulary)

    def at(self, cursor: JsonCursor) -> list[OwnForm]:
        scan, text = cursor.scan, cursor.text
        passages, slot, last = scan.passages, scan.slot, scan.frame.last
        if passages is None or scan.frame.in_listed:
            return []
        if scan.scalar is not None:
            if slot is None:
                return []
            if text[scan.scalar] == QUOTE:
                return self._in_string(cursor, passages, slot, scan.scalar)
            return self._after_digits(cursor, slot, scan.scalar)
        if last and len(text) - last.end <= 2 and text[last.end :] in (b"", b",", b" ", b", "):
            if text[last.start] == QUOTE:
                found = self._after_string(cursor, passages, last.slot, last.start, last.end - 1)
            else:
                found = self._after_digits(cursor, last.slot, last.start)
            if found:
                return found
        return self._before_value(cursor, slot) if slot else []

    @cached_property
    def _numbers(self) -> list[bytes]:
        """Returns the numbers in the source, as sorted texts."""
        source = self._source.replace("\xa0", " ").replace("\u202f", " ")
        return sorted({number.encode(errors="replace") for number in _NUMBER.findall(source)})

    @cached_property
    def _lowercase(self) -> str:
        return self._source.lower()

    @cached_property
    def _has_half_days(self) -> bool:
        return bool(_HALF_DAY.search(self._source))

    @cached_property
    def _leading_years(self) -> set[bytes]:
        return {year.encode() for year in _LEADING_YEAR.findall(self._source)}

    @cached_property
    def _has_quotes(self) -> bool:
        return '"' in self._source

    def _before_value(self, cursor: JsonCursor, slot: Slot) -> list[OwnForm]:
        start = len(cursor.text)
        if "number" in slot.types and "string" not in slot.types and not slot.lists_strings:
            return [FreeNumber(*self._value(cursor, slot, start, cursor.pointer, False), None)]
        if slot.quotes:
            return [self._escape(cursor, start, start, self._tokens.opening_escape)]
        shape = _shape(cursor, slot)
        if shape or ("string" not in slot.types and len(slot.listed) > 1 and slot.lists_strings):
            place = self._value(cursor, slot, start, cursor.pointer, False)
            return [FreeString(*place, shape, False)]
        return []

    def _in_string(self, cursor: JsonCursor, passages: Passages, slot: Slot, start: int) -> list[OwnForm]:
        written, end = cursor.written, len(cursor.text)
        if slot.takes_any_string and not self._has_quotes and b"\\" not in written:
            escape = self._escape(cursor, end, start, self._tokens.unknown_escape)
            escape.is_steady = True
            return [escape]
        is_listed = "string" not in slot.types
        shape = None if is_listed or slot.quotes else _shape(cursor, slot)
        if shape or (is_listed and len(slot.listed) > 1):
            if shape:
                doubt = shape.is_time and bool(_EARLY_HOUR.fullmatch(written)) and self._has_half_days
                # A forced run would add the hyphen where the model is about to copy `2026/01/17`.
                doubt |= written[1:] in self._leading_years
            else:
                doubt = self._goes_on_otherwise(written, slot)
            return [FreeString(*self._value(cursor, slot, start, cursor.pointer, doubt), shape, True)]
        if is_listed:
            return []
        if b"\\" in written[-12:] and (unfinished := UNFINISHED_ESCAPE.search(written)):
            return [self._escape(cursor, start + unfinished.start(1), start, self._tokens.in_string)]
        is_narrow = bool(slot.quotes) or _is_patterned(slot)
        escape = self._escape(
            cursor, end, start, self._tokens.escape if is_narrow else self._tokens.unknown_escape
        )
        if has_open_quote(written) or any(
            self._precedes_quote(passages, written + gap) for gap in (b"", b" ")
        ):
            return [InnerQuote(*self._slip(cursor, InnerQuote, end, start), written, None), escape]
        if not slot.quotes:
            return [escape]
        other_case = OtherCase(*self._slip(cursor, OtherCase, end, start), written, passages)
        if written != b'"' and passages.line_ends.intersection(passages.after(written[1:])):
            return [JoinedLines(*self._slip(cursor, JoinedLines, end, start)), other_case, escape]
        return [other_case, escape]

    def _goes_on_otherwise(self, written: bytes, slot: Slot) -> bool:
        """Whether the source text has the start of an enum's string, but goes on differently, or further.

        A forced run would make `refunded` of `refused`, and `paid` of `paid in part`.
        """
        if not (head := string_at(written).lower()):
            return False
        source, start = self._lowercase, -1
        for _ in range(MAX_RESTS):
            if (start := source.find(head, start + 1)) < 0:
                return False
            if start and source[start - 1].isalpha() and source[start - 1].isascii():
                continue
            values = (string_at(each).lower() for each in slot.listed if each.startswith(written))
            ends = (start + len(value) for value in values if source.startswith(value, start))
            if all(_GOES_ON.match(source, end) for end in ends):
                return True
        return True

    def _after_string(
        self, cursor: JsonCursor, passages: Passages, slot: Slot, start: int, quote: int
    ) -> list[OwnForm]:
        before = bytes(cursor.text[start:quote])
        if "string" not in slot.types or not (
            before.endswith((b" ", b"(")) or has_open_quote(before) or self._precedes_quote(passages, before)
        ):
            return []
        place = self._place(cursor, quote, (InnerQuote.__name__, quote), True, _last_pointer(cursor))
        return [InnerQuote(*place, start, before, bytes(cursor.text[quote + 1 :]))]

    def _after_digits(self, cursor: JsonCursor, slot: Slot, start: int) -> list[OwnForm]:
        digits = bytes(cursor.text[start:]).removeprefix(b"-")
        if not digits[:1].isdigit():
            return []
        rests, is_open = self._rests_of(digits), digits[-1:].isdigit()
        if not rests and not is_open:
            return []
        # A forced run would go on to the next key where the source's number has a separator.
        doubt = digits.endswith(b",") or any(rest[:1] in b",'0123456789" for rest in rests)
        pointer = cursor.pointer if start == cursor.scan.scalar else _last_pointer(cursor)
        return [FreeNumber(*self._value(cursor, slot, start, pointer, doubt), rests, is_open)]

    def _rests_of(self, digits: bytes) -> list[bytes]:
        """Returns how the source text's numbers continue after these digits, except by more legal digits."""
        numbers = self._numbers
        takes_digits = digits[-1:].isdigit() and digits != b"0"
        rests = []
        for low, high in ((b"\x00", b"0"), (b":", b"\xff")) if takes_digits else ((b"\x00", b"\xff"),):
            first, last = bisect_left(numbers, digits + low), bisect_left(numbers, digits + high)
            rests += [number[len(digits) :] for number in numbers[first : min(last, first + MAX_RESTS)]]
        return rests

    def _precedes_quote(self, passages: Passages, written: bytes) -> bool:
        """Whether the source text has a `"` right after this string, other than one that closes a pair."""
        if not self._has_quotes:
            return False
        body = written[1:]
        return body[-CONTEXT_BYTES:] + b'\\"' in passages.text and b'\\"' + body + b'\\"' not in passages.text

    def _escape(self, cursor: JsonCursor, start: int, string_start: int, starters: Bitmask) -> Escape:
        return Escape(*self._slip(cursor, Escape, start, string_start), starters, self._source)

    def _slip(self, cursor: JsonCursor, kind: type, start: int, string_start: int) -> _SlipFields:
        return *self._place(cursor, start, (kind.__name__, start), False, cursor.pointer), string_start

    def _value(self, cursor: JsonCursor, slot: Slot, start: int, pointer: str, doubt: bool) -> _ValueFields:
        """Returns the arguments for relaxing the mask over a value, keyed so that it is rewritten once."""
        place = self._place(cursor, start, (cursor.call, pointer), doubt, pointer)
        return *place, slot, partial(_admits, cursor, slot)

    def _place(self, cursor: JsonCursor, start: int, key: Hashable, doubt: bool, pointer: str) -> _Fields:
        return self._policy, start, key, doubt, self._tokens, pointer, cursor.call


def _last_pointer(cursor: JsonCursor) -> str:
    """Returns the JSON pointer of the member that has just ended."""
    frame = cursor.scan.frame
    return frame.member_pointer(frame.members - 1)


def _admits(cursor: JsonCursor, slot: Slot, value: Any) -> bool:
    """Whether the schema allows a value at this place.

    Where several schemas were merged, there are no subschemas to validate against, and the token mask decides
    the rest.
    """
    if isinstance(value, str) and "string" not in slot.types:
        return value in slot.values
    return not slot.nodes or cursor.validator.admits(slot.nodes, value)


def _is_patterned(slot: Slot) -> bool:
    return any("allOf" in form.keywords for form in slot.forms)


def _shape(cursor: JsonCursor, slot: Slot) -> Shape | None:
    if slot not in _shapes:
        admits = partial(cursor.validator.admits, slot.nodes)
        _shapes[slot] = shape_of(admits) if _is_patterned(slot) else None
    return _shapes[slot]
