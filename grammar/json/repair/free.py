"""The values that a model may write in its own form, and the texts that can take their place."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from formwork.grammar.guides.layout import QUOTE
from formwork.grammar.guides.passages import Passages
from formwork.grammar.guides.recovery import STOP
from formwork.grammar.json.repair.dates import Shape, read_moment
from formwork.grammar.json.repair.enums import matching_options, means_absent
from formwork.grammar.json.repair.numbers import NUMBER, read_number
from formwork.grammar.protocols import Bitmask
from formwork.grammar.schema.forms import Slot
from formwork.grammar.schema.reading.values import json_string
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import retokenizer_for
from formwork.grammar.vocabulary.tokens import is_legal, mask_of

_STRING = re.compile(rb'\s*"((?:[^"\\\n\xff]|\\.)*+)')
_BARE_NUMBER = re.compile(rf"\s*-?[^\d\s\"]{{0,4}} ?(?:{NUMBER})?")
_UNFINISHED_GROUP = re.compile(r"(?:[,.'’]| \d{0,2})?")  # noqa: RUF001 (the Swiss separator)
_NEXT_WORD = re.compile(rb" ?[^ \\]{1,24}")
_ENDS_NUMBER = (b",", b"}", b"]", b" ", b"\n", STOP)


class FreeTokens:
    """Masks of the tokens with which a model leaves the required form, for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        def matching(pattern: str) -> Bitmask:
            fits = re.compile(pattern.encode(), re.DOTALL).match
            return mask_of([token for token, piece in ordinary if fits(piece)], vocabulary.mask_words)

        special = vocabulary.special_tokens
        ordinary = [pair for pair in enumerate(vocabulary.pieces) if pair[1] and pair[0] not in special]
        self.index = retokenizer_for(vocabulary).index
        self.any = matching("") | mask_of(vocabulary.stop_tokens, vocabulary.mask_words)
        self.in_string = matching(r'[^"\\\x00-\x1f]*(?:"|\Z)')
        self.starting_number = matching(r' ?(?:"|-?(?:\$|€|£|¥|₹))')
        self.inner_quote = matching(r'[^"\\\x00-\x1f]*"(?!\s*[,:}\]])[^\\\x00-\x1f]*\Z')
        self.after_inner_quote = matching(r' ?[^\s",:}\]`\\][^\\\x00-\x1f]*\Z')
        self.second_quote = matching('"')


@lru_cache(maxsize=4)
def free_tokens(vocabulary: Vocabulary) -> FreeTokens:
    return FreeTokens(vocabulary)


class Rewrite(NamedTuple):
    original: str
    options: list[bytes]
    """The reply must go on with one of these. With none, the mask alone decides."""


@dataclass
class FreeValue(ABC):
    """A place where the mask is wider than the schema."""

    start: int
    """The offset of the text that a rewrite replaces."""
    pointer: str
    call: int | None
    doubts_forced_run: bool
    """The source suggests that the model will leave the form here, so it must be asked."""

    @property
    def key(self) -> Hashable:
        """The same for all places in one value, which is rewritten at most once."""
        return self.call, self.pointer

    @abstractmethod
    def widen(self, mask: Bitmask, tokens: FreeTokens) -> None: ...

    @abstractmethod
    def is_over(self, written: bytes) -> bool:
        """`written` is the text from `start` on."""

    @abstractmethod
    def rewrite(self, written: bytes) -> Rewrite: ...


@dataclass
class FreeString(FreeValue):
    """A date, a time or a listed string."""

    slot: Slot
    shape: Shape | None

    def widen(self, mask: Bitmask, tokens: FreeTokens) -> None:
        if self.doubts_forced_run or not is_legal(mask, tokens.index.of_byte[QUOTE]):
            mask |= tokens.in_string

    def is_over(self, written: bytes) -> bool:
        return _string_is_over(written)

    def rewrite(self, written: bytes) -> Rewrite:
        text = _string_in(written)
        listed = [value for value in self.slot.values if isinstance(value, str)]
        options = list(map(json_string, matching_options(text, listed))) or _null_for(text, self.slot)
        if self.shape and not options:
            options = [b'"' + reading.encode() for reading in read_moment(text, self.shape)]
        return Rewrite(text, options)


