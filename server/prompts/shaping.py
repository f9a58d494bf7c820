"""Adapts a request's messages and tools to what one chat template accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from formwork.grammar.constraints import ToolCalls
from formwork.grammar.tools.formats import PLAIN, ToolFormat
from formwork.server.body import Json
from formwork.server.prompts.history import (
    Reshape,
    as_json,
    with_arguments_as_objects,
    with_system_note,
)
from formwork.server.prompts.images import with_content_parts
from formwork.server.prompts.plain import plain_messages
from formwork.server.prompts.results import with_results_matched

Escape = Callable[[Any], Any]
"""A function that marks special tokens' spellings in a value's strings, so they are encoded as text."""
ToolListing = Literal["argument", "system_field", "note"]
"""How tools reach a chat template: as its `tools`, as that field of the system message, or as text."""


@dataclass(frozen=True)
class Shaping:
    takes_only_parts: bool = False
    needs_tool_list: bool = False
    """Whether the chat template fails unless `tools` is a list, even an empty one."""
    tool_format: ToolFormat = PLAIN
    listing: ToolListing = "argument"
    write_calls: Reshape = list
    repairs: tuple[Reshape, ...] = ()

    def apply(
        self, messages: list[Json], functions: list[Json], calls: ToolCalls | None, escape: Escape
    ) -> tuple[list[Json], list[Json] | None]:
        """Reshapes messages and tools for the chat template.

        The request's text is escaped, and added markup is not.
        """
        messages = with_results_matched(messages)
        if self.tool_format.native:
            return self.arrange(
                self.write_calls(escape(with_arguments_as_objects(messages))), escape(functions)
            )
        if calls or any(each["role"] == "tool" or "tool_calls" in each for each in messages):
            messages = plain_messages(messages, functions, calls)
        return self.arrange(escape(messages), [])

    def arrange(self, messages: list[Json], functions: list[Json]) -> tuple[list[Json], list[Json] | None]:
        """Adapts messages and tools to the chat template, after the tool calls have been adapted."""
        if functions and self.listing == "note":
            messages, functions = with_system_note(messages, self._tool_note(functions)), []
        for repair in self.repairs:
            messages = repair(messages)
        if functions and self.listing == "system_field":
            system, *turns = with_system_note(messages, "")
            messages, functions = [system | {"tools": as_json(functions)}, *turns], []
        # Several templates fail on a function without a description.
        tools = [{"type": "function", "function": {"name": "", "description": ""} | f} for f in functions]
        messages = with_content_parts(messages, self.takes_only_parts)
        return messages, tools if tools or self.needs_tool_list else None

    def _tool_note(self, functions: list[Json]) -> str:
        listed = "\n".join(map(as_json, functions))
        call = self.tool_format.write([("NAME", '{"PARAMETER": "VALUE"}')])
        return f"You can call these tools:\n{listed}\n\nWrite a call in exactly this form:\n{call}"
