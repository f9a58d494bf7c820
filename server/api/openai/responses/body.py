"""The request to /v1/responses, and its items as Chat's messages."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, PrivateAttr, Tag, TypeAdapter, model_validator

from formwork.server import limits
from formwork.server.api.constraints import Format
from formwork.server.api.content import Text, TextAndImages, ToolOutput, message_members
from formwork.server.api.conversation import ConversationBody
from formwork.server.api.foreign import Foreign, is_foreign
from formwork.server.api.tool_types import AnyTool, custom_arguments, flat_name
from formwork.server.body import ClosedWire, Items, Json, Wire
from formwork.server.prompts.history import as_json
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
    call_id: str = ""
    name: str = ""
    output: ToolOutput = ""


class ReasoningItem(Wire):
    type: Literal["reasoning"]
    content: Text = ""


class Reference(Wire):
    type: Literal["item_reference"] = "item_reference"
    id: str


class ToolsItem(Wire):
    """An input item with tools that a client declares in the input, or that a search has found."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: Items[AnyTool] = Field([], max_length=limits.TOOLS)


class ReasoningOptions(Wire):
    effort: Effort | None = None


class UpdateItem(ClosedWire):
    """An input item that changes settings from this point on. Only the reasoning effort can be changed."""

    type: Literal["configuration_update"]
    id: str = ""
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)


class ForeignItem(Foreign):
    @model_validator(mode="after")
    def _refuse_compaction(self) -> Self:
        if self.type == "compaction_trigger":
            raise ValueError('compaction is not served. Summarize, or set `truncation` to "auto"')
        return self


_ITEM_TYPES = (
    *("message", "reasoning", "item_reference"),
    *("configuration_update", "additional_tools", "tool_search_output"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
)


def _item_type(item: Any) -> str:
    if not isinstance(item, dict):
        return "message"
    untyped = "item_reference" if "id" in item and "role" not in item else "message"
    kind = str(item.get("type") or untyped)
    return "foreign" if is_foreign(kind, _ITEM_TYPES) else kind


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[CallOutputItem, Tag("custom_tool_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[Reference, Tag("item_reference")]
    | Annotated[ToolsItem, Tag("additional_tools")]
    | Annotated[ToolsItem, Tag("tool_search_output")]
    | Annotated[UpdateItem, Tag("configuration_update")]
    | Annotated[ForeignItem, Tag("foreign")],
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
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    truncation: Literal["auto", "disabled"] = "disabled"
    """What to do with a conversation that is too long. `auto` drops its oldest turns until it fits."""
    n: Literal[1] = 1
    _added_tools: list[AnyTool] = PrivateAttr(default_factory=list)

    @model_validator(mode="after")
    def _take_effort(self) -> Self:
        self.reasoning_effort = self.reasoning.effort or self.reasoning_effort
        return self

    def take_settings(self, history: list[Item]) -> None:
        """Applies the Responses input items that add tools or change the reasoning effort."""
        for item in history:
            if isinstance(item, ToolsItem):
                self._added_tools += item.tools
            elif isinstance(item, UpdateItem):
                self.reasoning_effort = item.reasoning.effort or self.reasoning_effort

    def added_tools(self) -> list[AnyTool]:
        return self._added_tools

    def has_tools(self) -> bool:
        return bool(self.tools or self._added_tools) or any(
            isinstance(each, ToolsItem) for each in self.input
        )

    @property
    def alternatives(self) -> int | None:
        """Returns how many alternative tokens to report with each logprob, or None for no logprobs."""
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wanted else None

    def formats(self) -> dict[str, Format]:
        return super().formats() | ({"text.format": self.text.format} if self.text.format else {})


def as_messages(items: list[Item]) -> list[Json]:
    """Converts input items to Chat messages. An assistant's reasoning, text and calls join into one turn."""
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
                result = {"role": "tool", "tool_call_id": item.call_id, "name": item.name}
                messages.append(result | message_members(item.output))
            case ToolsItem(type="tool_search_output"):
                found = [each.name for tool in item.tools for each in tool.offered()]
                messages.append({"role": "note", "content": f"[{item.type}: {as_json(found)}]"})
            case ForeignItem():
                messages.append({"role": "note", "content": item.note()})
    return messages
