"""Where in the prompt a JSON value is being copied from."""

import re
from functools import lru_cache

from formwork.engine.speculative.cues import Cue
from formwork.engine.speculative.history import FieldHistory, TenantHistory
from formwork.engine.speculative.word_starts import WordStarts

MAX_GAP_BYTES = 8
MAX_OCCURRENCES = 32
SURE_BYTES = 4
"""How many bytes of a passage a value must match before it is no longer looked for elsewhere."""

_WORD_BREAK = re.compile(rb"[_-]|(?<=[a-z])(?=[A-Z])")
_PUNCTUATION = re.compile(rb"\W*")

Starts = list[tuple[int, Cue]]
"""Offsets in the prompt from which the model may copy a JSON value, with reasons, the likeliest first."""


class Copier:
    """Finds a reply's JSON values in its prompt, for drafting. It ignores case and line breaks."""

    def __init__(self, prompt: bytes, tenant: TenantHistory) -> None:
        self._prompt = prompt
        self._lowered = prompt.lower().replace(b"\n", b" ")
        self._tenant = tenant
        self._word_starts = WordStarts(prompt)

    def starts(self, key: bytes, field: FieldHistory, after: int) -> Starts:
        """Guesses where in the prompt a field's value starts.

        `after` is the end of the last value that was copied, or of the prompt.
        """
        starts: Starts = []
        gap = self._tenant.key_gap
        if gap and (end := self._after_key(key, gap, after)) >= 0:
            starts.append((end, "named as before"))
        if field.marks:
            for rank, (start, score) in enumerate(self._word_starts.rank(field.marks, after)[:4]):
                starts.append((start, ("marked less" if rank else "marked", min(int(score * 12), 6))))
        if not (gap and end >= 0) and (end := self._after_key(key, b"", after)) >= 0:
            starts.append((self._skip_punctuation(end), "named"))
        if after < len(self._prompt):
            starts.append((self._skip_punctuation(after), "next word"))
            if line := self._prompt.find(b"\n", after) + 1:
                starts.append((line, "next line"))
        return starts

    def goes_on(self, text: bytes, offset: int) -> bool:
        return self._lowered.startswith(text.lower(), offset)

    def find(self, value: bytes, starts: Starts, after: int, whole: bool = False) -> tuple[int, str]:
        """Returns where a value starts in the prompt, or -1, and how it was found."""
        value = value.lower()
        for start, _ in starts:
            if self._lowered.startswith(value, start):
                return start, "copy expected"
        return self._locate(value, after, whole), "copy found"

    def resume(self, value: bytes, near: int) -> tuple[int, str]:
        """Finds the last words of a value that no longer follows the prompt. Returns their end, or -1."""
        tail = value[-32:].lower()
        last = tail.rfind(b" ", 0, -1) + 1
        if not last:
            return -1, ""
        if (found := self._locate(word := tail[last:], near)) < 0:
            # Models put a comma where the prompt has a line break.
            if word.endswith(b",") and len(word) > 2 and (found := self._locate(word[:-1], near)) >= 0:
                return found + len(word) - 1, "copy past comma"
            return -1, ""
        words = tail[tail.rfind(b" ", 0, last - 1) + 1 :]
        if (both := self._locate(words, near)) >= 0:
            return both + len(words), "copy two words"
        return found + len(word), "copy one word"

    def learn(self, key: bytes, field: FieldHistory, start: int) -> None:
        field.marks = self._word_starts.learn(field.marks, start)
        before = self._lowered[max(start - 64, 0) : start]
        for name in _names_of(key):
            _, found, gap = before.rpartition(name)
            if found and len(gap) <= MAX_GAP_BYTES:
                self._tenant.key_gap = gap

    def _after_key(self, key: bytes, gap: bytes, after: int) -> int:
        for name in _names_of(key):
            if (found := self._locate(name + gap, after)) >= 0:
                return found + len(name + gap)
        return -1

    def _skip_punctuation(self, offset: int) -> int:
        match = _PUNCTUATION.match(self._prompt, offset)
        return match.end() if match else offset

    def _locate(self, text: bytes, after: int, whole: bool = False) -> int:
        """Where lowercase `text` starts a word: first from `after` on, or else last before it, or -1."""
        prompt = self._lowered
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


@lru_cache(1024)
def _names_of(key: bytes) -> tuple[bytes, ...]:
    return tuple(dict.fromkeys([key.lower(), _WORD_BREAK.sub(b" ", key).lower()])) if key else ()
