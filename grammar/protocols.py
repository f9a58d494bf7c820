"""The interfaces between the engine and a constraint (`Grammar`, `Guide`), and to a backend (`Matcher`)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Bitmask = NDArray[np.int32]
"""A set of tokens as packed bits: token `t` is bit `t % 32` of word `t // 32`. One row, or a batch."""


class ForcedRun(NamedTuple):
    tokens: list[int]
    """The tokens that the constraint forces, which are appended without sampling.

    They end with a stop token where only the end is legal.
    """
    healing_text: bytes = b""
    """Text that the grammar forces after the forced tokens, left to token healing.

    A longer token could span its end.
    """


NO_RUN = ForcedRun([])

InterventionKind = Literal["rewritten", "mismatch", "nulled", "loop_ended", "closed"]


@dataclass(frozen=True)
class Intervention:
    """A record that the server, and not the model, ended or rewrote a JSON value of the reply."""

    pointer: str
    """A JSON pointer into the document, or into a call's arguments."""
    kind: InterventionKind
    original: str | None = None
    """What the model wrote before the server changed the value. For `nulled`, the quoted passage."""
    call: int | None = None
    """The index of the tool call, where the value is one of its arguments."""


class Value(NamedTuple):
    """The JSON value that is being generated, or is about to start."""

    pointer: str
    written: bytes
    """The value's JSON text so far. It is empty before the first byte."""
    listed: tuple[bytes, ...]
    """The JSON texts of the choices that the schema lists: `enum`, `const`, `null`, `true` and `false`."""
    is_closed: bool
    """Whether the listed choices are the only values that the schema allows here."""
    is_quote: bool
    """Whether a string here must be copied from the request's source text."""
    call: int | None = None
    """The index of the tool call, where the value is one of its arguments."""
    is_independent: bool = False
    """Whether another of the value's `enum` choices could replace it and leave the document valid."""


class Transcript(Protocol):
    """The reply's text so far under a constraint, for a caller that may roll some of it back."""

    text: bytearray
    """The reply's bytes that the constraint has accepted. The buffer is changed in place."""
    held_from: int
    """The offset from which the caller may still roll the reply back. Text from there on is not final."""

    @property
    def has_stopped(self) -> bool: ...

    @property
    def may_quote(self) -> bool:
        """Whether any string of the reply may have to be copied from the source text."""

    def cursor(self) -> object | None:
        """The place in the JSON document that is being written, if one is."""


class Guide(Protocol):
    """Tracks one sequence's progress through its constraint, and says which tokens may come next.

    It has one owner, and is used by one thread at a time.

    A position is a count of accepted tokens. Only `recover` has lasting effects: every other answer depends
    on the accepted tokens and earlier recoveries alone, so trying a draft and truncating it leaves no trace.
    """

    @property
    def settled(self) -> int:
        """How many of the reply's tokens are final, since no retry will roll them back.

        Only these tokens may be streamed.
        """

    @property
    def cut_short(self) -> bool:
        """Whether the document was steered to an early ending to fit its token limit."""

    @property
    def transcript(self) -> Transcript | None:
        """The reply's accepted text, or None if this constraint keeps none, as under a regex."""

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        """The values that were cut off or made up, to fit the token limit."""

    def value(self) -> Value | None:
        """Returns the JSON value being written.

        None outside JSON, in a key, and between a value and its comma.
        """

    def draft(self) -> bytes:
        """Returns text that very likely comes next in the reply, such as a quote's rest. Often empty."""

    def fill_mask(self, mask: Bitmask) -> None:
        """Overwrites a row of a bitmask with the tokens that may be sampled next.

        It is all zeros at a dead end.

        `accept` can still refuse one: it may fail a value check, or leave no room for an ending.
        """

    def known_mask(self) -> Bitmask | None:
        """Returns the next token's mask if it is cached and not empty. It is shared, and read-only."""

    def plain_tokens(self) -> Bitmask | None:
        """Returns the tokens that just extend an unconstrained JSON string, or None outside one.

        After any of them this answer and the mask are the same, nothing is forced, and no more is held back.
        """

    def accept(self, token: int) -> bool:
        """Advances the constraint by a token, or returns False if it is illegal or fails a value check.

        A stop token is accepted only after a valid document.
        """

    def recover(self, refused: int | None) -> int:
        """Bans the choice that led to a refused token or an empty mask (None), and rolls the reply back.

        Returns the position from which to sample again. A forced run may follow. Raises a `GrammarError`
        where there is no way on.
        """

    def truncate(self, position: int) -> None: ...

    def forced_run(self) -> ForcedRun:
        """Returns the bounded run of tokens that the constraint fixes from here, without advancing."""

    def release(self) -> None:
        """Returns the sequence's grammar matcher to its pool. The guide must not be used again."""


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    offset: int | None = None
    """The index of the first character that breaks the constraint, or the text's length if it ends early."""


class Grammar(Protocol):
    """A compiled constraint, shared by all the sequences that use it."""

    @property
    def checked_on_close(self) -> tuple[str, ...]:
        """JSON pointers of the keywords that value checks enforce, and the mask does not."""

    def guide(self, close_within: int | None = None, source: str = "", leading_space: bool = False) -> Guide:
        """Creates the guide that tracks one new sequence through this constraint.

        Quotes are passages of `source`.
        With `leading_space`, the first token may start with a space that is no part of the text.

        With `close_within`, its masks steer to a valid ending within that many tokens, the stop
        token included. Raises `ConstraintRefused` if even the shortest document is longer.
        """

    def check(self, text: str, source: str | None = None) -> Verdict:
        """Checks a whole text against the constraint, with the masks and checks that generation uses.

        Without a `source`, a quote is judged as an ordinary string.
        """


class Matcher(Protocol):
    """A grammar backend's state for one text. Stop tokens are legal exactly where the text is complete."""

    def fill_mask(self, mask: Bitmask) -> None: ...

    def accept(self, token: int) -> bool:
        """Advances the matcher by a token, or returns False and stays put if the token is illegal."""

    def rollback(self, count: int) -> None: ...

    def forced_bytes(self) -> bytes:
        """Returns the text that the grammar forces next, up to a bounded length."""

    def reset(self) -> None: ...
