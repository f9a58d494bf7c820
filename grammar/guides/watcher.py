"""What a guide asks of the checks that go beyond its matcher."""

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
    """The length of the text's shortest prefix with which no valid reply can start."""
    retreats: tuple[int, ...] = ()
    """Offsets to roll a reply back to when a check fails: the first time, the second, and so on round."""


class Cursor(Protocol):
    """A place in a JSON document. It is valid until the text changes."""

    @property
    def pointer(self) -> str:
        """Returns the JSON pointer of the present or next value, or else of the open container."""

    @property
    def call(self) -> int | None: ...

    def value(self) -> Value | None: ...

    def continuation(self) -> tuple[bytes, int]:
        """The rest of a quoted passage, and how many bytes must come before the quote can end."""

    def examples(self) -> Iterator[bytes]:
        """Yields texts to try in the search for a document's ending, which single bytes would not find."""


class Watcher(Protocol[State]):
    """Reads a reply's bytes. Its states are immutable, so rewinding is keeping an old one.

    Offsets count from the start of the reply. It is given only text that the matcher has accepted.
    """

    def begin(self, offset: int, passages: Passages | None) -> State:
        """Returns the watcher's first state. Without `passages`, a quote is an ordinary string."""

    def advance(self, state: State, text: bytearray, end: int) -> State | Violation:
        """Reads the text from the state's offset to `end`, and returns the new state or a violation."""

    def finish(self, state: State, text: bytearray) -> Violation | None:
        """Runs the checks that are due when the document ends at the state's offset."""

    def narrow(self, state: State, text: bytearray, mask: Bitmask) -> None:
        """Take tokens that can't succeed out of the matcher's mask."""

    def held(self, state: State) -> int:
        """Returns the offset from which a value check that fails later may take the reply's text back."""

    def cursor(self, state: State, text: bytearray) -> Cursor | None:
        """Returns the place in the JSON document, or None if the text is not JSON."""

    def between_values(self, state: State) -> bool:
        """Whether the reply is in JSON but outside a string, where whitespace means nothing."""
