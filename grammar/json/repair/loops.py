"""Containers that would run to the token limit.

An array does where its items repeat in a cycle, more often than the schema or the source calls for. A
record does where the model goes on making up keys that neither of them has.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from formwork.grammar.guides.passages import Passages
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.frames import NOTHING_HELD, Frame, Member
from formwork.grammar.schema.forms import ANYTHING, ArrayForm, ObjectForm, Slot

MAX_PERIOD = 8
MIN_CYCLES = 3
MIN_BYTES = 128
"""A loop has repeated its cycle that often, and its repeats take this much text."""
MAX_REPEATS = 256
"""A source that calls for more is taken to call for any number."""
MAX_MADE_UP_KEYS = 32
MAX_MADE_UP_REPEATS = 8
"""Of those keys, so many may have a value that the record already has."""

_NUMBER_WORDS = {"four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10, "eleven": 11}
_NUMBER_WORDS |= {"twelve": 12, "dozen": 12, "teen": 19, "twenty": 29, "thirty": 39, "forty": 49, "fifty": 59}
"""The most that a number which has this word can be."""
_COUNT = re.compile(
    rf"(?<![\w.,:/-])(\d{{1,3}})(?= ?x\b| [a-z]{{3}})|(?:\b|(?=teen))({'|'.join(_NUMBER_WORDS)})\b"
)
_PART = re.compile(r"[^\n,;.!?]*\w[^\n,;.!?]*")


class Loop(NamedTuple):
    pointer: str
    end: int
    """The offset of the comma at which the container should close."""
    closer: bytes


def find_loop(cursor: JsonCursor, since: int) -> Loop | None:
    """A loop whose last member ended at `since` or later."""
    for frame in cursor.scan.frame.outwards():
        if not frame.last or frame.last.end < since:
            continue
        if (record := _long_record(frame)) and _has_run_away(cursor, frame.last, record):
            return Loop(frame.pointer, frame.last.separator, b"}")
        if frame.is_array and frame.members > MIN_CYCLES:
            for period, _, repeats in _cycles(frame, cursor.text):
                is_long = (
                    len(repeats) >= MIN_CYCLES * period
                    and frame.last.end - repeats[-1].separator >= MIN_BYTES
                )
                if is_long and (end := _end_of_loop(cursor, period, repeats)) is not None:
                    return Loop(frame.pointer, end, b"]")
    return None


def held_by_loops(cursor: JsonCursor) -> int:
    """The offset from which items repeat, or may be about to."""
    held, text = NOTHING_HELD, cursor.text
    for frame in cursor.scan.frame.outwards():
        if _long_record(frame) and not frame.has_value:
            held = min(held, frame.separator)
        if frame.is_array and frame.last:
            written = b"" if frame.has_value else text[frame.separator + 1 :].lstrip()
            for _, expected, repeats in _cycles(frame, text):
                if text.startswith(written, expected.start, expected.end) and (
                    repeats or not frame.has_value
                ):
                    held = min(held, repeats[-1].separator if repeats else frame.separator)
    return held


def _long_record(frame: Frame) -> ObjectForm | None:
    """The form of an object that declares keys and is silent on others, if it is at one of the others."""
    if frame.members < MAX_MADE_UP_REPEATS or not isinstance(form := frame.forms[0], ObjectForm):
        return None
    is_record = form.properties and form.rest == ANYTHING and not form.patterns
    return form if is_record and frame.key not in form.properties and frame.members >= form.fewest else None


def _has_run_away(cursor: JsonCursor, last: Member, record: ObjectForm) -> bool:
    passages = cursor.scan.passages or Passages("")
    members: list[Member] = [last]
    while members[-1].previous and len(members) < MAX_REPEATS:
        members.append(members[-1].previous)
    values: set[bytes] = set()
    made_up = repeats = 0
    for member in reversed(members):
        value = bytes(cursor.text[member.start : member.end])
        key = bytes(cursor.text[member.separator : member.start]).strip(b",: \t\r\n")
        if json.loads(key) not in record.properties and not _copies(
            passages, key.replace(b"_", b" ")
        ) + _copies(passages, key):
            made_up += 1
            repeats += value in values and value not in (b"true", b"false")
        values.add(value)
    return made_up > MAX_MADE_UP_KEYS or repeats > MAX_MADE_UP_REPEATS


def _cycles(frame: Frame, text: bytearray) -> Iterator[tuple[int, Member, list[Member]]]:
    """For each period: the item that would come again next, and the last items that repeat, latest first."""
    fewest = min(max(form.fewest, len(form.prefix)) for form in frame.forms if isinstance(form, ArrayForm))
    spare = min(frame.members - fewest, MAX_REPEATS + 1)
    expected = frame.last
    for period in range(1, MAX_PERIOD + 1):
        if expected is None or spare < 0:
            return
        repeats: list[Member] = []
        item, earlier = frame.last, expected.previous
        while (
            item
            and earlier
            and len(repeats) < spare
            and text[item.start : item.end] == text[earlier.start : earlier.end]
        ):
            repeats.append(item)
            item, earlier = item.previous, earlier.previous
        yield period, expected, repeats
        expected = expected.previous


def _end_of_loop(cursor: JsonCursor, period: int, repeats: list[Member]) -> int | None:
    """None while the source accounts for the repeats. As many as it has itself are kept."""
    passages = cursor.scan.passages or Passages("")
    cycle = [bytes(cursor.text[item.start : item.end]) for item in repeats[:period]]
    copies = min(_copies(passages, item) for item in cycle)
    called_for = max(copies * period, passages.memo(_stated_count, lambda: _stated_count(passages.source)))
    if _is_label(cursor.slots, repeats[0].slot):
        called_for = max(called_for, passages.memo(_PART, lambda: len(_PART.findall(passages.source))))
    if len(repeats) < called_for or called_for > MAX_REPEATS:
        return None
    return repeats[max(len(repeats) - 1 - max(copies - 1, 0) * period, 0)].separator


def _copies(passages: Passages, item: bytes) -> int:
    """How often the source has the item: for a container, the rarest of its values that the source has."""
    values = re.findall(rb'"((?:[^"\\]|\\.)*+)"(:?)|([-+.\w]+)', item)
    texts = [string or bare for string, colon, bare in values if not colon and (string or bare)]
    counts = passages.memo(item, lambda: [passages.count(text) for text in texts])
    return min(filter(None, counts), default=0)


def _stated_count(source: str) -> int:
    """The largest count that the source may be asking for, as in "20 times"."""
    counts = (int(digits) if digits else _NUMBER_WORDS[word] for digits, word in _COUNT.findall(source))
    return max((count for count in counts if count <= MAX_REPEATS), default=0)


def _is_label(slots: list[Slot], slot: Slot, depth: int = 3) -> bool:
    """Whether a value holds no free text. A model may give one such for each line or sentence."""
    return depth > 0 and all(
        form.type != "string"
        and all(_is_label(slots, slots[n], depth - 1) for n in form.members() if n != ANYTHING)
        for form in slot.forms
    )
