"""Where each leaf lies in a JSON text, and where that text lies in the reply."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from json import loads
from typing import NamedTuple

from formwork.grammar.pointers import pointer_of

Path = tuple[str | int, ...]
"""The keys and array indexes that lead to a value."""

_LEXEME = re.compile(rb'"(?>(?:[^"\\]|\\.)*)"|[\[\]{},]|[-+.\w]++|"', re.DOTALL)


class Leaf(NamedTuple):
    """A string, number, boolean or null in a JSON text, with its path and offsets."""

    path: Path
    start: int
    end: int

    @property
    def pointer(self) -> str:
        return pointer_of(self.path)


def item_of(path: Path) -> Path:
    """Returns the JSON path of the innermost array item that holds a value. It is empty outside any array."""
    depth = max((depth for depth, step in enumerate(path, 1) if isinstance(step, int)), default=0)
    return path[:depth]


def field_of(path: Path) -> tuple[str, ...]:
    """Returns a path's keys without its array indexes, which is the same for all items of an array."""
    return tuple(step for step in path if isinstance(step, str))


def key_of(path: Path) -> str:
    """Returns a path's last key, or "" for a value outside any object."""
    return "".join(field_of(path)[-1:])


def leaves(text: bytes, complete: bool) -> Iterator[Leaf]:
    """Yields the scalar values of a valid JSON prefix.

    Unless it is `complete`, one at its end is left out.
    """
    path: list[int | str | None] = []
    """The JSON path to the value being scanned: indexes and keys, with None where a key comes next."""
    for match in _LEXEME.finditer(text):
        lexeme = match[0]
        if lexeme == b'"':
            return
        if lexeme in b"[{":
            path.append(0 if lexeme == b"[" else None)
        elif lexeme in b"]}":
            path.pop()
        elif lexeme == b",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path and path[-1] is None:
            path[-1] = loads(lexeme)
        elif complete or match.end() < len(text) or lexeme.endswith(b'"'):
            yield Leaf(tuple(step for step in path if step is not None), *match.span())


@dataclass
class Document:
    """An answer or a call's arguments, and the stretch of the reply that each piece of it came from."""

    schema: str
    text: bytearray = field(default_factory=bytearray)
    _piece_starts: list[int] = field(default_factory=list)
    _origins: list[tuple[int, int, bool]] = field(default_factory=list)
    """For each piece of the JSON text: its span in the raw reply, and whether it is there verbatim."""

    def add(self, piece: bytes, start: int, end: int) -> None:
        self._piece_starts.append(len(self.text))
        self._origins.append((start, end, end - start == len(piece)))
        self.text += piece

    def in_reply(self, leaf: Leaf) -> tuple[int, int]:
        first = bisect_right(self._piece_starts, leaf.start) - 1
        last = bisect_left(self._piece_starts, leaf.end) - 1
        start, _, verbatim = self._origins[first]
        start += (leaf.start - self._piece_starts[first]) * verbatim
        last_start, end, verbatim = self._origins[last]
        return start, last_start + leaf.end - self._piece_starts[last] if verbatim else end