@dataclass
class FreeNumber(FreeValue):
    slot: Slot
    source: str
    rests: set[bytes] | None
    """What the source's numbers have after the digits so far. None before the first digit."""

    def widen(self, mask: Bitmask, tokens: FreeTokens) -> None:
        if self.rests is None:
            mask |= tokens.starting_number
        else:
            mask |= mask_of([token for rest in self.rests for token in tokens.index.within(rest)], len(mask))

    def is_over(self, written: bytes) -> bool:
        if _STRING.match(written):
            return _string_is_over(written)
        text = written.decode(errors="replace")
        return not _UNFINISHED_GROUP.fullmatch(text, len(_bare_number(text)))

    def rewrite(self, written: bytes) -> Rewrite:
        is_string = _STRING.match(written)
        text = _string_in(written) if is_string else _bare_number(written.decode(errors="replace")).strip()
        numbers = [number.encode() + end for number in read_number(text, self.source) for end in _ENDS_NUMBER]
        indent = written[: len(written) - len(written.lstrip())]
        return Rewrite(text, [indent + option for option in numbers or _null_for(text, self.slot)])


@dataclass
class Misstep(FreeValue):
    """One token inside a string. It is replaced at once, and the model goes on from there."""

    before: bytes
    """The string up to `start`."""

    @property
    def key(self) -> Hashable:
        return self.start

    def is_over(self, written: bytes) -> bool:
        return True

    def rewrite(self, written: bytes) -> Rewrite:
        return Rewrite(_string_in(self.before) + written.decode(errors="ignore"), self.replacements(written))

    @abstractmethod
    def replacements(self, written: bytes) -> list[bytes]: ...


@dataclass
class InnerQuote(Misstep):
    """A `"` that may belong to the text of a string, and not end it."""

    after: bytes | None
    """The text since the quote, once it has been taken to close the string."""

    def widen(self, mask: Bitmask, tokens: FreeTokens) -> None:
        mask |= tokens.inner_quote if self.after is None else tokens.after_inner_quote
        if self.after == b"" and has_open_quote(self.before):
            mask |= tokens.second_quote

    def replacements(self, written: bytes) -> list[bytes]:
        return [written.replace(b'"', b'\\"', 1)]


@dataclass
class NearQuote(Misstep):
    """A passage's next word in another case, or a comma or `\\n` where the source breaks the line."""

    passages: Passages

    def widen(self, mask: Bitmask, tokens: FreeTokens) -> None:
        def near_tokens() -> Bitmask:
            return mask_of(
                [token for variant, _ in self._variants() for token in tokens.index.within(variant)],
                len(mask),
            )

        mask |= self.passages.memo(NearQuote, near_tokens) if self.before == b'"' else near_tokens()

    def replacements(self, written: bytes) -> list[bytes]:
        return sorted(
            {text[: len(written)] for variant, text in self._variants() if variant.startswith(written)}
        )

    def _variants(self) -> set[tuple[bytes, bytes]]:
        """What the model might write next, each with what the source has there."""
        offsets = self.passages.after(self.before[1:])
        words = {word[0] for offset in offsets if (word := _NEXT_WORD.match(self.passages.text, offset))}
        cases = (str.lower, str.title, str.upper)
        found = {(case(word.decode(errors="ignore")).encode(), word) for word in words for case in cases}
        return found | (
            {(b",", b" "), (b"\\n", b" ")} if self.passages.line_ends.intersection(offsets) else set()
        )


def has_open_quote(string: bytes) -> bool:
    return string.count(b'\\"') % 2 == 1


def _string_is_over(written: bytes) -> bool:
    string = _STRING.match(written)
    return string is None or written[string.end() :] not in (b"", b"\\")


def _string_in(written: bytes) -> str:
    string = _STRING.match(written)
    body = string[1].decode(errors="ignore") if string else ""
    try:
        return str(json.loads(f'"{body}"', strict=False)).encode(errors="replace").decode()
    except ValueError:
        return body


def _bare_number(text: str) -> str:
    found = _BARE_NUMBER.match(text)
    return found[0] if found else ""


def _null_for(text: str, slot: Slot) -> list[bytes]:
    return [b"null"] if b"null" in slot.listed and means_absent(text) else []
