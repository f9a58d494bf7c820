"""A JSON text in a reply, with a map from its bytes back to the reply's tokens."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

from formwork.server.evidence.leaves import Leaf


@dataclass
class Document:
    """An answer or a call's arguments, and the stretch of the reply that each piece of it came from."""

    schema: str
    text: bytearray = field(default_factory=bytearray)
    _piece_starts: list[int] = field(default_factory=list)
    _origins: list[tuple[int, int, bool]] = field(default_factory=list)
    """For each piece of the JSON text: its start and end in the reply, and whether it is there verbatim."""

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
