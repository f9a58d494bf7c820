"""Strings in which the model repeats a description that it was shown, and gives no value."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from formwork.grammar.guides.layout import QUOTE
from formwork.grammar.guides.passages import Passages
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.frames import NOTHING_HELD
from formwork.grammar.schema.forms import Slot
from formwork.grammar.schema.reading.values import json_string

MIN_WORDS = 5
"""The start of a description is an echo if it has this many words. A whole one always is."""

_PLAIN_KEYWORDS = {"type", "minLength", "maxLength"}


class Echo(NamedTuple):
    pointer: str
    start: int
    end: int
    beginning: bytes
    """The string's opening quote and first words, up to the first that the source doesn't begin with."""
    may_be_null: bool


class Echoes:
    def __init__(self, descriptions: Sequence[str]) -> None:
        self._descriptions = sorted({_folded(json_string(text)[1:-1]) for text in descriptions})

    def find(self, cursor: JsonCursor, since: int) -> Echo | None:
        """An echo that ended after `since`."""
        for frame in cursor.scan.frame.outwards():
            last = frame.last
            if not last or last.end <= since or cursor.text[last.start] != QUOTE or not _is_free(last.slot):
                continue
            string = bytes(cursor.text[last.start : last.end])
            body, passages = _folded(string[1:-1]), cursor.scan.passages or Passages("")
            description = self._starting_with(body)
            is_echo = description and (description == body or len(body.split()) >= MIN_WORDS)
            if is_echo and string not in last.slot.listed and not passages.count(body):
                pointer = frame.member_pointer(frame.members - 1)
                beginning = b'"' + _beginning(string[1:-1], passages)
                return Echo(pointer, last.start, last.end, beginning, b"null" in last.slot.listed)
        return None

    def held(self, cursor: JsonCursor) -> int:
        """The offset of an open string that may yet be an echo."""
        start, slot, written = cursor.scan.scalar, cursor.scan.slot, cursor.written
        if start is None or slot is None or written[:1] != b'"' or not _is_free(slot):
            return NOTHING_HELD
        return start if self._starting_with(_folded(written[1:])) else NOTHING_HELD

    def _starting_with(self, text: bytes) -> bytes:
        index = bisect_left(self._descriptions, text)
        found = self._descriptions[index] if index < len(self._descriptions) else b""
        return found if found.startswith(text) else b""


def _folded(text: bytes) -> bytes:
    return text.lower().rstrip(b". ")


def _is_free(slot: Slot) -> bool:
    """Whether another string can always take an echo's place."""
    strings = [form for form in slot.forms if form.type == "string"]
    return bool(strings) and all(
        form.keywords.keys() <= _PLAIN_KEYWORDS and not form.is_quote and not form.is_validated
        for form in strings
    )


def _beginning(body: bytes, passages: Passages) -> bytes:
    heads = (body[: word.end()] for word in re.finditer(rb"\S+", body))
    return next((head for head in heads if not passages.has_prefix(head)), body)
