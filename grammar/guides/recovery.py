"""Reply prefixes that are banned after a failed check, kept as text so that no tokenization repeats them."""

from collections.abc import Callable, Iterator

from formwork.grammar.backends import Backends
from formwork.grammar.guides.layout import WHITESPACE
from formwork.grammar.protocols import Bitmask
from formwork.grammar.vocabulary.tokens import forbid

STOP = b"\xff"
"""The byte that stands for a stop token in a text. No UTF-8 text holds it."""
_ENDS_CONTAINER = WHITESPACE + b"]}"
"""The bytes that commit a JSON array or object to closing. After a value, whitespace does too."""


class DeadPrefixes:
    """The set of prefixes that one reply is banned from, since they led to a failed check or a dead end."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._prefixes: set[bytes] = set()
        self._longest = 0

    def add(self, prefixes: set[bytes], floor: int) -> None:
        """Adds prefixes that no reply may start with, and drops those within the first `floor` bytes."""
        self._prefixes = {prefix for prefix in self._prefixes | prefixes if len(prefix) > floor}
        self._longest = max(map(len, self._prefixes), default=0)

    def reach(self, length: int) -> bool:
        """Whether any forbidden prefix is longer than a text of this length."""
        return length < self._longest

    def cover(self, text: bytes | bytearray, start: int) -> bool:
        """Whether the text's bytes from `start` on complete a forbidden prefix."""
        return start < self._longest and any(map(text.startswith, self._prefixes))

    def narrow(self, text: bytearray, mask: Bitmask) -> None:
        if not self.reach(len(text)):
            return
        for prefix in self._prefixes:
            if prefix.startswith(text):
                rest = prefix[len(text) :]
                stops = self._backends.vocabulary.stop_tokens
                forbid(mask, stops if rest == STOP else self._backends.tokens.starting_with(rest))

    def trace(
        self,
        dead: bytes,
        floor: int,
        next_bytes: Callable[[bytes], Iterator[bytes]],
        between_values: Callable[[bytes], bool],
    ) -> set[bytes] | None:
        """Backtracks from a reply that can't be completed to its last byte that had an alternative.

        Returns the prefixes that ban that choice, or None if there is no such byte from `floor` on.
        """
        found: set[bytes] = set()
        while len(dead) > floor:
            stem, last = dead[:-1], dead[-1:]
            found.add(dead)
            layout = WHITESPACE if between_values(stem) else b""
            stem = stem[: max(floor, len(stem.rstrip(layout)))]
            if layout and last in _ENDS_CONTAINER and stem.rstrip()[-1:] not in b"{[,:":
                found.update(stem + bytes([byte]) for byte in _ENDS_CONTAINER)
            elif last in layout:
                dead = stem
                continue
            found.add(stem + last)
            others = (stem + byte for byte in next_bytes(stem) if byte not in layout)
            if any(other not in found and other not in self._prefixes for other in others):
                return found
            dead = stem
        return None
