"""Finding tokens by their text, and reading and writing bitmasks."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from formwork.grammar.protocols import Bitmask
from formwork.grammar.vocabulary import Vocabulary

MAX_UNIONS = 256

_unions: dict[tuple[int, int], tuple[Bitmask, Bitmask, Bitmask]] = {}
"""The cached unions of token masks, by the `id` of both. An entry holds both, so no id is reused."""


def is_legal(mask: Bitmask, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def are_legal(mask: Bitmask, tokens: NDArray[np.integer]) -> NDArray[np.bool_]:
    return (mask[tokens >> 5] >> (tokens & 31) & 1).astype(bool)


def legal_tokens(mask: Bitmask) -> list[int]:
    return legal_ids(mask).tolist()


def legal_ids(mask: Bitmask) -> NDArray[np.intp]:
    """The token ids that a mask allows, in ascending order.

    The cost follows the number of words that hold a legal token.
    """
    words = (mask != 0).nonzero()[0]
    bits = np.unpackbits(mask[words].view(np.uint8), bitorder="little").view(bool).nonzero()[0]
    return words[bits >> 5] * 32 + (bits & 31)


def mask_of(tokens: Sequence[int], words: int) -> Bitmask:
    bits = np.zeros(words * 32, np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def shared_union(first: Bitmask, second: Bitmask) -> Bitmask:
    """Returns the union of two token masks. Two read-only masks give the same read-only array each time."""
    key = id(first), id(second)
    if entry := _unions.get(key):
        return entry[0]
    union = first | second
    if not (first.flags.writeable or second.flags.writeable):
        if len(_unions) >= MAX_UNIONS:
            _unions.clear()
        union.flags.writeable = False
        _unions[key] = union, first, second
    return union


def forbid(mask: Bitmask, tokens: Iterable[int]) -> None:
    ids = np.fromiter(tokens, np.int64)
    np.bitwise_and.at(mask.view(np.uint8), ids >> 3, ~(1 << (ids & 7)).astype(np.uint8))


class TokenIndex:
    """An index of the vocabulary's non-special tokens, sorted by their bytes for prefix searches."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces, special = vocabulary.pieces, vocabulary.special_tokens
        ordinary = (token for token, piece in enumerate(pieces) if piece and token not in special)
        self._tokens = sorted(ordinary, key=pieces.__getitem__)
        self._pieces = [pieces[token] for token in self._tokens]
        self._array = np.array(self._tokens, np.int32)
        self.longest = max(map(len, self._pieces))
        self.of_byte = {pieces[token][0]: token for token in self._tokens if len(pieces[token]) == 1}

    @cached_property
    def with_quote(self) -> list[tuple[int, bytes]]:
        """The tokens that hold a `"`, with their bytes."""
        return [pair for pair in zip(self._tokens, self._pieces, strict=True) if b'"' in pair[1]]

    @cached_property
    def before_quote(self) -> dict[bytes, list[int]]:
        """Indexes the tokens that hold a `"` by their text before each `"`."""
        found: dict[bytes, list[int]] = {}
        for token, piece in self.with_quote:
            for quote in re.finditer(b'"', piece):
                found.setdefault(piece[: quote.start()], []).append(token)
        return found

    def has_prefix(self, prefix: bytes) -> bool:
        index = bisect_left(self._pieces, prefix)
        return index < len(self._pieces) and self._pieces[index].startswith(prefix)

    def equal_to(self, text: bytes) -> list[int]:
        return self._tokens[bisect_left(self._pieces, text) : bisect_right(self._pieces, text)]

    def within(self, text: bytes) -> list[int]:
        """Every token of the vocabulary that is a prefix of `text`."""
        prefixes = takewhile(self.has_prefix, (text[:length] for length in range(1, len(text) + 1)))
        return [token for prefix in prefixes for token in self.equal_to(prefix)]

    def along(self, text: bytes) -> list[int]:
        """Returns the tokens that are a prefix of `text`, or that have `text` as a prefix."""
        return self.within(text) + self.starting_with(text)

    def starting_with(self, prefix: bytes) -> list[int]:
        return self._tokens[bisect_left(self._pieces, prefix) : self._end_of(prefix)]

    def longer_than(self, text: bytes) -> NDArray[np.int32]:
        """Returns the tokens that start with `text` and are longer than it."""
        return self._array[bisect_right(self._pieces, text) : self._end_of(text)]

    def _end_of(self, prefix: bytes) -> int:
        return bisect_left(self._pieces, prefix + b"\xff" * self.longest)
