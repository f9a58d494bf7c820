"""How the engine sees a constraint, and how a guide sees a matching engine."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Bitmask = NDArray[np.int32]
"""Packed: token `t` is legal where bit `t % 32` of word `t // 32` is set. One row or a batch of rows."""


class ForcedRun(NamedTuple):
    tokens: list[int]
    """Tokens to append without sampling. They end with a stop token where only the end is legal."""
    tail: bytes = b""
    """Fixed text after them, held back because a longer token could span its end."""


@dataclass(frozen=True)
class Intervention:
    """A value that the server, and not the model, ended or rewrote."""

    pointer: str
    """A JSON pointer into the document, or into a call's arguments."""
    kind: Literal["rewritten", "loop_ended", "closed"]
    original: str | None = None
    """What the model wrote, where the value was rewritten."""


class Guide(Protocol):
    """One sequence's place in its constraint. It has one owner, and is used by one thread at a time.

    A position is a count of accepted tokens. Only `recover` has lasting effects: every other answer
    depends on the accepted tokens and earlier recoveries alone, so trying a draft and truncating
    it leaves no trace.
    """

    @property
    def settled(self) -> int:
        """The position behind which `recover` will never go. Only these tokens may be streamed."""

    @property
    def cut_short(self) -> bool:
        """Whether the document was steered to an early ending to fit its token limit."""

    def fill_mask(self, mask: Bitmask) -> None:
        """Overwrite one row with the legal tokens. It is all zeros at a dead end."""

    def accept(self, token: int) -> bool:
        """Advance, or return False and stay put if the token is illegal or fails a value check.

        A stop token is accepted only after a valid document.
        """

    def recover(self, refused: int | None) -> int:
        """Rule out the choice that led to a refused token, or to a dead end (None).

        Goes back to the position from which to sample again, and returns it.
        Raises a `GrammarError` where there is no way on.
        """

    def truncate(self, position: int) -> None: ...

    def forced_run(self) -> ForcedRun:
        """What the constraint fixes from here, bounded in length. It does not advance."""

    def release(self) -> None:
        """Hand the matcher back. The guide must not be used again."""


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    offset: int | None = None
    """The character at which the text leaves the constraint; its length where it ends too early."""


class Grammar(Protocol):
    """A compiled constraint, shared by all the sequences that use it."""

    @property
    def checked_on_close(self) -> tuple[str, ...]:
        """JSON pointers of the keywords that value checks enforce, and the mask does not."""

    def guide(self, close_within: int | None = None) -> Guide:
        """Check out a guide at position 0.

        With `close_within`, its masks steer to a valid ending within that many tokens, the stop
        token included. Raises `ConstraintRefused` if even the shortest document is longer.
        """

    def check(self, text: str) -> Verdict:
        """Run a whole text through the masks and value checks that generation uses."""


class Matcher(Protocol):
    """A matching engine's state. Stop tokens are legal exactly where the text is complete."""

    def fill_mask(self, mask: Bitmask) -> None: ...

    def accept(self, token: int) -> bool:
        """Advance, or return False and stay put."""

    def rollback(self, count: int) -> None: ...

    def forced_bytes(self) -> bytes:
        """The text that every continuation starts with, bounded in length."""

    def reset(self) -> None: ...
