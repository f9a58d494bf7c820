"""The request to /v1/responses, and its items as Chat's messages."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, TypeAdapter, model_validator

from formwork.server import limits
from formwork.server.api.constraints import Format
from formwork.server.api.content import Text, TextAndImages, message_members
from formwork.server.api.conversation import ConversationBody
from formwork.server.api.tool_types import custom_arguments, flat_name
from formwork.server.body import ClosedWire, Items, Json, Wire
from formwork.server.prompts.thinking import Effort


class MessageItem(Wire):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: TextAndImages


class CallItem(Wire):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str


class CustomCallItem(Wire):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str

    @property
    def arguments(self) -> str:
        return custom_arguments(self.input)


class CallOutputItem(Wire):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: TextAndImages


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
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[CallOutputItem, Tag("custom_tool_call_output")]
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


class ReasoningOptions(Wire):
    effort: Effort | None = None


class ResponseBody(ConversationBody):
    PROMPT_FIELD = "input"

    input: Annotated[ItemList, BeforeValidator(_as_items, str | ItemList)] = Field([])
    instructions: str = ""
    text: TextOptions = Field(default_factory=TextOptions)
    previous_response_id: str | None = None
    store: bool = True
    include: Items[str] = Field([])
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    truncation: Literal["auto", "disabled"] = "disabled"
    """With `auto`, the oldest turns are dropped until the prompt leaves room for a reply."""
    n: Literal[1] = 1

    @model_validator(mode="after")
    def _take_effort(self) -> Self:
        self.reasoning_effort = self.reasoning.effort or self.reasoning_effort
        return self

    @property
    def alternatives(self) -> int | None:
        """How many rivals to report with each token's logprob. None reports nothing."""
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wanted else None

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
                last |= message_members(item.content)
            case MessageItem():
                role = "system" if item.role == "developer" else item.role
                messages.append({"role": role, **message_members(item.content)})
            case CallItem() | CustomCallItem():
                if last is None:
                    messages.append(last := {"role": "assistant", "content": ""})
                function = {"name": flat_name(item.namespace, item.name), "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                last.setdefault("tool_calls", []).append(call)
            case CallOutputItem():
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, **message_members(item.output)}
                )
    return messages
