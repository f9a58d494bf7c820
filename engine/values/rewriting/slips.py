"""Repairs of small mistakes inside a JSON string, such as an unescaped quote or an invalid escape."""

import re
from dataclasses import dataclass

import regex

from formwork.engine.values.policy import Replace, Slip
from formwork.engine.values.rewriting.forms import OwnForm
from formwork.engine.values.strings import is_closed, string_at
from formwork.grammar.guides.passages import Passages
from formwork.grammar.guides.recovery import STOP
from formwork.grammar.protocols import Bitmask, Intervention
from formwork.grammar.schema.reading.values import json_string

MAX_ESCAPE_TOKENS = 16
MAX_WORD_TOKENS = 64
MAX_WORD_BYTES = 96

_WORD = regex.compile(r" ?[^\p{L}\s\\\"\ufffd]{0,3}\p{LC}[\p{LC}\p{M}]*")
"""Matches a word in a script with letter case, after any space and punctuation before it."""
_HIGH, _LOW = rb"u[dD][89abAB][0-9a-fA-F]{2}", rb"u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = re.compile(rb"\\(?:%s\\%s|u[0-9a-fA-F]{4}|.)" % (_HIGH, _LOW), re.DOTALL)
_UNFINISHED = rb"\\(?:u[0-9a-fA-F]{0,3})?"
UNFINISHED_ESCAPE = re.compile(rb"(?<!\\)(?>(?:\\\\)*)(\\%s(?:%s)?|%s)\Z" % (_HIGH, _UNFINISHED, _UNFINISHED))


@dataclass
class InString(OwnForm):
    string_start: int

    def is_over(self, written: bytes, count: int) -> bool:
        return True

    def _mend(self, options: list[bytes], written: bytes | None = None) -> Replace:
        mended = Intervention(self.pointer, "rewritten", call=self.call) if options else None
        return Replace(self.start, options, self.key, mended, Slip(self.string_start, written))


@dataclass
class InnerQuote(InString):
    """The repair of an unescaped `"` that belongs to a JSON string's text, and was not meant to end it."""

    before: bytes
    """A JSON string's text before a quotation mark that may or may not end it."""
    after: bytes | None
    """The text after a quotation mark that closed a JSON string but may belong inside it. None before it."""

    def extra_tokens(self) -> list[Bitmask]:
        if self.after == b"" and has_open_quote(self.before):
            return [self.tokens.after_inner_quote, self.tokens.second_quote]
        return [self.tokens.inner_quote if self.after is None else self.tokens.after_inner_quote]

    def rewrite(self, written: bytes, locale: str | None) -> Replace:
        return self._mend([written.replace(b'"', b'\\"', 1)])


@dataclass
class OtherCase(InString):
    """The repair of a word that the model quotes from the source text in the wrong letter case.

    The model finishes the word first, since `Me` may begin `Mexican` as well as stand for the source's `ME`.
    """

    before: bytes
    passages: Passages

    def extra_tokens(self) -> list[Bitmask]:
        def starters() -> Bitmask:
            cases = str.lower, str.title, str.upper
            return self.tokens.starting(
                {case(word).encode() for word in self._next_words() for case in cases}
            )

        return [self.passages.memo(OtherCase, starters) if self.before == b'"' else starters()]

    def is_over(self, written: bytes, count: int) -> bool:
        return count >= MAX_WORD_TOKENS or _finished_word(written) is not None

    def rewrite(self, written: bytes, locale: str | None) -> Replace:
        own = _finished_word(written) or ""
        same = sorted(word.encode() for word in self._next_words() if word.casefold() == own.casefold())
        return self._mend(same, own.encode())

    def _next_words(self) -> set[str]:
        text, offsets = self.passages.text, self.passages.after(self.before[1:])
        rests = (text[offset : offset + MAX_WORD_BYTES].decode(errors="replace") for offset in offsets)
        return {word[0] for rest in rests if (word := _WORD.match(rest))}


@dataclass
class JoinedLines(InString):
    r"""The repair of a comma or `\n` in a quoted value, where the source text has a line break."""

    def extra_tokens(self) -> list[Bitmask]:
        return [self.tokens.starting([b",", b"\\n"])]

    def rewrite(self, written: bytes, locale: str | None) -> Replace:
        return self._mend([b" "], b", " if written == b"," else b"\\n")


@dataclass
class Escape(InString):
    r"""The repair of a JSON escape that is needless, like `\u00f6`, or invalid, like `\h`."""

    starters: Bitmask
    source: str

    def extra_tokens(self) -> list[Bitmask]:
        return [self.starters]

    def is_over(self, written: bytes, count: int) -> bool:
        return count >= MAX_ESCAPE_TOKENS or not UNFINISHED_ESCAPE.search(written)

    def rewrite(self, written: bytes, locale: str | None) -> Replace:
        plain = _ESCAPE.sub(self._plainly, written)
        if plain == written or UNFINISHED_ESCAPE.search(written):
            return self._mend([])
        if all(map(_is_json, _ESCAPE.findall(written))):
            return Replace(self.start, [plain], self.key, None)
        return self._mend([plain])

    def _plainly(self, escape: re.Match[bytes]) -> bytes:
        text = escape[0]
        if text == b"\\'" and "\\'" not in self.source:
            return b"'"
        if not _is_json(text):
            return b"\\" + text
        character = string_at(b'"' + text)
        # Half of a surrogate pair is no character.
        return json_string(character)[1:-1] if len(character) == 1 else text


def has_open_quote(string: bytes) -> bool:
    return string.count(b'\\"') % 2 == 1


def _finished_word(written: bytes) -> str | None:
    """Returns the first word that the model wrote, or "" if there is none. None while it is unfinished."""
    string = b'"' + UNFINISHED_ESCAPE.sub(b"", written)
    # A token may end inside a character.
    text = string_at(string).rstrip("\ufffd")
    word = _WORD.match(text)
    is_open = word.end() == len(text) if word else not any(map(str.isalpha, text))
    if is_open and not is_closed(string) and not written.endswith((b"\n", STOP)):
        return None
    return word[0] if word else ""


def _is_json(escape: bytes) -> bool:
    return len(escape) > 2 or escape[1] in b'"\\/bfnrt'
