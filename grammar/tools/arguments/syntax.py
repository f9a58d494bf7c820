"""What the grammar, the reader and the prompt ask of a notation for arguments."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from formwork.grammar.constraints import Tool
from formwork.grammar.schema.plan import Plan

State = TypeVar("State")

Markup = Callable[[str], list[str]]
"""Fixed text as Lark: literals, and the vocabulary's special tokens where it spells them."""


class Step(NamedTuple, Generic[State]):
    state: State | None
    """None once the arguments have ended."""
    json: bytes
    used: int
    """How many bytes of the model's text gave `json`."""


class ArgumentSyntax(Protocol[State]):
    """A notation in which a model writes a call's arguments. Its states are immutable and hashable."""

    def write(self, arguments: str) -> str:
        """A JSON object's text in this notation."""

    def lark(self, tool: Tool, plan: Plan, prefix: str, markup: Markup) -> tuple[str, list[str]]:
        """An expression for the arguments that the plan's mask admits, and the rules that it needs.

        Each rule's name starts with `prefix`. Raises `ConstraintRefused` if the notation can't hold them.
        """

    def begin(self, tool: Tool) -> State: ...

    def read(self, state: State, text: bytes) -> Step[State] | None:
        """Translate the start of a text that the grammar allowed. None where that takes more text."""

    def exit(self, state: State) -> bytes:
        """The text that ends the string that is open, or else the value. Empty where the call's own does."""
