"""Holds a custom tool's input to the tool's own grammar.

The input is a string argument, with the escapes and the delimiters of the call's format around it. So a
second matcher is given its decoded text, and a token is legal where both matchers allow it.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from formwork.grammar import text as text_grammars
from formwork.grammar.backends import Backends
from formwork.grammar.constraints import ToolCalls
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.guides.grammar import MatcherGrammar
from formwork.grammar.guides.probe import Probe
from formwork.grammar.protocols import Bitmask, Matcher
from formwork.grammar.tools.formats import FORMATS
from formwork.grammar.tools.reader import Phase, Reader, Reading
from formwork.grammar.tools.translation import literal_tokens
from formwork.grammar.vocabulary.tokens import is_legal, legal_tokens, mask_of

_ESCAPES = {ord(letter): json.loads(f'"\\{letter}"').encode() for letter in '"\\/bfnrt'}
"""`\\u` is left out: an input can be written without it, but for rare control characters."""
_IN_INPUT = 3
"""Quotation marks in `{"input": "`."""


def with_input_grammars(
    calls: Callable[[], Matcher], constraint: ToolCalls, special: list[str], backends: Backends
) -> Callable[[], Matcher]:
    """Both make matchers for the calls. The second's also enforce the grammars that tools have."""
    inputs = {}
    for tool in constraint.tools:
        if tool.grammar is None:
            continue
        try:
            inputs[tool.name] = cast(MatcherGrammar, text_grammars.build(tool.grammar, backends)).pool.make
        except ConstraintRefused as error:
            raise ConstraintRefused(f"In the grammar of the tool `{tool.name}`: {error}") from None
    if not inputs:
        return calls
    decoder = InputDecoder(constraint, special, backends)
    return lambda: CustomInputMatcher(calls(), inputs, decoder, backends)


class Position(NamedTuple):
    """A place in the reply, without its offset, so that it recurs."""

    reading: Reading = Reading()
    quotes: int = 0
    """How many the arguments of a tool with a grammar have had, as JSON."""
    escaped: bool = False

    @property
    def in_escape(self) -> bool:
        return self.escaped or self.reading.held == b"\\"


class Effect(NamedTuple):
    """What a token does to an input."""

    text: bytes
    then: tuple[bytes, ...]
    """If any, one of these must be able to follow. The empty one is the end of the input."""


class InputDecoder:
    """Shared by the matchers of one grammar."""

    def __init__(self, constraint: ToolCalls, special: list[str], backends: Backends) -> None:
        """`special` are the format's markers that are special tokens."""
        self._special = [marker.encode() for marker in special]
        self._syntax = FORMATS[constraint.format].arguments
        self._reader = Reader(constraint)
        self._custom = {tool.name for tool in constraint.tools if tool.grammar}
        self._vocabulary = vocabulary = backends.vocabulary
        markup = FORMATS[constraint.format].write([("", '{"input": ""}')]).encode()
        short = [token for token, piece in enumerate(vocabulary.pieces) if len(piece) == 1 or piece in markup]
        self._literal = literal_tokens(vocabulary) & ~mask_of(short, vocabulary.mask_words)
        self.effects = lru_cache(maxsize=64)(self._effects)

    def after(self, position: Position, piece: bytes) -> tuple[Position, Effect] | None:
        reading, quotes, escaped = position
        reading, spans = self._reader.read(reading, piece)
        text, closed = bytearray(), False
        for span in (span for span in spans if span.tool in self._custom):
            quotes = quotes if span.text else 0
            for byte in span.text:
                if escaped and byte not in _ESCAPES:
                    return None
                if escaped:
                    text += _ESCAPES[byte]
                elif byte == ord('"'):
                    closed |= quotes == _IN_INPUT
                    quotes += 1
                elif quotes == _IN_INPUT and byte != ord("\\"):
                    text.append(byte)
                escaped = not escaped and byte == ord("\\")
        then: tuple[bytes, ...] = (b"",) * closed
        if quotes == _IN_INPUT and Position(reading, quotes, escaped).in_escape:
            then = tuple(_ESCAPES.values())
        elif quotes == _IN_INPUT and reading.held:
            # Text can't run on into a special token, so what spells the start of one is part of the input.
            closer = self._syntax.exit(reading.within)
            may_close = all(closer.find(marker) not in range(len(reading.held)) for marker in self._special)
            then = (reading.held, b"") if may_close else (reading.held,)
        reading = reading._replace(offset=0, calls=min(reading.calls, 1))
        return Position(reading, quotes, escaped), Effect(bytes(text), then)

    def is_before_input(self, position: Position) -> bool:
        reading = position.reading
        return (
            reading.phase is Phase.ARGUMENTS and reading.tool in self._custom and position.quotes < _IN_INPUT
        )

    def _effects(self, position: Position, legal: bytes) -> tuple[Bitmask, Bitmask, dict[Effect, list[int]]]:
        """Of the tokens in the mask `legal`: the literal ones, those that may be, and the others' effects.

        A token may be literal if the input can hold its bytes, which follow any that were held back.
        """
        mask = np.frombuffer(legal, np.int32)
        effects, literal = defaultdict(list), []
        for token in legal_tokens(mask & ~self._literal):
            piece = self._vocabulary.pieces[token]
            if found := self.after(position, piece):
                following, effect = found
                effects[effect].append(token)
                if (
                    effect.text + following.reading.held == position.reading.held + piece
                    and b"\\" not in piece
                ):
                    literal.append(token)
        return (
            mask & self._literal,
            mask_of(literal, len(mask)),
            effects,
        )


