"""Parses JSON of very many values a piece at a time.

The parser holds the GIL, and takes seconds over millions of containers. Between pieces, other threads run.
"""

from typing import Any

import numpy as np

from formwork.server import limits
from formwork.server.jsontext import NotJson, parse

_MANY_VALUES = 50_000
_PIECE_BYTES = 2**16
_LEVELS = 200
_SPACE = b" \t\r\n"


def parse_in_pieces(text: str) -> Any:
    """Parses JSON as `parse` does, but lets other threads run between the pieces of a large text."""
    if sum(map(text.count, "[{,")) <= _MANY_VALUES:
        return parse(text)
    data = text.encode()
    return _Document(data).value(0, len(data))


class _Document:
    """A large JSON text that is parsed piece by piece.

    Each byte is either a delimiter that is checked here, or in a piece that the parser checks.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        codes = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
        outside = ~np.logical_xor.accumulate(codes == ord('"'))
        if np.count_nonzero(outside) > limits.STRUCTURE_BYTES:
            raise NotJson(f"larger than {limits.STRUCTURE_BYTES} bytes, even without its strings")
        self._marks = marks = codes * outside
        opens, closes = ((marks == a) | (marks == b) for a, b in (b"[{", b"]}"))
        self._depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        if self._depths.max() > _LEVELS:
            raise NotJson(f"not valid JSON: nested more than {_LEVELS} levels deep")

    def value(self, start: int, end: int) -> Any:
        start, end = self._trimmed(start, end)
        opener, closer = self._data[start : start + 1], self._data[end - 1 : end]
        if end - start <= _PIECE_BYTES or opener not in b"[{" or not self._data[start + 1 : end - 1].strip():
            return self._piece(start, end)
        if opener + closer not in (b"[]", b"{}"):
            raise NotJson(f"not valid JSON: the bracket at byte {start + 1} is never closed")
        cuts = np.concatenate([[start], self._commas(start, end), [end - 1]])
        whole: Any = [] if opener == b"[" else {}
        add = whole.extend if opener == b"[" else whole.update
        first = 0
        while first < len(cuts) - 1:
            last = max(first + 1, int(np.searchsorted(cuts, cuts[first] + _PIECE_BYTES)) - 1)
            add(self._members(int(cuts[first]) + 1, int(cuts[last]), opener, closer))
            first = last
        return whole

    def _trimmed(self, start: int, end: int) -> tuple[int, int]:
        rest = self._data[start:end].lstrip(_SPACE)
        return end - len(rest), end - len(rest) + len(rest.rstrip(_SPACE))

    def _commas(self, start: int, end: int) -> np.ndarray:
        """Returns the offsets of the commas between a JSON container's own members."""
        own = self._depths[start:end] == self._depths[start]
        return start + np.flatnonzero(own & (self._marks[start:end] == ord(",")))

    def _members(self, start: int, end: int, opener: bytes, closer: bytes) -> Any:
        """Parses one piece of a JSON container: several small members, or a single large one."""
        if end - start <= _PIECE_BYTES:
            if members := self._piece(start, end, opener, closer):
                return members
            raise NotJson(f"not valid JSON: a value is missing at byte {start + 1}")
        if opener == b"[":
            return [self.value(start, end)]
        colon = start + int(np.argmax(self._marks[start:end] == ord(":")))
        keyed = self._piece(start, colon + 1, opener, b"null" + closer)
        return dict.fromkeys(keyed, self.value(colon + 1, end))

    def _piece(self, start: int, end: int, before: bytes = b"", after: bytes = b"") -> Any:
        try:
            return parse((before + self._data[start:end] + after).decode(errors="replace"))
        except NotJson as error:
            raise NotJson(f"{error}, counted from byte {start + 1 - len(before)}") from None
