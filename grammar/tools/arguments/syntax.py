"""The interface of a notation for tool arguments, as the grammar, the reader and the prompt use it."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from formwork.grammar.constraints import Tool
from formwork.grammar.schema.plan import Plan

State = TypeVar("State")

Markup = Callable[[str], list[str]]
"""A function that converts a tool call's fixed markup to Lark literals and special tokens."""


class Step(NamedTuple, Generic[State]):
    state: State | None
    """The state of the arguments' reader after this step, or None once the arguments have ended."""
    json: bytes
    used: int
    """How many bytes of the model's text this step translated to JSON."""


class ArgumentSyntax(Protocol[State]):
    """A notation in which a model writes a call's arguments. Its states are immutable and hashable."""

    def write(self, arguments: str) -> str:
        """Converts a call's arguments from JSON text to this notation."""

    def lark(self, tool: Tool, plan: Plan, prefix: str, markup: Markup) -> tuple[str, list[str]]:
        """Returns a Lark expression for a tool's arguments in this notation, and the rules that it needs.

        Each rule's name starts with `prefix`. Raises `ConstraintRefused` if the notation can't hold them.
        """

    def begin(self, tool: Tool) -> State: ...

    def read(self, state: State, text: bytes) -> Step[State] | None:
        """Translates the next piece of a call's arguments to JSON. None where that takes more text."""

    def exit(self, state: State) -> bytes:
        """Returns the text that ends a tool argument's open string, or else the argument's value.

        Empty if the call's ending does that.
        """
