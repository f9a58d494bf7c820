"""Finding a value in the text that it was extracted from."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from itertools import islice

Span = tuple[int, int]

MAX_OCCURRENCES = 256
_NUMBER = re.compile(r"(?<![\d.])(-?)((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?)")


class SpanFinder:
    """Values are asked for in the reply's order. Offsets count code points.

    Of several occurrences, one between word edges is preferred, and then one that no earlier value has.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self._taken: set[Span] = set()

    def find_text(self, text: str) -> Span | None:
        """Any run of whitespace stands for any other."""
        if not (words := text.split()):
            return None
        matches = re.finditer(r"\s+".join(map(re.escape, words)), self._source)
        return self._best(match.span() for match in matches)

    def find_number(self, number: Decimal) -> Span | None:
        return self._best(iter(self._numbers.get(number, [])))

    @cached_property
    def _numbers(self) -> dict[Decimal, list[Span]]:
        spans: dict[Decimal, list[Span]] = {}
        for match in _NUMBER.finditer(self._source):
            size = Decimal(match[2].replace(",", ""))
            # A hyphen may be a sign, or only join two things.
            spans.setdefault(size, []).append(match.span(2))
            if match[1]:
                spans.setdefault(size.copy_negate(), []).append(match.span())
        return spans

    def _best(self, spans: Iterator[Span]) -> Span | None:
        def rank(span: Span) -> tuple[bool, bool]:
            return any(map(self._splits_word, span)), span in self._taken

        if best := min(islice(spans, MAX_OCCURRENCES), key=rank, default=None):
            self._taken.add(best)
        return best

    def _splits_word(self, offset: int) -> bool:
        return 0 < offset < len(self._source) and self._source[offset - 1 : offset + 1].isalnum()
