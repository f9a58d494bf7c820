"""An index of a request's source text, for strings that must be copied from it (quotes)."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import regex

from formwork.grammar.errors import ConstraintUnmet
from formwork.grammar.prefixes import common_prefix

Result = TypeVar("Result")

SORTED_BYTES = 64
"""The length of the sort key in the source text's suffix array. Longer matches are compared singly."""

_UNIT = regex.compile(r"(?:\p{LC}[\p{M}\u200c\u200d]*)+|\p{N}+| |\X")
"""The pattern of what a quote from the source can't split: a cased word, digits, or one character.

Other scripts have no spaces, as Chinese, or join particles to their words, as Korean and Arabic.
"""
_ESCAPES = {code: f"\\u{code:04x}" for code in [*range(32), 127]} | {8: r"\b", 34: r"\"", 92: r"\\"}


class Passages:
    """A suffix array over the word starts of a source text, to find the passages that can be quoted.

    Each part is built on first use. All texts are as a JSON string holds them: UTF-8, with only the escapes
    that are needed.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self._memos: dict[Hashable, Any] = {}

    def memo(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Caches a value computed from a request's source text, for as long as that text is in use."""
        if key not in self._memos:
            self._memos[key] = compute()
        return self._memos[key]

    @cached_property
    def text(self) -> bytes:
        """The source text, JSON-escaped, with each run of whitespace as one space."""
        return _escape(" ".join(self.source.split()))

    @cached_property
    def starts(self) -> list[int]:
        """The suffix array: the source offsets at which a quote can start, sorted by their text."""
        text = self.text
        return sorted(
            (start for start, _ in self._units), key=lambda start: text[start : start + SORTED_BYTES]
        )

    @cached_property
    def ends(self) -> list[int]:
        return [end for _, end in self._units]

    @cached_property
    def line_ends(self) -> frozenset[int]:
        """The offsets of the spaces in the normalized source text that were line breaks."""
        lines = [words for line in self.source.splitlines() if (words := " ".join(line.split()))]
        return frozenset(end - 1 for end in accumulate(len(_escape(line)) + 1 for line in lines[:-1]))

    def starting_where(self, keep: Callable[[int], bool]) -> "Passages":
        """Returns a copy of the source text's index with only the passages whose start `keep` accepts."""
        kept = Passages(self.source)
        kept.text, kept.ends, kept.starts = self.text, self.ends, list(filter(keep, self.starts))
        return kept

    def after(self, prefix: bytes) -> list[int]:
        """Returns the end offset of each occurrence of `prefix` at a word start in the source text."""
        return [start + len(prefix) for start in self._starting_with(prefix)]

    def has_prefix(self, prefix: bytes) -> bool:
        return bool(self._starting_with(prefix))

    def has(self, passage: bytes) -> bool:
        return bool(passage) and any(
            self.is_end(start + len(passage)) for start in self._starting_with(passage)
        )

    def is_end(self, offset: int) -> bool:
        return self.next_end(offset) == offset

    def next_end(self, offset: int) -> int:
        """Returns the first word end in the source text at or after `offset`."""
        return self.ends[bisect_left(self.ends, offset)]

    def common_text(self, offsets: list[int], limit: int) -> bytes:
        """Returns the longest text, up to `limit` bytes, that the source has at all of these offsets."""
        return common_prefix([self.text[offset : offset + limit] for offset in offsets])

    def count(self, passage: bytes) -> int:
        """Counts the whole-word occurrences of a passage in the source text, ignoring case."""
        return len(re.findall(rb"(?<!\w)%s(?!\w)" % re.escape(passage), self.text, re.IGNORECASE))

    @cached_property
    def _units(self) -> list[tuple[int, int]]:
        units = _UNIT.findall(" ".join(self.source.split()))
        spans = pairwise(accumulate((len(_escape(unit)) for unit in units), initial=0))
        return [span for span, unit in zip(spans, units, strict=True) if unit != " "]

    def _starting_with(self, prefix: bytes) -> list[int]:
        text, head = self.text, prefix[:SORTED_BYTES]

        def key(start: int) -> bytes:
            return text[start : start + len(head)]

        found = self.starts[
            bisect_left(self.starts, head, key=key) : bisect_right(self.starts, head, key=key)
        ]
        return found if head == prefix else [start for start in found if text.startswith(prefix, start)]


def no_passage(pointer: str) -> ConstraintUnmet:
    message = f'No passage of the source fits the quote at "{pointer}". Let it be null, or loosen it.'
    return ConstraintUnmet(message, pointer, "x-quote")


def _escape(text: str) -> bytes:
    return text.translate(_ESCAPES).encode(errors="replace")
