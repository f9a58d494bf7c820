"""Slips inside a string. Each is mended at once, and the model goes on from there."""

import re
from dataclasses import dataclass

from formwork.engine.values.policy import Replace, Slip
from formwork.engine.values.rewriting.forms import OwnForm
from formwork.engine.values.strings import string_at
from formwork.grammar.guides.passages import Passages
from formwork.grammar.protocols import Bitmask, Intervention
from formwork.grammar.schema.reading.values import json_string
from formwork.grammar.vocabulary.tokens import mask_of

MAX_ESCAPE_TOKENS = 16

_NEXT_WORD = re.compile(rb" ?[^ \\]{1,24}")
_LINE_BREAKS = {b"\\": b"\\n", b",": b", "}
"""The first token with which a model joins two lines, and all that it stands for."""
_HIGH, _LOW = rb"u[dD][89abAB][0-9a-fA-F]{2}", rb"u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = re.compile(rb"\\(?:%s\\%s|u[0-9a-fA-F]{4}|.)" % (_HIGH, _LOW), re.DOTALL)
_UNFINISHED = rb"\\(?:u[0-9a-fA-F]{0,3})?"
UNFINISHED_ESCAPE = re.compile(rb"(?<!\\)(?:\\\\)*+(\\%s(?:%s)?|%s)\Z" % (_HIGH, _UNFINISHED, _UNFINISHED))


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
    """A `"` that may belong to the text of a string, and not end it."""

    before: bytes
    """The string up to `start`."""
    after: bytes | None
    """The text since the quote, once it has been taken to close the string."""

    def widen(self, mask: Bitmask) -> None:
        mask |= self.tokens.inner_quote if self.after is None else self.tokens.after_inner_quote
        if self.after == b"" and has_open_quote(self.before):
            mask |= self.tokens.second_quote

    def rewrite(self, written: bytes, locale: str | None) -> Replace:
        return self._mend([written.replace(b'"', b'\\"', 1)])


@dataclass
class NearQuote(InString):
    """A passage's next word in another case, or a comma or `\\n` where the source breaks the line."""

    before: bytes
    passages: Passages

    def widen(self, mask: Bitmask) -> None:
        def near_tokens() -> Bitmask:
            within = self.tokens.index.within
            return mask_of([token for variant, _ in self._variants() for token in within(variant)], len(mask))

        mask |= self.passages.memo(NearQuote, near_tokens) if self.before == b'"' else near_tokens()

    def rewrite(self, written: bytes, locale: str | None) -> Replace:
        options = {text[: len(written)] for variant, text in self._variants() if variant.startswith(written)}
        return self._mend(sorted(options), _LINE_BREAKS.get(written, written))

    def _variants(self) -> set[tuple[bytes, bytes]]:
        """What the model might write next, each with what the source has there."""
        offsets = self.passages.after(self.before[1:])
        words = {word[0] for offset in offsets if (word := _NEXT_WORD.match(self.passages.text, offset))}
        cases = (str.lower, str.title, str.upper)
        found = {(case(word.decode(errors="ignore")).encode(), word) for word in words for case in cases}
        return found | (
            {(b",", b" "), (b"\\n", b" ")} if self.passages.line_ends.intersection(offsets) else set()
        )


@dataclass
class Escape(InString):
    """An escape that the mask bans: a needless one, as `\\u00f6`, or one that JSON lacks, as `\\h`."""

    starters: Bitmask
    source: str

    def widen(self, mask: Bitmask) -> None:
        mask |= self.starters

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


def _is_json(escape: bytes) -> bool:
    return len(escape) > 2 or escape[1] in b'"\\/bfnrt'
