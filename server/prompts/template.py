"""What a chat template makes of each kind of message.

Templates drop what they don't expect without a word, and their source is too varied to read. So each
is tried on small conversations, and messages are reshaped to what it was seen to keep.
"""

from typing import Any

from jinja2 import TemplateError

from formwork.grammar.constraints import ToolCalls
from formwork.grammar.tools.formats import PLAIN, choose_format
from formwork.server.body import Json
from formwork.server.prompts.history import (
    native_tool_history,
    with_calls_as_text,
    with_one_system_turn,
    without_system_role,
)
from formwork.server.prompts.plain import plain_messages
from formwork.server.prompts.thinking import thinking_style

TEMPLATE_FAILURES = (TemplateError, TypeError, ValueError, AttributeError, LookupError)
"""A template is a program, and fails in any of these ways on input that it does not expect."""

_USER = {"role": "user", "content": "Hello"}
_ASSISTANT = {"role": "assistant", "content": "Hi"}
_FIRST, _SECOND, _LATE = ({"role": "system", "content": f"Rule {number}"} for number in range(3))
_TOOL = {
    "name": "look_up",
    "description": "A listed tool",
    "parameters": {"type": "object", "properties": {"query": {"type": "string", "description": "Text"}}},
}
_CALL = {"id": "0", "function": {"name": "look_up", "arguments": '{"query": "An earlier call"}'}}
_TOOL_LOOP: list[Json] = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "An earlier result", "tool_call_id": "0"},
]


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else ""
        self.thinking = thinking_style(source, lambda **options: self._try([_USER], **options))
        self._keeps_first_system = self._keeps([_FIRST, _USER])
        self._keeps_every_system = self._keeps([_FIRST, _SECOND, _USER, _ASSISTANT, _LATE, _USER])
        loop = self._try(native_tool_history(_TOOL_LOOP), tools=_wrapped([_TOOL]))
        knows_tools = "A listed tool" in loop and "An earlier result" in loop
        self.tool_format = choose_format(loop) if knows_tools else PLAIN
        self._writes_calls = "An earlier call" in loop

    def shape(
        self, messages: list[Json], functions: list[Json], calls: ToolCalls | None
    ) -> tuple[list[Json], list[Json] | None]:
        """The messages and the tools to give the template."""
        tools = None
        if self.tool_format.native:
            messages, tools = native_tool_history(messages), _wrapped(functions) or None
            if not self._writes_calls:
                messages = with_calls_as_text(messages, self.tool_format)
        elif calls or any(each["role"] == "tool" or "tool_calls" in each for each in messages):
            messages = plain_messages(messages, functions, calls)
        if not self._keeps_first_system:
            messages = without_system_role(messages)
        elif not self._keeps_every_system:
            messages = with_one_system_turn(messages)
        return messages, tools

    def _keeps(self, messages: list[Json]) -> bool:
        prompt = self._try(messages)
        return all(message["content"] in prompt for message in messages)

    def _try(self, messages: list[Json], **options: Any) -> str:
        """The prompt for a conversation, or "" if the template refuses it, or there is none."""
        try:
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **options
            )
        except TEMPLATE_FAILURES:
            return ""


def _wrapped(functions: list[Json]) -> list[Json]:
    return [{"type": "function", "function": function} for function in functions]
