"""What each token adds to a custom tool's input, once its format's escapes and delimiters are removed."""

import json
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from formwork.grammar.backends import Backends
from formwork.grammar.constraints import ToolCalls
from formwork.grammar.protocols import Bitmask
from formwork.grammar.tools.formats import FORMATS
from formwork.grammar.tools.reader import Phase, Reader, Reading
from formwork.grammar.tools.translation import literal_tokens
from formwork.grammar.vocabulary.tokens import legal_tokens, mask_of

ESCAPES = {ord(letter): json.loads(f'"\\{letter}"').encode() for letter in '"\\/bfnrt'}
r"""The JSON escapes that a custom tool's input may use. `\u` is left out, as only rare controls need it."""
IN_INPUT = 3
"""The number of quotation marks in `{"input": "`, after which a custom tool's input begins."""


class Position(NamedTuple):
    """The tool-call reader's state, with its progress into a custom tool's input.

    It has no offset, so equal states can share cached tables.
    """

    reading: Reading = Reading()
    quotes: int = 0
    """How many quotation marks the JSON arguments of a tool with a grammar have had so far."""
    escaped: bool = False

    @property
    def in_escape(self) -> bool:
        return self.escaped or self.reading.held == b"\\"


class Effect(NamedTuple):
    """What a token adds to a custom tool's input."""

    text: bytes
    then: tuple[bytes, ...]
    """The texts of which a custom tool's grammar must allow at least one next. Empty if any will do.

    An empty text stands for the input's end.
    """


class Table(NamedTuple):
    """For one reader state, what each token that may be markup adds to a custom tool's input."""

    effects: dict[int, Effect]
    tokens: Bitmask
    unchanged: Bitmask
    """The mask of tokens that can add their own bytes, unchanged, to a custom tool's input."""


class InputDecoder:
    """Finds what each token adds to a custom tool's input. The matchers of one grammar share it."""

    def __init__(self, constraint: ToolCalls, special: list[str], backends: Backends) -> None:
        """Prepares to decode custom tools' inputs.

        `special` are the format's markers that are special tokens.
        """
        self._special = [marker.encode() for marker in special]
        self._syntax = FORMATS[constraint.format].arguments
        self._reader = Reader(constraint)
        self._custom = {tool.name for tool in constraint.tools if tool.grammar}
        self._vocabulary = vocabulary = backends.vocabulary
        markup = FORMATS[constraint.format].write([("", '{"input": ""}')]).encode()
        short = [token for token, piece in enumerate(vocabulary.pieces) if len(piece) == 1 or piece in markup]
        self.literal = literal_tokens(vocabulary) & ~mask_of(short, vocabulary.mask_words)
        self.table = lru_cache(maxsize=64)(self._table)

    def after(self, position: Position, piece: bytes) -> tuple[Position, Effect] | None:
        reading, quotes, escaped = position
        reading, spans = self._reader.read(reading, piece)
        text, closed = bytearray(), False
        for span in (span for span in spans if span.tool in self._custom):
            quotes = quotes if span.text else 0
            for byte in span.text:
                if escaped and byte not in ESCAPES:
                    return None
                if escaped:
                    text += ESCAPES[byte]
                elif byte == ord('"'):
                    closed |= quotes == IN_INPUT
                    quotes += 1
                elif quotes == IN_INPUT and byte != ord("\\"):
                    text.append(byte)
                escaped = not escaped and byte == ord("\\")
        then: tuple[bytes, ...] = (b"",) * closed
        if quotes == IN_INPUT and Position(reading, quotes, escaped).in_escape:
            then = tuple(ESCAPES.values())
        elif quotes == IN_INPUT and reading.held:
            # Text can't run on into a special token, so what spells the start of one is part of the input.
            closer = self._syntax.exit(reading.within)
            may_close = all(closer.find(marker) not in range(len(reading.held)) for marker in self._special)
            then = (reading.held, b"") if may_close else (reading.held,)
        reading = reading._replace(offset=0, calls=min(reading.calls, 1))
        return Position(reading, quotes, escaped), Effect(bytes(text), then)

    def is_before_input(self, position: Position) -> bool:
        reading = position.reading
        return (
            reading.phase is Phase.ARGUMENTS and reading.tool in self._custom and position.quotes < IN_INPUT
        )

    def _table(self, position: Position) -> Table:
        pieces, words = self._vocabulary.pieces, self._vocabulary.mask_words
        tokens = [token for token in legal_tokens(~self.literal) if token < len(pieces) and pieces[token]]
        if position.in_escape:
            tokens = [token for token in tokens if pieces[token][0] in (*ESCAPES, ord("'"))]
        elif held := position.reading.held:
            # Any other token shows held text to be a part of the input, and is then read as it is without it.
            closer = self._syntax.exit(position.reading.within)
            rest = (closer if closer.startswith(held) else closer.lstrip()).removeprefix(held)
            tokens = [token for token in tokens if rest.startswith(pieces[token][: len(rest)])]
        found = [(token, after) for token in tokens if (after := self.after(position, pieces[token]))]
        unchanged = [
            token
            for token, (following, effect) in found
            if effect.text + following.reading.held == pieces[token] and b"\\" not in pieces[token]
        ]
        effects = {token: effect for token, (_, effect) in found}
        return Table(effects, mask_of(list(effects), words), mask_of(unchanged, words))


@lru_cache(maxsize=4)
def lettered_tokens(backends: Backends) -> dict[int, NDArray[np.int32]]:
    """Maps each JSON escape letter to the tokens that start with it, each paired with its tail's token."""
    pieces, token_of = backends.vocabulary.pieces, backends.retokenizer.token
    found = {}
    for letter in b"bfnrt":
        pairs = (
            (token, token_of(pieces[token][1:])) for token in backends.tokens.starting_with(bytes([letter]))
        )
        found[letter] = np.array([pair for pair in pairs if pair[1] is not None], np.int32).reshape(-1, 2).T
    return found
