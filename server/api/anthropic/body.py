"""The request to /v1/messages. It also takes the sampling and constraint fields of the other routes."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Discriminator, Field, Tag, model_validator

from formwork.server import limits
from formwork.server.api.anthropic.blocks import Turn
from formwork.server.api.constraints import Format, Index
from formwork.server.api.content import Text
from formwork.server.api.conversation import ConversationBody
from formwork.server.api.options import StopList
from formwork.server.api.tool_types import FunctionTool, HostedTool
from formwork.server.api.tools import Offer, ToolFields, ToolReference
from formwork.server.body import ClosedWire, Items, Json, Wire
from formwork.server.errors import unsupported

_MODES: dict[str, Any] = {"auto": "auto", "any": "required", "none": "none"}
_HOSTED_FEATURES = ("container", "mcp_servers", "compaction", "thread", "resumption")


class ClientTool(FunctionTool):
    type: Literal["custom"] = "custom"  # type: ignore[assignment]
    parameters: Json = Field({}, alias="input_schema")
    input_examples: Items[Json] = Field([])

    @model_validator(mode="after")
    def _show_examples(self) -> Self:
        for example in self.input_examples:
            self.description += f"\nExample input: {json.dumps(example, ensure_ascii=False)}"
        return self


class ServerTool(HostedTool):
    name: str = ""


def _tool_type(tool: Any) -> str:
    return "server" if isinstance(tool, dict) and tool.get("type") not in (None, "custom") else "client"


AnyTool = Annotated[
    Annotated[ClientTool, Tag("client")] | Annotated[ServerTool, Tag("server")], Discriminator(_tool_type)
]


class ToolUse(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = Field(default="", max_length=256)
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Wire):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Index | None = None
    display: str = "summarized"


class OutputConfig(ClosedWire):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class ContextEdit(Wire):
    type: str
    keep: Any = None


class ContextManagement(Wire):
    edits: Items[ContextEdit] = Field(default=[])


class MessagesBody(ConversationBody):
    PROMPT_FIELD = "messages"

    messages: Items[Turn] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Text = ""
    stop: StopList = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: Items[AnyTool] = Field([], max_length=limits.TOOLS)  # type: ignore[assignment]
    tool_choice: ToolUse = Field(default_factory=ToolUse)  # type: ignore[assignment]
    thinking: ThinkingOptions = Field(default_factory=ThinkingOptions)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None
    """The output format, in the field that Anthropic used before `output_config.format`."""
    context_management: ContextManagement = Field(default_factory=ContextManagement)
    n: Literal[1] = 1

    @model_validator(mode="after")
    def _take_thinking(self) -> Self:
        if self.enable_thinking is None and "thinking" in self.model_fields_set:
            self.enable_thinking = self.thinking.type != "disabled"
        if self.enable_thinking:
            self.reasoning_effort = self.output_config.effort or self.reasoning_effort
            if self.thinking.budget_tokens is not None:
                self.thinking_budget = self.thinking.budget_tokens
        return self

    @model_validator(mode="after")
    def _refuse_context_edits(self) -> Self:
        for index, edit in enumerate(self.context_management.edits):
            if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
                raise unsupported(f"context_management.edits[{index}]", "The server edits no conversation.")
        return self

    def thinks_unasked(self, default: bool | None) -> bool:
        """Whether the model thinks when a Messages request doesn't say.

        Anthropic's models think only if asked.
        """
        return bool(default)

    def check_unknown_field(self, name: str, value: Any) -> None:
        if name in _HOSTED_FEATURES and value:
            raise unsupported(name, "It needs Anthropic's own servers.")
        super().check_unknown_field(name, value)

    def formats(self) -> dict[str, Format]:
        """Returns the request's output formats by field name. Anthropic's schemas are always strict."""
        given = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        strict = {field: each.model_copy(update={"strict": True}) for field, each in given.items() if each}
        return super().formats() | strict

    def offered(self) -> Offer:
        use = self.tool_choice
        hosted = {tool.name: tool.type for tool in self.tools if isinstance(tool, ServerTool)}
        choice = _MODES.get(use.type) or ToolReference(type=hosted.get(use.name, "function"), name=use.name)
        parallel = self.parallel_tool_calls and not use.disable_parallel_tool_use
        return ToolFields.model_construct(
            tools=self.tools, tool_choice=choice, parallel_tool_calls=parallel
        ).offered()
