"""Repairs of whole values that a model wrote in another format: dates, times, numbers and enum strings."""

import json
import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from formwork.engine.values.policy import Relaxation, Replace
from formwork.engine.values.rewriting.spellings import Shape, json_number, same_words, spell
from formwork.engine.values.rewriting.tokens import FreeTokens
from formwork.engine.values.strings import STRING, is_closed, string_at
from formwork.grammar.guides.recovery import STOP
from formwork.grammar.protocols import Bitmask, Intervention, InterventionKind
from formwork.grammar.readings.numbers import read_number
from formwork.grammar.schema.forms import Slot
from formwork.grammar.schema.reading.values import json_string

MAX_DETOUR_TOKENS = 32
"""The most tokens that a model may spend on a value outside the schema. A longer value is not rewritten."""
MAX_ESCAPES = 128
r"""How many `\uXXXX` escapes, at six tokens each, don't count towards `MAX_DETOUR_TOKENS`."""

_BARE_NUMBER = re.compile(rb'\s*((?>(?:[^,"}\]\n\xff]|,(?=[0-9-]))*))(,?)')
_ENDS_NUMBER = (b",", b"}", b"]", b" ", b"\n", STOP)


@dataclass
class OwnForm(Relaxation):
    """A place in a JSON reply where the model may use a format that the schema forbids, to be rewritten."""

    tokens: FreeTokens
    pointer: str
    call: int | None

    def fill_detour_mask(self, mask: Bitmask) -> None:
        mask[:] = self.tokens.any

    @abstractmethod
    def rewrite(self, written: bytes, locale: str | None) -> Replace:
        """Returns the repair for a value that the model wrote outside the schema, perhaps unfinished."""


@dataclass
class FreeValue(OwnForm):
    slot: Slot
    admits: Callable[[Any], bool]
    """A function that says whether the schema allows a given value at this place in the reply."""

    def is_over(self, written: bytes, count: int) -> bool:
        if count >= MAX_DETOUR_TOKENS + 6 * min(written.count(b"\\u"), MAX_ESCAPES):
            return True
        if string := STRING.match(written):
            return written[string.end() :] not in (b"", b"\\")
        return _bare_number(written)[1]

    def _replace(
        self, written: bytes, options: list[bytes], kind: InterventionKind | None, text: str
    ) -> Replace:
        indent = written[: len(written) - len(written.lstrip())]
        done = kind and Intervention(self.pointer, kind, text, self.call)
        return Replace(self.start, [indent + option for option in options], self.key, done)


@dataclass
class FreeString(FreeValue):
    """A place where the model may write an enum's string, a date or a time in any format, to be rewritten."""

    shape: Shape | None
    is_open: bool
    """Whether the string's opening quote has been written. One token may hold it and more."""

    def extra_tokens(self) -> list[Bitmask]:
        if self.is_open:
            return [self.tokens.in_string]
        return [self.tokens.opening, *([self.tokens.bare_number] if self.shape is Shape.DECIMAL else [])]

    def rewrite(self, written: bytes, locale: str | None) -> Replace:
        (text, is_ended), starts = _own_text(written), [""]
        if is_ended:
            if self.admits(text):
                kind: InterventionKind | None = None if is_closed(written) else "rewritten"
                return self._replace(written, [json_string(text)], kind, text)
            if listed := same_words(text, (value for value in self.slot.values if isinstance(value, str))):
                return self._replace(written, list(map(json_string, listed)), "rewritten", text)
        if self.shape:
            texts, is_whole = spell(text, self.shape, locale)
            if is_whole and is_ended:
                # A time that ends in a sign is left for the model to give its zone.
                options = [b'"' + each.encode() for each in texts if each[-1] in "+-"]
                if options := options + [json_string(each) for each in texts if self.admits(each)]:
                    return self._replace(written, options, "rewritten", text)
            elif texts:
                starts = texts
        # What else the schema lists, such as null, stays open to the model.
        others = [each for each in self.slot.listed if self.shape or not each.startswith(b'"')]
        return self._replace(written, [b'"' + start.encode() for start in starts] + others, "mismatch", text)


@dataclass
class FreeNumber(FreeValue):
    rests: list[bytes] | None
    """How the source text's numbers continue after the digits that the reply has written.

    None before the first digit.
    """
    is_open: bool = False
    """Whether the number being written ends in a digit, so that a sign such as `%` or `/` may follow."""

    def extra_tokens(self) -> list[Bitmask]:
        if self.rests is None:
            return [self.tokens.starting_number]
        masks = [self.tokens.after_number] if self.is_open else []
        return [*masks, self.tokens.starting(self.rests)] if self.rests else masks

    def rewrite(self, written: bytes, locale: str | None) -> Replace:
        text, is_whole = _own_text(written)
        numbers = map(json_number, read_number(text, locale) if is_whole else ())
        numbers_here = [number.encode() for number in numbers if self.admits(json.loads(number))]
        options = [number + end for number in numbers_here for end in _ENDS_NUMBER]
        return self._replace(written, options, "rewritten" if options else "mismatch", text)


def _own_text(written: bytes) -> tuple[str, bool]:
    """Returns the text of a value that the model wrote, quoted or not, and whether the model finished it."""
    return (string_at(written), is_closed(written)) if STRING.match(written) else _bare_number(written)


def _bare_number(written: bytes) -> tuple[str, bool]:
    """Returns the text of an unquoted number that the model wrote, and whether a delimiter has ended it.

    A comma before a digit is part of the number.
    """
    found = _BARE_NUMBER.match(written)
    assert found
    return found[1].decode(errors="replace").strip(), found.end() < len(written)
