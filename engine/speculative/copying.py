"""Where in the prompt a JSON value is being copied from.

All of this is guesswork over text that need not be JSON. A wrong answer costs a wrong draft, no more.
"""

import re
from collections.abc import Hashable
from typing import NamedTuple

from formwork.engine.speculative.history import History
from formwork.engine.speculative.word_starts import WordStarts

USUAL_SCORE = 0.3
MAX_FIELD_BYTES = 1024
MAX_GAP_BYTES = 8
MAX_OCCURRENCES = 32

_OPEN_NUMBER = re.compile(rb"(?:^|[\[,])\s*(-?[\d.]*)\Z")
_CLOSED_SCALAR = re.compile(rb'"((?:[^"\\]|\\.)*+)"\s*([:,\]}])|(?<![\d.])(-?\d[\d.]*+)(?=[\s,\]}])|"')
_WORD_BREAK = re.compile(rb"[_-]|(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(rb"\w+")
_PUNCTUATION = re.compile(rb"\W*")


class Field(NamedTuple):
    key: bytes
    """The last key in the reply."""
    value: bytes | None = None
    """The string or number so far. None outside of one."""
    quoted: bool = False
    previous_item: bytes = b""


def field_at_end(text: bytearray) -> Field:
    colon = text.rfind(b'":', -MAX_FIELD_BYTES)
    if colon < 0:
        return Field(b"")
    key = bytes(text[text.rfind(b'"', 0, colon) + 1 : colon])
    parts = bytes(text[colon + 2 :]).replace(b'\\"', b"\\'").split(b'"')
    outside = b"".join(parts[::2])
    past_value = b"," in outside and outside.count(b"[") <= outside.count(b"]")
    if past_value or b"{" in outside or b"}" in outside:
        return Field(key)
    if len(parts) % 2 == 0:
        return Field(key, parts[-1], quoted=True, previous_item=parts[-3] if len(parts) > 2 else b"")
    number = _OPEN_NUMBER.search(parts[0]) if len(parts) == 1 else None
    return Field(key, number[1] if number else None)


class Copier:
    """Learns what marks the start of a field's value, in this reply and for later ones."""

    def __init__(self, prompt: bytes, history: History, tenant: Hashable, schema: Hashable) -> None:
        self.prompt = prompt
        self._lowered = prompt.lower().replace(b"\n", b" ")
        self._history = history
        self._tenant = tenant
        self._schema = schema
        self._starts = WordStarts(prompt)
        self._ranked: dict[bytes, list[tuple[float, int]]] = {}
        self._studied = 0
        self._key = b""
        self._last_value_end = len(prompt)

    def sources(self, field: Field) -> dict[str, int]:
        """Offsets at which the value may start, by the reason for thinking so."""
        after = self._last_value_end
        starts = {}
        if field.previous_item and (item := self._locate(field.previous_item, after)) >= 0:
            after = item + len(field.previous_item)
            starts["listed"] = self._skip_punctuation(after)
        value = (field.value or b"").lower()
        for score, start in self._likely_starts(field.key):
            if self._lowered.startswith(value, start):
                starts["usual" if value or score > USUAL_SCORE else "plausible"] = start
                break
        gap = self._history.key_gaps.get(hash(self._tenant))
        if gap and (end := self._after_key(field.key, gap, after)) >= 0:
            starts["named"] = end
        elif (end := self._after_key(field.key, b"", after)) >= 0:
            starts["named"] = self._skip_punctuation(end)
        if not value:
            return starts
        for name, start in starts.items():
            if self._lowered.startswith(value, start):
                return {name: start}
        if (found := self._locate(value, after)) >= 0:
            return {"found": found}
        # The value has left the prompt's text, but its last words may have come back to it.
        for ending in _endings(value):
            if (found := self._locate(ending, after)) >= 0:
                return {"resumed": found + len(ending) - len(value)}
        return {}

    def study(self, text: bytearray) -> None:
        """Learn from the values that the reply has closed since the last call."""
        if len(text) - self._studied > MAX_FIELD_BYTES:
            self._studied = max(text.rfind(b",", self._studied), len(text) - MAX_FIELD_BYTES)
        for match in _CLOSED_SCALAR.finditer(bytes(text[self._studied :])):
            if match[0] == b'"':
                self._studied += match.start()
                return
            if match[2] == b":":
                self._key = match[1]
            elif value := match[1] or match[3]:
                self._learn_cues(value)
        # An unfinished number is looked at again.
        self._studied = max(self._studied, len(text.rstrip(b"-.0123456789")))

    def _learn_cues(self, value: bytes) -> None:
        ranked = (start for _, start in self._likely_starts(self._key))
        start = next((each for each in ranked if self._lowered.startswith(value.lower(), each)), -1)
        start = start if start >= 0 else self._locate(value, self._last_value_end, whole=True)
        if start < 0:
            return
        self._last_value_end = start + len(value)
        place = hash((self._tenant, self._schema, self._key))
        self._history.start_marks[place] = self._starts.learn(self._history.start_marks.get(place, {}), start)
        before = self._lowered[max(start - 64, 0) : start]
        for name in _names_of(self._key):
            _, found, gap = before.rpartition(name)
            if found and len(gap) <= MAX_GAP_BYTES:
                self._history.key_gaps[hash(self._tenant)] = gap

    def _likely_starts(self, key: bytes) -> list[tuple[float, int]]:
        if key not in self._ranked:
            marks = self._history.start_marks.get(hash((self._tenant, self._schema, key)))
            self._ranked[key] = self._starts.rank(marks) if marks else []
        return self._ranked[key]

    def _after_key(self, key: bytes, gap: bytes, after: int) -> int:
        for name in _names_of(key):
            if (found := self._locate(name + gap, after)) >= 0:
                return found + len(name + gap)
        return -1

    def _skip_punctuation(self, offset: int) -> int:
        match = _PUNCTUATION.match(self.prompt, offset)
        return match.end() if match else offset

    def _locate(self, text: bytes, after: int, whole: bool = False) -> int:
        """Where `text` starts a word: first from `after` on, or else last before it. -1 if nowhere."""
        text, prompt = text.lower(), self._lowered
        found, forward = after - 1, True
        for _ in range(MAX_OCCURRENCES):
            if forward and (found := prompt.find(text, found + 1)) < 0:
                found, forward = after, False
            if not forward and (found := prompt.rfind(text, 0, found + len(text) - 1)) < 0:
                break
            end = found + len(text)
            if not prompt[found - 1 : found].isalnum() and not (whole and prompt[end : end + 1].isalnum()):
                return found
        return -1


def _names_of(key: bytes) -> list[bytes]:
    return [key.lower(), _WORD_BREAK.sub(b" ", key).lower()] if key else []


def _endings(value: bytes) -> list[bytes]:
    """Its last two words, and its last one."""
    return [value[match.start() :] for match in list(_WORD.finditer(value, max(len(value) - 32, 1)))[-2:]]
