"""Settled tokens as text: whole characters, cut at a stop string."""

import codecs
from collections.abc import Callable, Iterable
from dataclasses import replace

from formwork.engine.errors import EngineError
from formwork.engine.events import Channel, Delta, Token

MAX_DECODE_FAILURES = 10


class IncrementalDetokenizer:
    """One channel's text.

    It is decoded from the tokens' bytes, and so is exactly the text that the grammar matched.
    """

    def __init__(
        self, choice: int, channel: Channel, stops: Iterable[str], may_end: Callable[[bytes], bool]
    ) -> None:
        self.stop_string: str | None = None
        """The one that has ended the text."""
        self._choice = choice
        self._channel = channel
        self._stops = [stop.encode() for stop in stops]
        self._may_end = may_end
        self._bytes = bytearray()
        self._held: list[Token] = []
        self._released = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._failures = 0

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def add(self, token: Token) -> bytes:
        """If the token completes a stop string, returns what it holds after that."""
        searched = len(self._bytes)
        self._bytes += token.piece
        self._held.append(token)
        for start, end in sorted(self._stops_ending_after(searched)):
            if self._may_end(bytes(self._bytes[:start])):
                rest = bytes(self._bytes[end:])
                self.stop_string = self._bytes[start:end].decode()
                self._cut(start)
                return rest
        return b""

    def take(self, last: bool = False) -> Delta | None:
        """The tokens that no stop string can reach any more. A character that never ends is left out."""
        safe = len(self._bytes) if last or self.stopped else self._first_possible_stop()
        tokens: list[Token] = []
        for token in self._held:
            if self._released + len(token.piece) > safe:
                break
            self._released += len(token.piece)
            tokens.append(token)
        del self._held[: len(tokens)]
        text = "".join(self._decode(token.piece) for token in tokens)
        return Delta(self._choice, self._channel, text, tuple(tokens)) if tokens else None

    def _stops_ending_after(self, offset: int) -> Iterable[tuple[int, int]]:
        for stop in self._stops:
            start = self._bytes.find(stop, max(offset - len(stop) + 1, 0))
            while start >= 0:
                yield start, start + len(stop)
                start = self._bytes.find(stop, start + 1)

    def _first_possible_stop(self) -> int:
        end = len(self._bytes)
        for start in range(self._released, end) if self._stops else ():
            tail = self._bytes[start:]
            if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                return start
        return end

    def _cut(self, length: int) -> None:
        while (excess := len(self._bytes) - length) > 0:
            token = self._held.pop()
            del self._bytes[len(self._bytes) - min(excess, len(token.piece)) :]
            if excess < len(token.piece):
                self._held.append(replace(token, piece=token.piece[:-excess]))

    def _decode(self, piece: bytes) -> str:
        # Escaping first tells broken bytes from a U+FFFD that the model really wrote.
        escaped = self._decoder.decode(piece)
        text = escaped.encode(errors="surrogateescape").decode(errors="replace")
        if text != escaped:
            self._failures += 1
        elif text:
            self._failures = 0
        if self._failures >= MAX_DECODE_FAILURES:
            raise EngineError(f"The model wrote {MAX_DECODE_FAILURES} tokens in a row that are not UTF-8.")
        return text
