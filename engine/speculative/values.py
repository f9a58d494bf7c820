"""Drafts the next token of a JSON string or number: copied from the prompt, repeated, or its end."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from formwork.engine.speculative.copying import SURE_BYTES, Copier, Starts
from formwork.engine.speculative.cues import Cue
from formwork.engine.speculative.fields import Closed, Field, read_values
from formwork.engine.speculative.forecast import Forecast
from formwork.engine.speculative.history import FieldHistory, History, TenantHistory
from formwork.engine.speculative.next_tokens import NextTokens
from formwork.engine.speculative.word_starts import SHAPES

LOOKAHEAD_BYTES = 24
MAX_EARLIER = 12
MAX_KEYS = 256
LEAD_BYTES = 48

_KINDS = re.sub(rb"[^0a\n .,]", b"-", re.sub(rb"[A\x80-\xff]", b"a", SHAPES).replace(b"<", b"\n"))
"""A table of each byte's character class. `<` counts as a line break, since it starts chat markup."""
_NAMES = dict(zip(b"0a\n .,-", ("digit", "letter", "line", "space", "sign", "sign", "sign"), strict=True))
_COPY, _CLOSE = (
    {kind: f"{verb} before {name}" for kind, name in _NAMES.items()} for verb in ("copy", "close")
)


@dataclass(slots=True)
class OpenValue:
    """What the drafter knows of the JSON value that the model is writing."""

    key: bytes
    quoted: bool
    start: int
    lead: bytes
    """The reply's text just before `start`, which shows whether the reply is still at this value."""
    field: FieldHistory
    starts: Starts
    earlier: list[tuple[bytes, Cue]]
    """The reply's earlier values that this one may repeat, the likeliest first."""
    after: int
    """The offset in the prompt at which the last JSON value that the model copied from it ends."""
    matched: bytes = b""
    """The JSON value's text when the drafter last searched the prompt for it."""
    source: tuple[int, str] = (-1, "")
    """Where the JSON value being written last matched the prompt, or -1, and how it was found."""


