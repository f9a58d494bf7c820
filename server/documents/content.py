"""What reading a document gives: its text, its images, what is missing, and where each word stands."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

Box = tuple[float, float, float, float]
"""A rectangle on a page: left, top, right and bottom, as shares of the page's size."""


class DocumentError(Exception):
    """One document could not be read. The message is a sentence such as "It has no text."."""


class Place(NamedTuple):
    page: int
    """The number, from 1, of the page that holds some text. In a mail, it is the attachment's page."""
    box: Box


class PlacedWord(NamedTuple):
    start: int
    end: int
    place: Place


@dataclass
class Content:
    text: str = ""
    r"""The document's text, with all line endings as "\n"."""
    images: list[str] = field(default_factory=list)
    """Data URLs of the pictures that are left to a model that takes images."""
    missing: list[str] = field(default_factory=list)
    """A sentence for each part of the document that could not be read."""
    # One entry a word, in the order of the text. Arrays take a tenth of the memory of tuples.
    _starts: array = field(default_factory=lambda: array("q"), repr=False)
    _ends: array = field(default_factory=lambda: array("q"), repr=False)
    _pages: array = field(default_factory=lambda: array("i"), repr=False)
    _boxes: array = field(default_factory=lambda: array("f"), repr=False)

    def locate(self, start: int, end: int) -> Place | None:
        """The page on which `text[start:end]` begins, and the box around its words there.

        None where the text has no pages.
        """
        words = range(bisect_right(self._ends, start), bisect_left(self._starts, end))
        if not words:
            return None
        page = self._pages[words[0]]
        boxes = [self._boxes[4 * word : 4 * word + 4] for word in words if self._pages[word] == page]
        left, top, right, bottom = ([round(share, 4) for share in side] for side in zip(*boxes, strict=True))
        return Place(page, (min(left), min(top), max(right), max(bottom)))

    @property
    def size(self) -> int:
        """Returns roughly how many bytes of memory the document's content takes."""
        return 2 * len(self.text) + sum(map(len, self.images)) + 36 * len(self._pages)

    @classmethod
    def of_page(cls, text: str, words: Iterable[PlacedWord]) -> "Content":
        content = cls(text)
        for start, end, (page, box) in words:
            content._starts.append(start)
            content._ends.append(end)
            content._pages.append(page)
            content._boxes.extend(box)
        return content

    @classmethod
    def joined(cls, sections: Iterable["Content"]) -> "Content":
        """Joins the sections of a document in order, with an empty line between their texts."""
        whole, texts, offset = cls(), [], 0
        for section in sections:
            whole.images += section.images
            whole.missing += section.missing
            if section.text.strip():
                whole._starts.extend(start + offset for start in section._starts)
                whole._ends.extend(end + offset for end in section._ends)
                whole._pages += section._pages
                whole._boxes += section._boxes
                texts.append(section.text)
                offset += len(section.text) + 2
        whole.text = "\n\n".join(texts)
        return whole
