"""Makes prompts with the model's own chat template and tokenizer. Safe to call from any thread."""

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import to_json

from formwork.engine.errors import PromptTooLong
from formwork.engine.thinking import Thinking
from formwork.grammar.constraints import ToolCalls
from formwork.server import limits
from formwork.server.body import Json
from formwork.server.errors import ApiError, unsupported
from formwork.server.prompts.history import with_system_note
from formwork.server.prompts.template import TEMPLATE_FAILURES, Template

_TAIL_TOKENS = 16
_ROOM_FOR_A_CALL = 512


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    """In Chat's shape, each with a string as its content."""
    functions: list[Json]
    calls: ToolCalls | None
    schema_notes: str
    template_options: Json
    thinking_budget: int | None


class Prompter:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        # The engine checks lengths. The tokenizer would also warn of indexing errors that never come.
        tokenizer.model_max_length = sys.maxsize
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._template = Template(tokenizer)
        self.tool_format = self._template.tool_format
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt, in which special tokens are the caller's to write."""
        self._check_size(len(text))
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def render(self, conversation: Conversation, field: str) -> tuple[list[int], Thinking | None]:
        if not self._tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", field)
        if reserved := self._reserved.intersection(conversation.template_options):
            raise unsupported(f"chat_template_kwargs.{min(reserved)}")
        tokens = self._fitting_tools(conversation, field)
        if conversation.schema_notes and len(tokens) >= self._max_length:
            raise PromptTooLong(
                f"With what it is shown of the schema, the prompt has {len(tokens)} tokens, and the limit is "
                f"{self._max_length}. Shorten it, or set `show_schema` to false.",
                "prompt",
            )
        return self._open_thinking(tokens, conversation.thinking_budget)

    def _fitting_tools(self, conversation: Conversation, field: str) -> list[int]:
        """Tools that leave no room for a reply are shown without parameters. The mask still has them."""
        if conversation.functions:
            with suppress(PromptTooLong):
                tokens = self._tokens(conversation, field)
                if len(tokens) + min(_ROOM_FOR_A_CALL, self._max_length // 8) <= self._max_length:
                    return tokens
            # Templates expect an object's schema to be there.
            blank = {"type": "object", "properties": {}} if self.tool_format.native else {}
            outlines = [function | {"parameters": blank} for function in conversation.functions]
            conversation = replace(conversation, functions=outlines)
        return self._tokens(conversation, field)

    def _tokens(self, conversation: Conversation, field: str) -> list[int]:
        messages = conversation.messages
        if conversation.schema_notes:
            messages = with_system_note(messages, conversation.schema_notes)
        messages, tools = self._template.shape(messages, conversation.functions, conversation.calls)
        options = conversation.template_options
        self._check_size(len(to_json([messages, tools, options])))
        # Sanitizing encodes a special token's spelling as plain text, in values but not in keys.
        if spelled := self._special.search("\n".join(set(_keys([messages, tools, options])))):
            raise ApiError(f"An object key may not spell the special token `{spelled[0]}`.", field)
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=True,
                return_dict=False,
                sanitize_control_tokens=True,
                **options,
            )
        except TEMPLATE_FAILURES as error:
            raise ApiError(f"The model's chat template refused the conversation: {error}", field) from None

    def _open_thinking(self, tokens: list[int], budget: int | None) -> tuple[list[int], Thinking | None]:
        style = self._template.thinking
        tail = self._tokenizer.backend_tokenizer.decode(tokens[-_TAIL_TOKENS:], skip_special_tokens=False)
        if style is None or (opening := style.opening(tail)) is None:
            return tokens, None
        thinking = Thinking(style.end, budget, style.gap)
        return tokens + self._tokenizer.encode(opening, add_special_tokens=False), thinking

    def _check_size(self, characters: int) -> None:
        if characters > self._max_length * limits.CHARACTERS_PER_TOKEN:
            message = f"The prompt has {characters} characters, too many for {self._max_length} tokens."
            raise PromptTooLong(message, "prompt")


def _keys(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield from value
            pending += value.values()
        elif isinstance(value, list):
            pending += value
