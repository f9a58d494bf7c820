"""Ranks the words of a prompt by how much each looks like the start of a field's value.

A *mark* is one thing that can be said of a word: the one or two words before it, itself, or its shape.
"""

import re
from itertools import islice
from operator import itemgetter

MAX_SOURCE_BYTES = 4096
"""How many bytes at the prompt's end are searched for a value, which bounds the work."""
MAX_MARKS = 40
RANKING_MARKS = 10
MAX_MATCHES = 4
RETENTION = 0.9
SHAPES = bytes.maketrans(
    b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", b"a" * 26 + b"A" * 26 + b"0" * 10
)
_WORD = re.compile(rb"\w{1,24}")
_LAST_WORDS = re.compile(rb"(\W*\w*)\W*\w*")
"""Matches the last words before a position, in text that is reversed."""

Mark = tuple[bool, bytes, int]
"""A feature of the prompt around a value's start: whether it is a shape, its text, and the start in it."""


class WordStarts:
    def __init__(self, prompt: bytes) -> None:
        self._first = max(len(prompt) - MAX_SOURCE_BYTES, 0)
        source = prompt[self._first :]
        self._texts = source.lower(), source.translate(SHAPES)

    def rank(self, weights: dict[Mark, float], after: int) -> list[tuple[int, float]]:
        """Ranks the prompt's offsets at which a JSON value may start, with scores from 0 to 1.

        A mark that many words have says little of each, and most of the first from `after` on.
        """
        scores: dict[int, float] = {}
        total, after = sum(weights.values()), after - self._first
        for (is_shape, mark, shift), weight in islice(weights.items(), RANKING_MARKS):
            text = self._texts[is_shape]
            if not (count := text.count(mark)):
                continue
            share, found = weight / total / count, -1
            for _ in range(count if count <= MAX_MATCHES else 0):
                found = text.find(mark, found + 1)
                scores[found + shift] = scores.get(found + shift, 0) + share
            if count > 1 and (found := text.find(mark, max(after - shift, 0))) >= 0:
                scores[found + shift] = scores.get(found + shift, 0) + share
        ranked = sorted(scores.items(), key=itemgetter(1), reverse=True)
        return [(start + self._first, score) for start, score in ranked] if self._first else ranked

    def learn(self, weights: dict[Mark, float], start: int) -> dict[Mark, float]:
        """Updates the weights of the features that mark a field's value in a prompt, for one at `start`."""
        (lowered, shapes), start = self._texts, start - self._first
        if start < 1 or not (before := _LAST_WORDS.match(lowered[max(start - 32, 0) : start][::-1])):
            return weights
        marks = {(False, each[::-1], len(each)) for each in (before[0], before[1])}
        marks.add((True, shapes[start - 1 : start + 6], 1))
        if word := _WORD.match(lowered, start):
            marks.add((False, lowered[start - 1 : word.end()], 1))
        weights = {mark: weight * RETENTION for mark, weight in weights.items()}
        for mark in sorted(marks):
            weights[mark] = weights.get(mark, 0) + 1
        return dict(sorted(weights.items(), key=itemgetter(1), reverse=True)[:MAX_MARKS])
