"""Computes the mask cache's key for a position in a JSON document: only what decides the next mask.

Finished values are left out, as is the text of a string or a number that may be anything. So the replies
under one schema pass through the same few keys.
"""

import re
from collections.abc import Hashable
from typing import NamedTuple

from formwork.grammar.json.checker import Progress
from formwork.grammar.json.frames import Frame
from formwork.grammar.json.lexer import LexerState, Mode
from formwork.grammar.schema.forms import ArrayForm, Slot

MAX_KEY_BYTES = 8192
"""The largest grammar state whose mask is cached. Larger ones, as in a map of many keys, seldom recur."""
_PART_BYTES = 80
"""The estimated bytes of each open container or key in a cached grammar state, beside its text."""
_DIGITS = re.compile(rb"(?<=\.)\d+|[1-9]\d*")


class StateKey(NamedTuple):
    containers: Hashable
    lexed: LexerState
    scalar: bytes
    """The JSON key or value that is being read, as far as its text affects the next mask."""
    in_free_string: bool
    size: int
    """The estimated memory, in bytes, of this key into the cache of masks."""


def state_key(state: Progress, text: bytearray) -> StateKey | None:
    """Returns the mask cache's key for the current JSON position, or None if it can't be cached.

    It can't in a union of containers, nor in a bounded string or number, where more of the text may matter.
    """
    scan, lexed = state.scan, state.lexed
    if lexed.mode is Mode.DONE:
        return StateKey((), lexed, bytes(text[state.offset :]), False, len(text) - state.offset)
    scalar, slot, in_free_string = b"", scan.frame.member, False
    if scan.scalar is not None:
        kind = "string" if lexed.mode is Mode.STRING else "number" if lexed.mode is Mode.NUMBER else None
        if slot is None or kind not in slot.types:
            scalar = bytes(text[scan.scalar :])
        elif not _is_free(slot, kind) or (kind == "string" and lexed.run):
            return None
        elif not (in_free_string := kind == "string"):
            scalar = _DIGITS.sub(b"1", text[scan.scalar :])
    size = len(scalar) + sum(map(_size, scan.frame.outwards()))
    containers = None if size > MAX_KEY_BYTES else _containers(scan.frame)
    return None if containers is None else StateKey(containers, lexed, scalar, in_free_string, size)


def _size(frame: Frame) -> int:
    keys = () if frame.is_array else frame.seen
    parts = _PART_BYTES * (1 + len(keys))
    return parts if parts > MAX_KEY_BYTES else parts + sum(len(str(key)) for key in keys)


def _is_free(slot: Slot, kind: str | None) -> bool:
    is_unbounded = all(form.keywords.keys() <= {"type"} for form in slot.forms if form.type == kind)
    return is_unbounded and all(value is None or isinstance(value, bool) for value in slot.values)


def _containers(frame: Frame) -> Hashable | None:
    if frame.parent is None:
        return frame.has_value
    form, slot = frame.forms[0], frame.slot
    is_alone = [other for other in slot.forms if other.type == form.type] == [form]
    if not is_alone or slot.lists_containers:
        return None
    if (outer := _containers(frame.parent)) is None:
        return None
    if not isinstance(form, ArrayForm):
        return outer, frame.has_value, frame.seen, frame.member and frame.key
    if form.contains is not None:
        return None
    return outer, frame.has_value, min(frame.members, max(len(form.prefix), form.fewest, form.most or 0, 1))
