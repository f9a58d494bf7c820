"""A JSON lexer that limits whitespace, digit runs and string escapes, the same under every schema.

The backends get free whitespace and long numbers. This small automaton bounds both, the same way for
each of them, and its masks are shared by all schemas.
"""

import re
import threading
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from formwork.grammar.backends import Backends
from formwork.grammar.constraints import Whitespace
from formwork.grammar.guides.layout import COLON, COMMA, QUOTE, WHITESPACE
from formwork.grammar.protocols import Bitmask
from formwork.grammar.schema.forms import MAX_DEPTH
from formwork.grammar.vocabulary.tokens import is_legal, legal_tokens, mask_of

MAX_EXPONENT_DIGITS = 2
"""The most digits of an exponent: few enough that every number is finite as a double."""
MAX_LINE_BREAKS = 2
MAX_BLANKS = 4
"""The most spaces in a row in generated JSON. An indent may have this many for each level, plus two."""
MASK_CACHE_BYTES = 24 << 20

_ESCAPE = re.compile(rb"\\(?:[^u]|u(?:d[89ab]..\\ud[c-f]..|(?!d[89a-f])....))", re.DOTALL)
_ESCAPE_ENDINGS = (rb"\u0000", rb"\ud800\udc00")
_PLAIN = re.compile(r'[^"\\\x00-\x1f\ud800-\udfff]+')


class Mode(IntEnum):
    """The JSON lexer's mode: inside a string or number, or else the kind of text that came last."""

    START = auto()
    OPENER = auto()
    COMMA = auto()
    COLON = auto()
    VALUE = auto()
    NUMBER = auto()
    STRING = auto()
    DONE = auto()


class LexerState(NamedTuple):
    mode: Mode = Mode.START
    depth: int = 0
    run: bytes = b""
    """The JSON lexer's unfinished whitespace, digits, escape or character, in a normalized form."""


