"""Ranks the words of a prompt by how much each looks like the start of a field's value.

A *mark* is one thing that can be said of a word: the one or two words before it, itself, or its shape.
"""

import re
from collections import defaultdict
from functools import cached_property

MAX_SOURCE_BYTES = 4096
"""Only the prompt's end is searched, which bounds the work for each request."""
MAX_MARKS = 48
RETENTION = 0.9
SHAPES = bytes.maketrans(
    b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", b"a" * 26 + b"A" * 26 + b"0" * 10
)
_WORD = re.compile(rb"\w+")


class WordStarts:
    def __init__(self, prompt: bytes) -> None:
        self._prompt = prompt

    def rank(self, weights: dict[int, float]) -> list[tuple[float, int]]:
        """Ranks the places in the prompt at which a value may start.

        Scores from 0 to 1 and offsets, best first. A mark that many words have says little of each.
        """
        scores: dict[int, float] = defaultdict(float)
        total = sum(weights.values())
        for mark, weight in weights.items():
            for start in (starts := self._starts_by_mark.get(mark, ())):
                scores[start] += weight / total / len(starts)
        return sorted(((score, start) for start, score in scores.items()), reverse=True)

    def learn(self, weights: dict[int, float], start: int) -> dict[int, float]:
        """The weights after one more value, which began at `start`."""
        weights = {mark: weight * RETENTION for mark, weight in weights.items()}
        for mark in self._marks.get(start, ()):
            weights[mark] = weights.get(mark, 0) + 1
        return dict(sorted(weights.items(), key=lambda entry: -entry[1])[:MAX_MARKS])

    @cached_property
    def _marks(self) -> dict[int, tuple[int, ...]]:
        lowered, shapes = self._prompt.lower(), self._prompt.translate(SHAPES)
        marks: dict[int, tuple[int, ...]] = {}
        first = last = second_last = max(len(lowered) - MAX_SOURCE_BYTES, 0)
        for word in _WORD.finditer(lowered, first):
            start = word.start()
            marks[start] = (
                hash(lowered[last:start]),
                hash(lowered[second_last:start]),
                hash((word[0],)),
                hash((shapes[start - 1 : start + 6], None)),
            )
            second_last, last = last, start
        return marks

    @cached_property
    def _starts_by_mark(self) -> dict[int, list[int]]:
        starts = defaultdict(list)
        for start, marks in self._marks.items():
            for mark in marks:
                starts[mark].append(start)
        return starts
