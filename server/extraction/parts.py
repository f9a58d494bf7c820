"""Cutting a document that is too long for one request into overlapping parts."""

from dataclasses import dataclass

_SMALLEST_CHARACTERS = 300
_OVERLAP_CHARACTERS = 400
"""Adjacent parts of a long document overlap by one to three times this many characters, if long enough."""


@dataclass(frozen=True)
class Part:
    """A stretch of a document's text, or some of its pages as images."""

    text: str = ""
    start: int = 0
    """The offset of the part's text in the whole document."""
    images: tuple[str, ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    def overlap(self, later: "Part") -> "Part":
        return Part(later.text[: max(self.end - later.start, 0)], later.start)

    def halves(self) -> list["Part"]:
        """Cuts a part of a document into two smaller parts, or none if it is too small to cut."""
        if len(self.images) > 1:
            middle = len(self.images) // 2
            return [Part(images=self.images[:middle]), Part(images=self.images[middle:])]
        if len(self.text) < _SMALLEST_CHARACTERS:
            return []
        middle, reach = len(self.text) // 2, min(len(self.text) // 10, _OVERLAP_CHARACTERS)
        start = _boundary(self.text, middle - reach * 3 // 2, middle - reach // 2)
        end = _boundary(self.text, middle + reach // 2, middle + reach * 3 // 2)
        return [Part(self.text[:end], self.start), Part(self.text[start:], self.start + start)]


def _boundary(text: str, low: int, high: int) -> int:
    """The best place to cut between two offsets: after a paragraph, a line, a sentence or a word."""
    for separator in ("\n\n", "\n", ". ", "。", " "):
        if (found := text.rfind(separator, low, high)) >= 0:
            return found + len(separator)
    return high
