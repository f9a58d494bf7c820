"""Reads the JSON keys and values of an unfinished reply, for drafting.

This is guesswork over text that need not be JSON. A wrong answer costs a wrong draft, no more.
"""

import re
from typing import NamedTuple

MAX_FIELD_BYTES = 1024

_OPEN_NUMBER = re.compile(rb"(?:^|[\[,])\s*(-?[\d.]*)\Z")
_CLOSED_SCALAR = re.compile(rb'"((?>(?:[^"\\]++|\\.)*))"\s*([:,\]}])|(?<![\d.])(-?\d[\d.]*+)(?=[\s,\]}])|"')


class Field(NamedTuple):
    key: bytes
    """The last key in the reply."""
    value: bytes | None = None
    """The text so far of the string or number that the reply is writing. None outside of one."""
    quoted: bool = False


class Closed(NamedTuple):
    """A string or number that the reply has finished."""

    key: bytes
    text: bytes
    end: int
    """The offset in the reply at which the value ends, before any closing quote."""


def field_at_end(text: bytearray) -> Field:
    colon = text.rfind(b'":', -MAX_FIELD_BYTES)
    if colon < 0:
        return Field(b"")
    key, rest = bytes(text[text.rfind(b'"', 0, colon) + 1 : colon]), bytes(text[colon + 2 :])
    if rest in (b"", b" ", b' "'):
        return Field(key, b"", rest == b' "')
    parts = rest.replace(b'\\"', b"\\'").split(b'"')
    outside = b"".join(parts[::2])
    past_value = b"," in outside and outside.count(b"[") <= outside.count(b"]")
    if past_value or b"{" in outside or b"}" in outside:
        return Field(key)
    if len(parts) % 2 == 0:
        return Field(key, parts[-1], True)
    number = _OPEN_NUMBER.search(parts[0]) if len(parts) == 1 else None
    return Field(key, number[1] if number else None)


def read_values(text: bytearray, offset: int, key: bytes) -> tuple[list[Closed], int, bytes]:
    """Returns the JSON strings and numbers that end after `offset`, and the next call's offset and key."""
    if len(text) - offset > MAX_FIELD_BYTES:
        offset = max(text.rfind(b",", offset), len(text) - MAX_FIELD_BYTES)
    values = []
    for match in _CLOSED_SCALAR.finditer(text, offset):
        string, mark, number = match.groups()
        if mark == b":":
            key = string
        elif string or number:
            values.append(Closed(key, string or number, match.end(1 if string else 3)))
        elif string is None:
            return values, match.start(), key
        offset = match.end()
    return values, offset, key
