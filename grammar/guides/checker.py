"""The interface of value checks, which enforce the parts of a constraint that token masks can't."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar

from formwork.grammar.errors import GrammarError
from formwork.grammar.guides.passages import Passages
from formwork.grammar.protocols import Bitmask, Value

State = TypeVar("State")


class Violation(NamedTuple):
    error: GrammarError
    """The error to raise if no retry of the failed value succeeds.

    Anything but `ConstraintUnmet` is raised without a retry.
    """
    end: int
    """The length of the reply's shortest prefix that can no longer lead to a valid reply."""
    retreats: tuple[int, ...] = ()
    """The offsets to roll a reply back to when a value check fails. Repeated failures cycle through them."""


class Cursor(Protocol):
    """A read-only view of the current position in the JSON being generated, valid until its text changes."""

    @property
    def pointer(self) -> str:
        """Returns the JSON pointer of the present or next value, or else of the open container."""

    @property
    def call(self) -> int | None: ...

    def value(self) -> Value | None: ...

    def continuation(self) -> tuple[bytes, int]:
        """Returns the source text that continues the open quote, and how many bytes of it must come."""

    def examples(self) -> Iterator[bytes]:
        """Yields texts to try in the search for a document's ending, which single bytes would not find."""


class Checker(Protocol[State]):
    """Checks a reply's text as it grows, for what token masks can't enforce.

    Its states are immutable, so a rollback is keeping an old one. Offsets count from the start of the reply.
    It is given only text that the matcher has accepted.
    """

    def begin(self, offset: int, passages: Passages | None) -> State:
        """Returns the value checker's first state. Without `passages`, quotes are not enforced."""

    def advance(self, state: State, text: bytearray, end: int) -> State | Violation:
        """Checks the reply's new text up to `end`, and returns the next state or the failed check."""

    def finish(self, state: State, text: bytearray) -> Violation | None:
        """Runs the value checks that are due when the JSON document ends, and returns any that fails."""

    def narrow(self, state: State, text: bytearray, mask: Bitmask) -> None:
        """Removes from a token mask the tokens that would fail a value check."""

    def held(self, state: State) -> int:
        """Returns the offset from which a value check that fails later may take the reply's text back."""

    def cursor(self, state: State, text: bytearray) -> Cursor | None:
        """Returns the current position in the reply's JSON, or None outside JSON."""

    def between_values(self, state: State) -> bool:
        """Whether the reply is in JSON but outside a string, where whitespace means nothing."""