class ValueProposer:
    """Proposes the next token of one reply's strings and numbers."""

    def __init__(
        self, prompt: list[int], history: History, tenant: TenantHistory, schema: int, next_tokens: NextTokens
    ) -> None:
        """Starts drafting JSON values for a reply. `schema` is a hash of the tenant and the constraint."""
        pieces = list(map(next_tokens.retokenizer.pieces.__getitem__, prompt))
        self.prompt = b"".join(pieces)
        self._prompt_tokens, self._prompt_offsets = prompt, list(accumulate(map(len, pieces), initial=0))
        self._history = history
        self._schema = schema
        self._next_tokens = next_tokens
        self._copier = Copier(self.prompt, tenant)
        self._fields: dict[bytes, FieldHistory] = {}
        self._starts: dict[bytes, Starts] = {}
        self._closed: list[tuple[Closed, int]] = []
        """The reply's last JSON values, each with the prompt offset at which the last copied one ends."""
        self._read = 0, b""
        self._studied = 0, self._read
        """How many of the reply's finished values the drafter has learned from, and how far it had read."""

    def field(self, key: bytes) -> FieldHistory:
        if (field := self._fields.get(key)) is None:
            if len(self._fields) > MAX_KEYS:
                self._fields, self._starts = {}, {}
            field = self._fields[key] = self._history.field(hash((self._schema, key)))
        return field

    def study(self, text: bytearray) -> None:
        """Lets the drafter learn from the reply's newly finished JSON values. It must hold no drafts."""
        count, self._read = self._studied
        del self._closed[count:], self._closed[:-MAX_EARLIER]
        self._read_values(text, learn=True)
        self._studied = len(self._closed), self._read

    def open(self, text: bytearray, at: Field) -> OpenValue:
        self._read_values(text, learn=False)
        field, start = self.field(at.key), len(text) - len(at.value or b"")
        earlier: list[tuple[bytes, Cue]] = []
        after = self._closed[-1][1] if self._closed else len(self.prompt)
        for closed, _ in reversed(self._closed):
            if closed.key == field.repeats:
                earlier.insert(0, (closed.text, "repeated as before"))
                break
        earlier += [
            (closed.text, ("earlier", min(n, 2))) for n, (closed, _) in enumerate(reversed(self._closed))
        ]
        starts = self._starts[at.key] = self._copier.starts(at.key, field, after)
        lead = bytes(text[max(start - LEAD_BYTES, 0) : start])
        return OpenValue(at.key, at.quoted, start, lead, field, starts, earlier, after)

    def propose_start(self, forecast: Forecast, open_value: OpenValue) -> None:
        first_token, prompt = self._next_tokens.of, self.prompt
        for start, cue in open_value.starts:
            if cue[0] != "marked less" or cue[1]:
                forecast.propose(first_token(b"", prompt[start : start + LOOKAHEAD_BYTES]), cue)
        for text, cue in open_value.earlier[:2]:
            forecast.propose(first_token(b"", text), cue)

    def propose_rest(self, forecast: Forecast, open_value: OpenValue, value: bytes) -> bool:
        """Drafts how an unfinished JSON value goes on. Returns whether it seems copied from the prompt."""
        field, level, token_of = (
            open_value.field,
            min(len(value).bit_length(), 4),
            self._next_tokens.retokenizer.token,
        )
        closer = field.closer or (b'",' if open_value.quoted else b",")
        closing: list[Cue] = ["close", ("close after", value[-4:].translate(_KINDS))]
        for text, cue in open_value.earlier:
            if text.startswith(value):
                name = "repeat as before" if cue == "repeated as before" else "repeat"
                if len(text) == len(value):
                    closing.append((f"close {name}", level))
                else:
                    forecast.propose(self._next_tokens.of(value, text[len(value) :]), (name, level))
                break
        offset, how = self._source(open_value, value)
        if following := self.prompt[offset : offset + LOOKAHEAD_BYTES] if offset >= 0 else b"":
            kind, joint = _KINDS[following[0]], (value[-1:] + following[:2]).translate(_KINDS)
            token = self._copied_token(value, offset, following)
            forecast.propose(token, (how, level), _COPY[kind], ("copy at", joint))
            closing += _CLOSE[kind], ("close at", joint)
            if kind in b".-" and not following[1:2].isalnum():
                forecast.propose(
                    token_of(following[:1] + closer), "close with sign", ("close with sign at", joint)
                )
            forecast.propose_followers("word ahead", (field.identity, joint, token))
        forecast.propose(token_of(closer), *closing)
        return bool(following)

    def _source(self, open_value: OpenValue, value: bytes) -> tuple[int, str]:
        """Returns where an unfinished JSON value ends in the prompt, or -1, and how that was found."""
        matched, (offset, how), copier = open_value.matched, open_value.source, self._copier
        goes_on = bool(matched) and value.startswith(matched)
        added, is_whole = value[len(matched) :], how in ("copy expected", "copy found")
        if goes_on and offset >= 0 and len(matched) >= SURE_BYTES and copier.goes_on(added, offset):
            source = offset + len(added), how if is_whole or b" " not in added else "copy two words"
        else:
            source = (
                (-1, "")
                if goes_on and not is_whole
                else copier.find(value, open_value.starts, open_value.after)
            )
            near = max(offset - LOOKAHEAD_BYTES, 0) if offset >= 0 else open_value.after
            source = (source[0] + len(value), source[1]) if source[0] >= 0 else copier.resume(value, near)
        open_value.matched, open_value.source = value, source
        return source

    def _copied_token(self, value: bytes, offset: int, following: bytes) -> int | None:
        """Returns the draft token that continues a JSON value which is being copied from the prompt."""
        if b" " in value or following[0] == 32:
            offsets = self._prompt_offsets
            index = bisect_left(offsets, offset)
            if offsets[index] == offset and b"\n" not in following[: offsets[index + 1] - offset]:
                return self._prompt_tokens[index]
        return self._next_tokens.of(value, following.replace(b"\n", b" "))

    def _read_values(self, text: bytearray, learn: bool) -> None:
        values, offset, key = read_values(text, min(self._read[0], len(text)), self._read[1])
        self._read = offset, key
        for closed in values:
            after = self._closed[-1][1] if self._closed else len(self.prompt)
            start, _ = self._copier.find(closed.text, self._starts.get(closed.key, []), after, whole=True)
            if learn:
                self._learn(closed, start, text)
            self._closed.append((closed, after if start < 0 else start + len(closed.text)))

    def _learn(self, closed: Closed, start: int, text: bytearray) -> None:
        field = self.field(closed.key)
        if start >= 0:
            self._copier.learn(closed.key, field, start)
        repeated = [other.key for other, _ in self._closed if other.text == closed.text]
        if repeated and field.repeats not in repeated:
            field.repeats = repeated[-1]
        ending = bytes(text[closed.end : closed.end + 3])
        token_of = self._next_tokens.retokenizer.token
        field.closer = next((each for each in (ending, ending[:2]) if token_of(each) is not None), ending[:1])
