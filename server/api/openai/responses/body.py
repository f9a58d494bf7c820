"""The request to /v1/responses, and its items as Chat's messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, TypeAdapter, field_validator

from formwork.server import limits
from formwork.server.api.constraints import Format
from formwork.server.api.content import Text
from formwork.server.api.conversation import ConversationBody
from formwork.server.api.openai.chat import Message
from formwork.server.body import ClosedWire, Items, Json, Wire


class MessageItem(Wire):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class CallItem(Wire):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Wire):
    type: Literal["function_call_output"]
    call_id: str
    output: Text


class ReasoningItem(Wire):
    type: Literal["reasoning"]
    content: Text = ""


class Reference(Wire):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _item_type(item: Any) -> str:
    if not isinstance(item, dict):
        return "message"
    return str(item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"))


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[Reference, Tag("item_reference")],
    Discriminator(_item_type),
]
ItemList = Annotated[Items[Item], Field(max_length=limits.MESSAGES)]
STORED_ITEMS = TypeAdapter(list[Item])


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextOptions(ClosedWire):
    format: Format | None = None
    verbosity: str = ""


class ResponseBody(ConversationBody):
    PROMPT_FIELD = "input"

    input: Annotated[ItemList, BeforeValidator(_as_items, str | ItemList)] = Field([])
    instructions: str = ""
    text: TextOptions = Field(default_factory=TextOptions)
    previous_response_id: str | None = None
    store: bool = True
    include: Items[str] = Field([])
    metadata: Json = Field({})
    n: Literal[1] = 1

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if any("logprobs" in entry for entry in include):
            raise ValueError("logprobs are not supported on this route. Use /v1/chat/completions")
        return include

    def formats(self) -> dict[str, Format]:
        return super().formats() | ({"text.format": self.text.format} if self.text.format else {})


def as_messages(items: list[Item]) -> list[Json]:
    """One assistant turn is spread over items: its reasoning, its text, and each of its calls."""
    messages: list[Json] = []
    for item in items:
        last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
        match item:
            case ReasoningItem(content=thought) if thought:
                messages.append({"role": "assistant", "content": "", "reasoning_content": thought})
            case MessageItem(role="assistant") if last and not last["content"]:
                last["content"] = item.content
            case MessageItem():
                messages.append(Message(role=item.role, content=item.content).plain())
            case CallItem():
                if last is None:
                    messages.append(last := {"role": "assistant", "content": ""})
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                last.setdefault("tool_calls", []).append(call)
            case CallOutputItem():
                messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
    return messages
