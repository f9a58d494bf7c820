"""Holds a custom tool's input to the tool's own grammar.

The input is a string argument, with the escapes and the delimiters of the call's format around it. So a
second matcher is given its decoded text, and a token is legal where both matchers allow it.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple, cast

import numpy as np

from formwork.grammar import text as text_grammars
from formwork.grammar.backends import Backends
from formwork.grammar.constraints import ToolCalls
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.guides.grammar import MatcherGrammar
from formwork.grammar.guides.probe import Probe
from formwork.grammar.protocols import Bitmask, Matcher
from formwork.grammar.tools.decoding import ESCAPES, IN_INPUT, Effect, InputDecoder, Position, lettered_tokens
from formwork.grammar.vocabulary.tokens import are_legal, is_legal, legal_tokens, mask_of


def with_input_grammars(
    calls: Callable[[], Matcher], constraint: ToolCalls, special: list[str], backends: Backends
) -> Callable[[], Matcher]:
    """Wraps a factory of matchers for calls, so that its matchers also enforce custom tools' own grammars."""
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


class Frame(NamedTuple):
    position: Position
    matcher: Matcher | None = None
    """The matcher of a custom tool's input, while that input is being written."""
    taken: int = 0
    """How many tokens the last step fed to the matcher of the custom tool's input."""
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
            mask[:] = self._input_mask(position, matcher, mask)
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
        is_open = position.quotes == IN_INPUT
        if not (is_open or effect.then):
            return Frame(position)
        matcher = matcher or self._inputs[before.reading.tool or position.reading.tool or ""]()
        if not self._allows(matcher, effect):
            return None
        tokens = self._backends.retokenizer.split(effect.text)
        return Frame(position, matcher if is_open else None, sum(map(matcher.accept, tokens)), matcher)

    def _input_mask(self, position: Position, matcher: Matcher, legal: Bitmask) -> Bitmask:
        """Narrows a mask of legal tokens to those that a custom tool's own grammar allows too."""
        table, held = self._decoder.table(position), position.reading.held
        following = self._mask_after(matcher, b"")
        if position.in_escape:
            allowed = self._after_escapes(matcher) & self._decoder.literal
        elif held:
            with Probe(matcher, self._backends.retokenizer) as probe:
                allowed = np.zeros_like(legal)
                if probe.take_text(held):
                    flushed = position._replace(reading=position.reading._replace(held=b""))
                    allowed = self._input_mask(flushed, matcher, legal & ~table.tokens)
        else:
            allowed = following & (self._decoder.literal | table.unchanged)
        first_bytes = {
            byte for byte, token in self._backends.tokens.of_byte.items() if is_legal(following, token)
        }

        @cache
        def allows(effect: Effect) -> bool:
            return (not effect.text or effect.text[0] in first_bytes) and self._allows(matcher, effect)

        others = [
            token for token in legal_tokens(legal & table.tokens & ~allowed) if allows(table.effects[token])
        ]
        return legal & (allowed | mask_of(others, len(legal)))

    def _mask_after(self, matcher: Matcher, text: bytes) -> Bitmask:
        mask = self._backends.vocabulary.empty_mask()
        with Probe(matcher, self._backends.retokenizer) as probe:
            if probe.take_text(text):
                matcher.fill_mask(mask)
        return mask

    def _after_escapes(self, matcher: Matcher) -> Bitmask:
        """Returns the tokens that may follow a backslash in a custom tool's input, such as `next`."""
        allowed: list[int] = []
        for letter, (tokens, rests) in lettered_tokens(self._backends).items():
            mask = self._mask_after(matcher, ESCAPES[letter])
            allowed += tokens[are_legal(mask, rests)].tolist()
        return mask_of(allowed, self._backends.vocabulary.mask_words)

    def _allows(self, matcher: Matcher, effect: Effect) -> bool:
        retokenizer, stop = self._backends.retokenizer, self._backends.vocabulary.stop_tokens[0]

        def may_follow(text: bytes) -> bool:
            with Probe(matcher, retokenizer) as ahead:
                return ahead.take_text(text) if text else ahead.take(stop)

        with Probe(matcher, retokenizer) as probe:
            return probe.take_text(effect.text) and (not effect.then or any(map(may_follow, effect.then)))
