"""Makes prompts with the model's own chat template and tokenizer. Safe to call from any thread."""

import inspect
import secrets
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from pydantic_core import to_json

from formwork.engine.errors import PromptTooLong
from formwork.engine.thinking import Thinking
from formwork.grammar.constraints import ToolCalls
from formwork.server import limits
from formwork.server.body import Json
from formwork.server.errors import ApiError, unsupported
from formwork.server.prompts.escaping import Escaper
from formwork.server.prompts.history import with_system_note
from formwork.server.prompts.images import with_images_marked
from formwork.server.prompts.shaping import Shaping
from formwork.server.prompts.template import TEMPLATE_FAILURES, Template
from formwork.server.prompts.thinking import ThinkingWish

_ROOM_FOR_A_CALL = 512
_DEFAULT_SYSTEM = f"\ufffc{secrets.token_hex(8)}"
"""A placeholder for the template's own system prompt, so that its special tokens are not escaped."""
_ANOTHER_USER = {"role": "user", "content": "\ufffc"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    """The conversation as Chat messages, each with string content and any `images` at offsets in it."""
    functions: list[Json] = field(default_factory=list)
    calls: ToolCalls | None = None
    schema_notes: str = ""
    template_options: Json = field(default_factory=dict)
    thinking: ThinkingWish = field(default_factory=ThinkingWish)
    prefill: str = ""
    """The start of the assistant's reply, which the request gives for the model to continue."""
    add_generation_prompt: bool = True
    thinking_notes: str = ""
    """The prompt text about the schema for a model that will think. It replaces `schema_notes` if it fits."""


class Prompt(NamedTuple):
    tokens: list[int]
    thinking: Thinking | None
    written: str
    """The start of the answer that the request prefilled, without any thinking before it."""
    conversation: Conversation
    """The conversation as it was rendered to the prompt, after anything was left out to make it fit."""
    thinks: bool


class Prompter:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        # The engine checks lengths. The tokenizer would also warn of indexing errors that never come.
        tokenizer.model_max_length = sys.maxsize
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._template = Template(tokenizer)
        self.tool_format = self._template.shaping.tool_format
        self.leading_space = bool(self._template.before_answer) or _adds_space(tokenizer)
        """Whether a reply's first token may carry a space that is no part of its text."""
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        self._escaper = Escaper(tokenizer, self._template.source + "".join(self.tool_format.markers))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenizes a raw prompt, in which the caller may write special tokens."""
        self._check_size(len(text))
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def render(self, conversation: Conversation, field: str) -> Prompt:
        if not self._tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", field)
        if reserved := self._reserved.intersection(conversation.template_options):
            raise unsupported(f"chat_template_kwargs.{min(reserved)}")
        try:
            prompt = self._with_thinking_notes(self._fitting_tools(conversation))
        except ApiError as error:
            error.param = field
            raise
        if conversation.schema_notes and len(prompt.tokens) >= self._max_length:
            raise PromptTooLong(
                f"With what it is shown of the schema, the prompt has {len(prompt.tokens)} tokens, and the "
                f"limit is {self._max_length}. Shorten it, or set `show_schema` to false.",
                "prompt",
            )
        return prompt

    def shared_tokens(self, prompt: Prompt) -> int:
        """How many of a prompt's first tokens depend only on its system turn and tools.

        Those are the tokens that it has in common with the same prompt for another user's turns.
        """
        system = takewhile(lambda message: message["role"] == "system", prompt.conversation.messages)
        try:
            other = self._prompt(replace(prompt.conversation, messages=[*system, _ANOTHER_USER])).tokens
        except (ApiError, PromptTooLong):
            return 0
        return sum(takewhile(bool, map(eq, prompt.tokens, other)))

    def _with_thinking_notes(self, prompt: Prompt) -> Prompt:
        conversation = prompt.conversation
        if prompt.thinks and conversation.thinking_notes:
            with suppress(PromptTooLong):
                longer = self._prompt(replace(conversation, schema_notes=conversation.thinking_notes))
                if len(longer.tokens) - len(prompt.tokens) <= (self._max_length - len(prompt.tokens)) // 2:
                    return longer
        return prompt

    def _fitting_tools(self, conversation: Conversation) -> Prompt:
        """Renders a prompt, without the tools' parameter schemas if they leave no room for a reply.

        The grammar still enforces those schemas.
        """
        if conversation.functions:
            with suppress(PromptTooLong):
                prompt = self._prompt(conversation)
                if len(prompt.tokens) + min(_ROOM_FOR_A_CALL, self._max_length // 8) <= self._max_length:
                    return prompt
            # Templates expect an object's schema to be there.
            blank = {"type": "object", "properties": {}} if self.tool_format.native else {}
            outlines = [function | {"parameters": blank} for function in conversation.functions]
            conversation = replace(conversation, functions=outlines)
        return self._prompt(conversation)

    def _prompt(self, conversation: Conversation) -> Prompt:
        style, wish, written = self._template.thinking, conversation.thinking, conversation.prefill
        thought = end = ""
        if style and written.lstrip().startswith(style.markers.start):
            block = written.lstrip().removeprefix(style.markers.start)
            thought, end, written = (part.lstrip() for part in block.partition(style.markers.end))
            wish = replace(wish, enabled=True)
        elif written:
            wish = replace(wish, enabled=False)
        text = self._text(conversation, style.options(wish) if style else {})
        thinking = None
        if style and conversation.add_generation_prompt:
            text, thinking = style.begin(text, wish, with_tools=conversation.calls is not None)
        if thinking and not thinking.start:
            text += self._escaper.escape(thought) + (end and end + thinking.gap)
        if written:
            text += self._template.before_answer + self._escaper.escape(written)
        thinking = None if written or end else thinking
        thinks = style is not None and style.is_expected(text, thinking)
        return Prompt(self._escaper.encode(text), thinking, written, conversation, thinks)

    def _text(self, conversation: Conversation, thinking_options: Json) -> str:
        messages = with_images_marked(conversation.messages)
        functions, notes = conversation.functions, conversation.schema_notes
        options = conversation.template_options | thinking_options
        self._check_size(len(to_json([messages, functions, notes, options, conversation.prefill])))
        options = self._escaper.escape(options) | {
            "add_generation_prompt": conversation.add_generation_prompt
        }

        def render(shaping: Shaping) -> str:
            noted, default = messages, ""
            adds_note = notes or (functions and shaping.listing == "note")
            if adds_note and all(message["role"] != "system" for message in messages[:1]):
                default = self._template.default_system_prompt(shaping, bool(functions), **options)
            for note in filter(None, (default and _DEFAULT_SYSTEM, notes)):
                noted = with_system_note(noted, note)
            shaped = shaping.apply(noted, functions, conversation.calls, self._escaper.escape)
            return self._template.render(*shaped, **options).replace(_DEFAULT_SYSTEM, default)

        shaping = self._template.shaping
        try:
            if functions and self.tool_format.native:
                # Templates that spell schemas out fail on some. The tools are then listed in a note.
                with suppress(*TEMPLATE_FAILURES):
                    return render(shaping)
                shaping = replace(shaping, listing="note")
            return render(shaping)
        except TEMPLATE_FAILURES as error:
            raise ApiError(f"The model's chat template refused the conversation: {error}") from None

    def _check_size(self, characters: int) -> None:
        if characters > self._max_length * limits.CHARACTERS_PER_TOKEN:
            message = f"The prompt has {characters} characters, too many for {self._max_length} tokens."
            raise PromptTooLong(message, "prompt")


def _adds_space(tokenizer: Any) -> bool:
    """Whether the tokenizer puts a space before a text, as SentencePiece does."""
    return tokenizer.backend_tokenizer.encode("Hi", add_special_tokens=False).tokens[0].startswith("\u2581")
