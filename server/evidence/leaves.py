"""Where each leaf lies in a JSON text."""

import re
from collections.abc import Iterator
from json import loads
from typing import NamedTuple

from formwork.grammar.pointers import pointer_of

_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*+"|[\[\]{},]|[-+.\w]++|"', re.DOTALL)


class Leaf(NamedTuple):
    """A string, number, boolean or null."""

    pointer: str
    start: int
    end: int


def leaves(text: bytes, complete: bool) -> Iterator[Leaf]:
    """`text` is the start of a valid document. Unless it is `complete`, a leaf at its end is left out."""
    path: list[int | str | None] = []
    """An index in an array. A key in an object, or None where a key is due."""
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
            yield Leaf(pointer_of(path), *match.span())
