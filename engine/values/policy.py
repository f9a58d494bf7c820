"""The interface of a JSON repair policy: what it sees of a reply, and the revisions that it can ask for."""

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
"""Flags by which a repair policy asks for the top logprobs, or for the legal tokens' total probability.

They are plain ints, since they are combined at every token.
"""


@dataclass(slots=True)
class Pick:
    """A token that was sampled, drafted or forced for a reply, with its logprobs."""

    token: int
    origin: Origin
    scores: Logprobs | None


class Step(NamedTuple):
    pick: Pick
    value: Value | None
    """The JSON value that a token was in or before. None during a repair, or if no repair is active."""
    token: Token
    """A generated token as the client will get it."""


@dataclass
class Relaxation(ABC):
    """A place in a reply where the token mask allows more than the schema does, so that a repair can follow.

    A token outside the schema starts a *detour*.
    """

    policy: "ValuePolicy"
    """The repair policy that relaxed the token mask here, and that rewrites what the model then writes."""
    start: int
    """The offset in the reply from which the model may write text that breaks the schema."""
    key: Hashable
    """A key for a place where the model may break the schema, so that each place is repaired only once."""
    doubts_forced_run: bool
    """Whether to let the model sample where the grammar forces text, as the source text differs."""
    is_steady: bool = field(default=False, kw_only=True)
    """Whether this relaxation of the mask is at the text's end, and recurs after any plain string token."""

    @abstractmethod
    def extra_tokens(self) -> Sequence[Bitmask]:
        """Returns masks of the extra tokens that may break the schema here. They must not be changed."""

    @abstractmethod
    def fill_detour_mask(self, mask: Bitmask) -> None: ...

    @abstractmethod
    def is_over(self, written: bytes, count: int) -> bool:
        """Whether the model has finished writing outside the schema, after `count` tokens of `written`."""


class Detour(NamedTuple):
    """A stretch of tokens that the model writes outside the schema, to be rolled back and rewritten."""

    relaxation: Relaxation
    written: bytes
    is_over: bool


@dataclass(slots=True)
class Reply:
    """The tokens and text of an answer so far, as the repair policies see it. Only the driver changes it.

    A *position* counts its tokens, and an *offset* the bytes of its text.
    """

    request: Request
    vocabulary: Vocabulary
    limit: int
    """The most tokens that the answer may have."""
    text: bytearray
    """The answer's text that the grammar has accepted, without tokens that wait to be rewritten."""
    may_quote: bool
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=lambda: [0])
    """The length in bytes of the answer's text after each token that the grammar has accepted."""
    steps: list[Step] = field(default_factory=list)
    """The record of each of the answer's tokens that is not a draft, with its logprobs and JSON value."""
    detours: list[Detour] = field(default_factory=list)
    """The repair's state after each token that the model is now writing outside the schema."""
    departures: dict[int, Step] = field(default_factory=dict)
    """By position, the model's own first token in each stretch of the reply that was repaired."""

    @property
    def is_at_limit(self) -> bool:
        """Whether the answer's token limit leaves room for a stop token at most."""
        return len(self.tokens) >= self.limit - 1

    def position_of(self, offset: int) -> int:
        """Returns the index of the reply's token that holds the byte at `offset`."""
        return bisect_right(self.offsets, offset) - 1

    def piece(self, token: int) -> bytes:
        return STOP if token in self.vocabulary.stop_tokens else self.vocabulary.pieces[token]


class Replace(NamedTuple):
    """A repair that rolls a reply back to offset `start`, and makes the model write one of some texts."""

    start: int
    options: Sequence[bytes]
    """The texts that a repair may put in place of the model's. With none, the mask alone decides."""
    key: Hashable
    intervention: Intervention | None
    """The record of a repair that the client gets. None if the repair changes only how a value is escaped."""
    slip: "Slip | None" = None


class Slip(NamedTuple):
    """Marks a repair of a few bytes inside a JSON string, so that its report can give the whole original."""

    string_start: int
    written: bytes | None = None
    """What the model wrote where part of a JSON string was repaired. None if only escaping changed."""


class Redact(NamedTuple):
    """A repair that shows the client `text` in place of some bytes, while the model sees the original."""

    start: int
    end: int
    text: bytes
    intervention: Intervention


Revision = Replace | Redact


class ValuePolicy:
    """The base class of the policies that repair a JSON reply's values. The defaults do nothing.

    Drafts are tried through `relax` and `wants_scores`, so those two must leave no trace.
    """

    def __init__(self, reply: Reply) -> None:
        self.reply = reply

    @staticmethod
    def suits(reply: Reply) -> bool:
        """Whether this repair policy can apply to a reply at all. If not, it is left out."""
        return True

    def is_idle(self) -> bool:
        """Whether this repair policy needs no logprobs and has nothing to revise, draft tokens included.

        The driver then skips `wants_scores` until the next real token, and that token's review. If it holds
        nothing, the driver also skips `held` after the guide's `plain_tokens`.
        """
        return False

    def relax(self, cursor: JsonCursor) -> Sequence[Relaxation]:
        """Returns the ways in which this repair policy lets the next token break the schema."""
        return ()

    def wants_scores(self, value: Value | None) -> int:
        """Returns which logprobs this repair policy needs for the next token, as `WANTS_` flags."""
        return 0

    def held(self, cursor: JsonCursor) -> int:
        """Returns the offset from which this policy may still repair the reply.

        No text past it is streamed.
        """
        return NOTHING_HELD

    def review(self, cursor: JsonCursor) -> Revision | None:
        """Inspects a reply's newest token, and returns a repair if one is due.

        Text that the model has finished writing outside the schema must be replaced.
        """
        return None
