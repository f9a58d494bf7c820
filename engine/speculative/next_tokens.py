"""The token with which a model would begin to write some text, mostly without calling the tokenizer."""

import re
from functools import lru_cache

from formwork.grammar.vocabulary.retokenizer import Retokenizer

CACHED_WORDS = 8192

_PIECE = re.compile(rb"( ?[A-Za-z\x80-\xff]+)| ?[0-9]{1,3}| ?[^\w\s]+|.", re.DOTALL)
"""Matches the pieces into which tokenizers roughly split a text before they merge its bytes."""
_LETTERS = bytes([*range(65, 91), *range(97, 123), *range(128, 256)])


class NextTokens:
    def __init__(self, retokenizer: Retokenizer) -> None:
        self.retokenizer = retokenizer
        self._within = lru_cache(CACHED_WORDS)(self._token_within)

    def of(self, before: bytes, text: bytes) -> int | None:
        """Returns the token that a text would start with, after `before`, which may end inside a word."""
        if not (match := _PIECE.match(text)):
            return None
        piece, head = match[0], b""
        if match[1] and piece[0] != 32 and before[-1:] in _LETTERS:
            before = before[-24:]
            stem = before.rstrip(_LETTERS)
            head = before[len(stem) - stem.endswith(b" ") :]
        if not head and (token := self.retokenizer.token(piece)) is not None:
            return token
        return self._within(head, piece)

    def _token_within(self, head: bytes, piece: bytes) -> int | None:
        pieces, offset = self.retokenizer.pieces, 0
        for token in self.retokenizer.encode((), head + piece):
            if offset == len(head):
                return token
            offset += len(pieces[token])
        return next(iter(self.retokenizer.split(piece)), None)
