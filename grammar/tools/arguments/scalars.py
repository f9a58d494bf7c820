"""Translates a tool argument's raw strings, and its JSON or Python literals, to JSON."""

import re

from formwork.grammar.schema.reading.values import json_string

_WORDS = {b"true": b"true", b"True": b"true", b"false": b"false", b"False": b"false"}
_WORDS |= {b"null": b"null", b"None": b"null"}
_UNESCAPED = re.compile(rb'[^"\\\x00-\x1f]+')
_NUMBER_PART = re.compile(rb"[-+.eE0-9]+")


def read_raw(text: bytes, closers: tuple[bytes, ...]) -> tuple[bytes, int, bool] | None:
    """Translates the next piece of an unescaped string argument that ends at one of `closers`.

    Returns its JSON, its length, and whether the string ended. A piece is a run that JSON holds as it is, one
    character that it escapes, or the closer.
    """
    end = min(start_of(closer, text) for closer in closers)
    if end == 0:
        return next(((b'"', len(closer), True) for closer in closers if text.startswith(closer)), None)
    if run := _UNESCAPED.match(text, 0, end):
        return run[0], run.end(), False
    return json_string(text[:1].decode())[1:-1], 1, False


def read_scalar(text: bytes) -> tuple[bytes, int] | None:
    """Reads a literal or part of a number, and returns its JSON and its length. None inside a literal."""
    if number := _NUMBER_PART.match(text):
        return number[0], number.end()
    return next(((word, len(spelled)) for spelled, word in _WORDS.items() if text.startswith(spelled)), None)


def start_of(marker: bytes, text: bytes) -> int:
    """Finds where a marker starts in a text, even if cut off at its end. Else returns the text's length."""
    if (start := text.find(marker)) >= 0:
        return start
    start = text.find(marker[:1], max(len(text) - len(marker), 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[:1], start + 1)
    return len(text) if start < 0 else start
