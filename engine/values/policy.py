"""What a policy sees of a reply, and the revisions that it can ask for."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from formwork.engine.events import Logprobs, Origin, Token
from formwork.engine.request import Request
from formwork.grammar.guides.recovery import STOP
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.frames import NOTHING_HELD
from formwork.grammar.protocols import Bitmask, Intervention, Value
from formwork.grammar.vocabulary import Vocabulary

WANTS_RIVALS, WANTS_LEGAL_MASS = 1, 2
"""Flags for `Logprobs.top` and `Logprobs.legal`. They are plain ints, since each token combines them."""


@dataclass(slots=True)
class Pick:
    """A token that a reply has taken, or is about to."""

    token: int
    origin: Origin
    scores: Logprobs | None


class Step(NamedTuple):
    pick: Pick
    value: Value | None
    """The JSON value that a token was in or before. None during a repair, or if no policy is active."""
    token: Token
    """A generated token as the client will get it."""


@dataclass
class Relaxation(ABC):
    """A place where the mask is wider than the schema. A token outside the schema starts a *detour*."""

    policy: "ValuePolicy"
    """The repair that lifted the mask for this value, and which reads what the model then writes."""
    start: int
    """The offset in the reply from which the model may write a value in its own form."""
    key: Hashable
    """The identity of a place where the model may leave the schema. Once repaired, it may not again."""
    doubts_forced_run: bool
    """Whether to sample although the grammar forces the text, since the source suggests another form."""
    is_steady: bool = field(default=False, kw_only=True)
    """Whether this relaxation of the mask is at the text's end, and recurs after any plain string token."""

    @abstractmethod
    def extra_tokens(self) -> Sequence[Bitmask]:
        """Masks of the tokens with which the model may leave the schema here. A shared one is read-only."""

    @abstractmethod
    def fill_detour_mask(self, mask: Bitmask) -> None: ...

    @abstractmethod
    def is_over(self, written: bytes, count: int) -> bool:
        """Whether the model has finished writing outside the schema, after `count` tokens of `written`."""


class Detour(NamedTuple):
    """Tokens that the model writes with no mask. The guide never sees them, and they are taken back."""

    relaxation: Relaxation
    written: bytes
    is_over: bool


@dataclass(slots=True)
class Reply:
    """The tokens and text of one answer so far, as the value policies see it. Only the driver changes it.

    A *position* counts its tokens, and an *offset* the bytes of its text.
    """

    request: Request
    vocabulary: Vocabulary
    limit: int
    """The most tokens that the answer may have."""
    text: bytearray
    """The answer's text as far as it follows the constraint, so without a detour."""
    may_quote: bool
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=lambda: [0])
    """The length of the answer's text after each token, up to a detour."""
    steps: list[Step] = field(default_factory=list)
    """A record of each of the answer's tokens that is not a draft."""
    detours: list[Detour] = field(default_factory=list)
    """The state after each token that the model is now writing outside the schema. Mostly empty."""
    departures: dict[int, Step] = field(default_factory=dict)
    """By position, the first token of each stretch that left the schema and has since been repaired."""

    @property
    def is_at_limit(self) -> bool:
        """Whether the answer's token limit leaves room for a stop token at most."""
        return len(self.tokens) >= self.limit - 1

    def position_of(self, offset: int) -> int:
        """The position of the token that holds this byte."""
        return bisect_right(self.offsets, offset) - 1

    def piece(self, token: int) -> bytes:
        return STOP if token in self.vocabulary.stop_tokens else self.vocabulary.pieces[token]


class Replace(NamedTuple):
    """A revision that takes text back from `start`, and has the model write one of some options."""

    start: int
    options: Sequence[bytes]
    """The texts that a repair may put in place of the model's. With none, the mask alone decides."""
    key: Hashable
    intervention: Intervention | None
    """The intervention to report for a replacement. None if only a spelling changes."""
    slip: "Slip | None" = None


class Slip(NamedTuple):
    """A replacement of a few bytes inside a string. Its intervention gets the whole string as `original`."""

    string_start: int
    written: bytes | None = None
    """What the model wrote where part of a string is repaired. None if it was the same characters."""


class Redact(NamedTuple):
    """A revision that shows the client `text` in place of some bytes, which the model still sees."""

    start: int
    end: int
    text: bytes
    intervention: Intervention


Revision = Replace | Redact


class ValuePolicy:
    """The base class of a policy that may revise a reply's values. The defaults do nothing.

    Drafts are tried through `relax` and `wants_scores`, so those two must leave no trace.
    """

    def __init__(self, reply: Reply) -> None:
        self.reply = reply

    @staticmethod
    def suits(reply: Reply) -> bool:
        """Whether the policy can act on a reply at all. False spares the reply its cost."""
        return True

    def is_idle(self) -> bool:
        """Whether the policy wants no scores and has nothing to revise, drafts included.

        The driver then skips `wants_scores` until the next real token, and that token's review. If it holds
        nothing, the driver also skips `held` after the guide's `plain_tokens`.
        """
        return False

    def relax(self, cursor: JsonCursor) -> Sequence[Relaxation]:
        """Returns the ways in which this policy lets the next token leave the schema, to be repaired."""
        return ()

    def wants_scores(self, value: Value | None) -> int:
        """Returns which logprobs this policy needs from the sampler for the next token, as `WANTS_` flags."""
        return 0

    def held(self, cursor: JsonCursor) -> int:
        """Returns the offset from which the policy may yet revise. No text from there on is streamed."""
        return NOTHING_HELD

    def review(self, cursor: JsonCursor) -> Revision | None:
        """Looks at the token just taken, and may return a revision. A finished detour must be replaced."""
        return None