class Lexer:
    def __init__(self, backends: Backends, whitespace: Whitespace, max_digits: int) -> None:
        self._whitespace = whitespace
        self._max_digits = max_digits
        self._pieces = backends.vocabulary.pieces
        self._of_byte = backends.tokens.of_byte
        words = backends.vocabulary.mask_words
        self._stops = mask_of(backends.vocabulary.stop_tokens, words)
        plain = [token for token, piece in enumerate(self._pieces) if _is_plain(piece)]
        self._plain = self._stops | mask_of(plain, words)
        self.plain = self._plain & ~mask_of(list(backends.vocabulary.special_tokens), words)
        """The mask of tokens that any JSON string can hold without an escape."""
        self._unspaced = ~mask_of(
            [t for b in WHITESPACE for t in backends.tokens.starting_with(bytes([b]))], words
        )
        self._verdicts = LRUCache[LexerState, tuple[Bitmask, Bitmask]](MASK_CACHE_BYTES // (8 * words))
        """For each JSON lexer state, a mask of the tokens not yet tried and a mask of those not refused."""
        self._lock = threading.Lock()
        self._step = lru_cache(maxsize=1 << 15)(self._after_byte)
        self.after = lru_cache(maxsize=1 << 14)(self._after)

    def narrow(self, state: LexerState, mask: Bitmask) -> None:
        if state.mode is Mode.DONE:
            return
        self._forbid_idle_whitespace(state, mask)
        with self._lock:
            untried, passing = self._verdicts.get(state) or self._first_verdicts(state)
        new = mask & untried
        if new.any():
            failing = [
                token for token in legal_tokens(new) if self._after(state, self._pieces[token]) is None
            ]
            passing = passing & ~mask_of(failing, len(mask))
            with self._lock:
                self._verdicts[state] = untried & ~new, passing
        mask &= passing

    def _first_verdicts(self, state: LexerState) -> tuple[Bitmask, Bitmask]:
        known = self._plain if state.mode is Mode.STRING and not state.run else self._stops
        return ~known, np.full_like(known, -1)

    def _forbid_idle_whitespace(self, state: LexerState, mask: Bitmask) -> None:
        """Masks out whitespace where no byte that could follow it is legal in the JSON."""
        if state.mode in (Mode.VALUE, Mode.NUMBER) and state.depth:
            following = b"}]"
        elif state.mode is Mode.OPENER and self._whitespace == "indent":
            following = b'"[{-0123456789tfn'
        else:
            return
        if not any(is_legal(mask, self._of_byte[byte]) for byte in following):
            mask &= self._unspaced

    def _after(self, state: LexerState, text: bytes) -> LexerState | None:
        """Returns the lexer's state after a text, or None if the text breaks one of its rules."""
        step = self._step
        for byte in text:
            following = step(state, byte)
            if following is None:
                return None
            state = following
        return state

    def _after_byte(self, state: LexerState, byte: int) -> LexerState | None:
        if state.mode is Mode.DONE:
            return state
        return _in_string(state, byte) if state.mode is Mode.STRING else self._outside(state, byte)

    def _outside(self, state: LexerState, byte: int) -> LexerState | None:
        mode, depth, run = state
        if mode is Mode.NUMBER:
            if byte in b"0123456789":
                most = MAX_EXPONENT_DIGITS + 1 if run.startswith(b"e") else self._max_digits
                return LexerState(mode, depth, run + b"0") if len(run) < most else None
            if byte in b".eE+-":
                return LexerState(mode, depth, b"" if byte in b"." else b"e")
            mode, run = Mode.VALUE, b""
        if byte in WHITESPACE:
            gap = self._longer_gap(LexerState(mode, depth, run), byte)
            return None if gap is None else LexerState(mode, depth, gap)
        if not self._ends_gap(LexerState(mode, depth, run), byte):
            return None
        if byte in b"{[":
            return LexerState(Mode.OPENER, depth + 1) if depth < MAX_DEPTH else None
        if byte in b"}]":
            return LexerState(Mode.VALUE, depth - 1) if depth > 1 else LexerState(Mode.DONE)
        if byte in b"-0123456789":
            return LexerState(Mode.NUMBER, depth, b"" if byte in b"-" else b"0")
        return LexerState(
            {QUOTE: Mode.STRING, COMMA: Mode.COMMA, COLON: Mode.COLON}.get(byte, Mode.VALUE), depth
        )

    def _longer_gap(self, state: LexerState, byte: int) -> bytes | None:
        if self._whitespace == "auto":
            breaks = state.run.count(b"\n")
            if byte in b"\n":
                return b"\n" * (breaks + 1) if breaks < MAX_LINE_BREAKS else None
            most = MAX_BLANKS * (state.depth + 2) if breaks else MAX_BLANKS
            return state.run + b" " if len(state.run) - breaks < most else None
        gap = state.run + bytes([byte])
        return gap if self._fixed_gap(state).startswith(gap) else None

    def _ends_gap(self, state: LexerState, byte: int) -> bool:
        """Whether a byte may follow the whitespace so far, under the rules for JSON layout."""
        closes = byte in b"}]"
        if state.mode is Mode.VALUE and not closes:
            return not state.run
        if self._whitespace == "auto":
            return True
        return state.run == (b"" if closes and state.mode is Mode.OPENER else self._fixed_gap(state))

    def _fixed_gap(self, state: LexerState) -> bytes:
        if self._whitespace == "compact" or state.mode is Mode.START:
            return b""
        if state.mode is Mode.COLON:
            return b" "
        return b"\n" + b"  " * (state.depth - (state.mode is Mode.VALUE))


@lru_cache(maxsize=12)
def lexer_for(backends: Backends, whitespace: Whitespace, max_digits: int) -> Lexer:
    return Lexer(backends, whitespace, max_digits)


def _in_string(state: LexerState, byte: int) -> LexerState | None:
    mode, depth, run = state
    if byte < 0x20:
        return None
    if not run and byte < 0x80 and byte not in b"\\":
        return (
            state if byte not in b'"' else LexerState(Mode.VALUE, depth) if depth else LexerState(Mode.DONE)
        )
    run = (run + bytes([byte])).lower()
    if run.startswith(b"\\"):
        is_whole = bool(_ESCAPE.fullmatch(run))
        is_viable = any(_ESCAPE.fullmatch(run + ending[len(run) :]) for ending in _ESCAPE_ENDINGS)
    else:
        length = 2 if run[0] < 0xE0 else 3 if run[0] < 0xF0 else 4
        is_viable = any(_is_plain(run.ljust(length, filler)) for filler in (b"\x80", b"\xbf"))
        is_whole = is_viable and len(run) == length
    return LexerState(mode, depth) if is_whole else LexerState(mode, depth, run) if is_viable else None


def _is_plain(text: bytes) -> bool:
    """Whether a text is whole characters that a JSON string can hold without an escape."""
    return bool(_PLAIN.fullmatch(text.decode(errors="surrogateescape")))
