"""`ToolFormat`, the description of how a model family writes tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from formwork.grammar.constraints import Tool
from formwork.grammar.tools.arguments.json import JSON
from formwork.grammar.tools.arguments.syntax import ArgumentSyntax


@dataclass(frozen=True)
class ToolFormat:
    """The markup with which a family of models writes tool calls.

    Calls are `opening`, then `before_name NAME before_arguments ARGUMENTS ending` each, then `closing`.
    """

    name: str
    trigger: str | None
    """The start of the first call's markup. In free text, it commits the model to a call.

    None where that start could as well begin an answer, so that only a tool's whole head commits.
    """
    before_name: str
    before_arguments: str
    ending: str
    separator: str | None
    """The text between two calls. None if a reply can hold only one."""
    opening: str = ""
    closing: str = ""
    arguments: ArgumentSyntax[Any] = JSON
    other_trigger: str = ""
    """Another start of a call that some of the format's models write in place of `trigger`."""
    sorts_keys: bool = False
    """Whether the format's models write an object's keys in alphabetical order."""
    before_answer: str = ""
    """The markup that starts a reply without tool calls. With it, no text comes before a call."""
    markers: tuple[str, ...] = ()
    """The parts of a tool call's markup that a tokenizer may have as special tokens."""
    signs: tuple[str, ...] = ()
    """The texts that a rendered prompt contains if its template uses this tool format."""

    @property
    def native(self) -> bool:
        """Whether models are trained on this tool format, and so need no lesson in the prompt."""
        return bool(self.signs)

    @property
    def variants(self) -> list["ToolFormat"]:
        """Returns a copy of the tool format for each of its triggers."""
        if not (self.trigger and self.other_trigger):
            return [self]
        opening = self.opening.replace(self.trigger, self.other_trigger)
        return [self, replace(self, trigger=self.other_trigger, opening=opening)]

    def first_head(self, tool: Tool) -> str:
        """Returns the markup of a reply's first tool call, up to its arguments."""
        return self.opening + self.before_name + tool.name + self.before_arguments

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Renders tool calls in this format, each from its name and its arguments as JSON."""
        written = (
            self.before_name + name + self.before_arguments + self.arguments.write(arguments) + self.ending
            for name, arguments in calls
        )
        return self.opening + (self.separator or "").join(written) + self.closing


def json_list(name: str, start: str, signs: tuple[str, ...], end: str = "", gap: str = "") -> ToolFormat:
    """The format `start gap [{"name": NAME, "arguments": {...}}, ...] end`, which several families share."""
    return ToolFormat(
        name=name,
        trigger=start,
        opening=f"{start}{gap}[",
        before_name='{"name": "',
        before_arguments='", "arguments": ',
        ending="}",
        separator=", ",
        closing=f"]{end}",
        markers=(start, end) if end else (start,),
        signs=signs,
    )
