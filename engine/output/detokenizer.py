"""Incremental detokenization: turns tokens into whole characters, and cuts the text at a stop string."""

import codecs
from collections.abc import Callable, Iterable
from dataclasses import replace

from formwork.engine.errors import EngineError
from formwork.engine.events import Channel, Delta, Token

MAX_DECODE_FAILURES = 10


class IncrementalDetokenizer:
    """Turns one channel's tokens into text as they arrive, and looks for stop strings.

    The text is decoded from the tokens' bytes, and so is exactly what the grammar matched.
    """

    def __init__(
        self, choice: int, channel: Channel, stops: Iterable[str], may_end: Callable[[bytes], bool]
    ) -> None:
        self.stop_string: str | None = None
        """The stop string that ended the text, if one did."""
        self._choice = choice
        self._channel = channel
        self._stops = [stop.encode() for stop in stops]
        self._may_end = may_end
        self._bytes = bytearray()
        self.held: list[Token] = []
        """The tokens that the detokenizer has received and not yet sent to the client."""
        self._released = 0
        self._unfinished_character = b""
        self._failures = 0

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def add(self, token: Token) -> bytes:
        """Adds a token to the text. If it completes a stop string, returns its bytes after that string."""
        self.held.append(token)
        if not self._stops:
            return b""
        searched = len(self._bytes)
        self._bytes += token.piece
        for start, end in sorted(self._stops_ending_after(searched)):
            if self._may_end(bytes(self._bytes[:start])):
                rest = bytes(self._bytes[end:])
                self.stop_string = self._bytes[start:end].decode()
                self._cut(start)
                return rest
        return b""

    def take(self, last: bool = False) -> Delta | None:
        """Takes the tokens that can be sent, since no stop string can reach them any more.

        A character that never ends is left out.
        """
        if self._stops:
            tokens = self._release(len(self._bytes) if last or self.stopped else self._first_possible_stop())
        else:
            tokens, self.held = self.held, []
        text = ""
        for token in tokens:
            text += self._decode(token.piece)
        return Delta(self._choice, self._channel, text, tuple(tokens)) if tokens else None

    def _release(self, safe: int) -> list[Token]:
        tokens: list[Token] = []
        for token in self.held:
            if self._released + len(token.piece) > safe:
                break
            self._released += len(token.piece)
            tokens.append(token)
        del self.held[: len(tokens)]
        return tokens

    def _stops_ending_after(self, offset: int) -> Iterable[tuple[int, int]]:
        for stop in self._stops:
            start = self._bytes.find(stop, max(offset - len(stop) + 1, 0))
            while start >= 0:
                yield start, start + len(stop)
                start = self._bytes.find(stop, start + 1)

    def _first_possible_stop(self) -> int:
        end = len(self._bytes)
        for start in range(self._released, end):
            tail = self._bytes[start:]
            if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                return start
        return end

    def _cut(self, length: int) -> None:
        while (excess := len(self._bytes) - length) > 0:
            token = self.held.pop()
            del self._bytes[len(self._bytes) - min(excess, len(token.piece)) :]
            if excess < len(token.piece):
                self.held.append(replace(token, piece=token.piece[:-excess]))

    def _decode(self, piece: bytes) -> str:
        if piece.isascii() and piece and not self._unfinished_character:
            self._failures = 0
            return piece.decode()
        piece = self._unfinished_character + piece
        # Escaping first tells broken bytes from a U+FFFD that the model really wrote.
        escaped, used = codecs.utf_8_decode(piece, "surrogateescape", False)
        self._unfinished_character = piece[used:]
        text = escaped.encode(errors="surrogateescape").decode(errors="replace")
        if text != escaped:
            self._failures += 1
        elif text:
            self._failures = 0
        if self._failures >= MAX_DECODE_FAILURES:
            raise EngineError(f"The model wrote {MAX_DECODE_FAILURES} tokens in a row that are not UTF-8.")
        return text