class Frame(NamedTuple):
    position: Position
    matcher: Matcher | None = None
    """The input's, while that is open."""
    taken: int = 0
    """How many tokens the last step gave to `fed`."""
    fed: Matcher | None = None


class CustomInputMatcher:
    def __init__(
        self,
        calls: Matcher,
        inputs: Mapping[str, Callable[[], Matcher]],
        decoder: InputDecoder,
        backends: Backends,
    ) -> None:
        self._calls = calls
        self._inputs = inputs
        self._decoder = decoder
        self._backends = backends
        self._frames = [Frame(Position())]

    def fill_mask(self, mask: Bitmask) -> None:
        self._calls.fill_mask(mask)
        position, matcher = self._frames[-1][:2]
        if matcher is not None:
            mask &= self._input_mask(position, matcher, mask)
        elif self._decoder.is_before_input(position):
            with Probe(self, self._backends.retokenizer) as probe:
                mask[:] = mask_of(list(filter(probe.allows, legal_tokens(mask))), len(mask))

    def accept(self, token: int) -> bool:
        if not self._calls.accept(token):
            return False
        frame = self._after(token)
        if frame is None:
            self._calls.rollback(1)
            return False
        self._frames.append(frame)
        return True

    def rollback(self, count: int) -> None:
        self._calls.rollback(count)
        for _ in range(count):
            frame = self._frames.pop()
            if frame.fed is not None:
                frame.fed.rollback(frame.taken)

    def forced_bytes(self) -> bytes:
        return self._calls.forced_bytes()

    def reset(self) -> None:
        self._calls.reset()
        del self._frames[1:]

    def _after(self, token: int) -> Frame | None:
        before, matcher = self._frames[-1][:2]
        vocabulary = self._backends.vocabulary
        found = self._decoder.after(
            before, b"" if token in vocabulary.stop_tokens else vocabulary.pieces[token]
        )
        if found is None:
            return None
        position, effect = found
        is_open = position.quotes == _IN_INPUT
        if not (is_open or effect.then):
            return Frame(position)
        matcher = matcher or self._inputs[before.reading.tool or position.reading.tool or ""]()
        if not self._allows(matcher, effect):
            return None
        tokens = self._backends.retokenizer.split(effect.text)
        return Frame(position, matcher if is_open else None, sum(map(matcher.accept, tokens)), matcher)

    def _input_mask(self, position: Position, matcher: Matcher, legal: Bitmask) -> Bitmask:
        literal, maybe_literal, effects = self._decoder.effects(position, legal.tobytes())
        first = self._mask_after(matcher, b"")
        if position.in_escape:
            allowed = self._after_escapes(matcher) & literal
        else:
            held = position.reading.held
            allowed = (self._mask_after(matcher, held) if held else first) & (literal | maybe_literal)
        of_byte = self._backends.tokens.of_byte
        others = [
            tokens
            for effect, tokens in effects.items()
            if not all(is_legal(allowed, token) for token in tokens)
            and (not effect.text or is_legal(first, of_byte[effect.text[0]]))
            and self._allows(matcher, effect)
        ]
        return allowed | mask_of([token for tokens in others for token in tokens], len(legal))

    def _mask_after(self, matcher: Matcher, text: bytes) -> Bitmask:
        mask = np.zeros(self._backends.vocabulary.mask_words, np.int32)
        with Probe(matcher, self._backends.retokenizer) as probe:
            if probe.take_text(text):
                matcher.fill_mask(mask)
        return mask

    def _after_escapes(self, matcher: Matcher) -> Bitmask:
        """The tokens that finish an escape with a letter, and whose rest is a token that may follow it."""
        allowed: list[int] = []
        for letter, (tokens, rests) in _lettered_tokens(self._backends).items():
            mask = self._mask_after(matcher, _ESCAPES[letter])
            allowed += tokens[mask[rests >> 5] >> (rests & 31) & 1 == 1].tolist()
        return mask_of(allowed, self._backends.vocabulary.mask_words)

    def _allows(self, matcher: Matcher, effect: Effect) -> bool:
        retokenizer, stop = self._backends.retokenizer, self._backends.vocabulary.stop_tokens[0]

        def may_follow(text: bytes) -> bool:
            with Probe(matcher, retokenizer) as ahead:
                return ahead.take_text(text) if text else ahead.allows(stop)

        with Probe(matcher, retokenizer) as probe:
            return probe.take_text(effect.text) and (not effect.then or any(map(may_follow, effect.then)))


@lru_cache(maxsize=4)
def _lettered_tokens(backends: Backends) -> dict[int, NDArray[np.int32]]:
    """For each letter of an escape: a row of the tokens that start with it, and a row of their rests."""
    pieces, token_of = backends.vocabulary.pieces, backends.retokenizer.token
    found = {}
    for letter in b"bfnrt":
        pairs = (
            (token, token_of(pieces[token][1:])) for token in backends.tokens.starting_with(bytes([letter]))
        )
        found[letter] = np.array([pair for pair in pairs if pair[1] is not None], np.int32).reshape(-1, 2).T
    return found
