"""The route /v1/chat/completions: its request body and its reply."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Discriminator, Field, Tag, ValidationInfo, field_validator, model_validator

from formwork.engine.request import Request
from formwork.grammar.tools.parser import Arguments, CallStart, Content
from formwork.server import limits
from formwork.server.api.content import (
    TextAndImages,
    message_members,
    split_thinking,
    with_unsupported_parts_noted,
)
from formwork.server.api.conversation import ConversationBody
from formwork.server.api.openai.choices import ChoicesTranslator
from formwork.server.api.openai.logprobs import token_logprobs
from formwork.server.api.tool_types import FunctionTool, custom_arguments
from formwork.server.api.translator import last_index
from formwork.server.body import Items, Json, Wire
from formwork.server.errors import ApiError, unsupported
from formwork.server.updates import Part, Reasoning, Update


class CalledFunction(Wire):
    name: str
    arguments: str | Json = "{}"


class CalledCustomTool(Wire):
    name: str
    input: str


class FunctionCall(Wire):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class CustomCall(Wire):
    id: str = ""
    type: Literal["custom"]
    custom: CalledCustomTool

    @property
    def function(self) -> CalledFunction:
        """Returns a custom tool's call as the model sees it: a function call with one argument."""
        return CalledFunction(name=self.custom.name, arguments=custom_arguments(self.custom.input))


def _call_type(call: Any) -> str:
    return "custom call" if isinstance(call, dict) and call.get("type") == "custom" else "function call"


ToolCall = Annotated[
    Annotated[FunctionCall, Tag("function call")] | Annotated[CustomCall, Tag("custom call")],
    Discriminator(_call_type),
]


class Message(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextAndImages = Field("", validation_alias=AliasChoices("content", "refusal"))
    name: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[ToolCall] = Field(default=[])
    tool_call_id: str = ""
    function_call: Any = None
    audio: Any = None

    @model_validator(mode="before")
    @classmethod
    def _take_thinking(cls, given: Any) -> Any:
        is_reply = isinstance(given, dict) and given.get("role") == "assistant"
        if not is_reply or not isinstance(given.get("content"), list):
            return given
        thinking, parts = split_thinking(given["content"])
        stated = given.get("reasoning_content") or given.get("reasoning")
        return given | {"content": parts, "reasoning_content": stated or thinking}

    @field_validator("content", mode="before")
    @classmethod
    def _note_parts(cls, content: Any, info: ValidationInfo) -> Any:
        is_history = info.data.get("role") in ("tool", "assistant")
        return with_unsupported_parts_noted(content) if is_history else content

    @field_validator("function_call", "audio")
    @classmethod
    def _refuse(cls, _: Any) -> None:
        raise ValueError("it is not supported, and the turn would be lost without it")

    def plain(self) -> Json:
        """Returns the message as the plain dict that a chat template takes."""
        message = {
            "role": "system" if self.role == "developer" else self.role,
            **message_members(self.content),
        }
        for key in ("name", "reasoning_content", "tool_call_id"):
            if value := getattr(self, key):
                message[key] = value
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": call.function.model_dump()}
                for call in self.tool_calls
            ]
        return message


class ChatBody(ConversationBody):
    PROMPT_FIELD = "messages"

    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)


class ChatTranslator(ChoicesTranslator[ChatBody]):
    BODY = ChatBody
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def conversation(self) -> list[Json]:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        for index, tool in enumerate(body.tools):
            if not isinstance(tool, FunctionTool):
                advice = f"Chat takes only functions. Send a `{tool.type}` tool to /v1/responses."
                raise unsupported(f"tools[{index}]", advice)
        for index, message in enumerate(body.messages):
            if message.role not in ("assistant", "tool") and "content" not in message.model_fields_set:
                field = f"messages[{index}].content"
                raise ApiError(f"`{field}` is required in a {message.role} message.", field)
        return [message.plain() for message in body.messages]

    def translate(self) -> list[Request]:
        return [self.render(self.messages, self.body.top_logprobs if self.body.logprobs else None)]

    def source_message(self) -> int | None:
        return last_index(message.role == "user" for message in self.body.messages)

    def start(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            self.envelope(self.CHUNK_OBJECT, [{"index": index, **opening}]) for index in range(self.body.n)
        ]

    def choice(self, update: Update, streamed: bool) -> Json:
        logprobs = None
        if self.body.logprobs:
            logprobs = {
                "content": token_logprobs(update.pieces, self.context.engine.vocabulary),
                "refusal": None,
            }
        delta = _delta(update.parts)
        if streamed:
            # OpenAI's SDKs build a stream's final completion from the deltas alone.
            if update.finished and update.choice in self.evidence:
                delta["evidence"] = self.evidence[update.choice]
            return {"delta": delta, "logprobs": logprobs}
        for call in delta.get("tool_calls", ()):
            del call["index"]
        blank = {"role": "assistant", "content": None if "tool_calls" in delta else "", "refusal": None}
        return {"message": blank | delta, "logprobs": logprobs}


def _delta(parts: list[Part]) -> Json:
    """Builds a streamed chunk's `delta`.

    A call's id, type and name appear once, as clients concatenate them.
    """
    delta: Json = {}
    for key, kind in (("reasoning_content", Reasoning), ("reasoning", Reasoning), ("content", Content)):
        if text := "".join(part.text for part in parts if isinstance(part, kind)):
            delta[key] = text
    calls: dict[int, Json] = {}
    for part in parts:
        if isinstance(part, CallStart):
            function = {"name": part.name, "arguments": ""}
            call_id = f"call_{secrets.token_hex(12)}"
            calls[part.index] = {"index": part.index, "id": call_id, "type": "function", "function": function}
        elif isinstance(part, Arguments):
            call = calls.setdefault(part.index, {"index": part.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += part.text
    if calls:
        delta["tool_calls"] = list(calls.values())
    return delta
