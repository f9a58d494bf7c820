"""A request's tools, and which of them its `tool_choice` lets the model call."""

from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Discriminator, Field, Tag

from formwork.server import limits
from formwork.server.api.tool_types import AnyTool, HostedTool, Name, OfferedTool, flat_name, unwrapped
from formwork.server.body import Items, Wire
from formwork.server.errors import ApiError


class Offer(NamedTuple):
    tools: list[OfferedTool]
    """The tools that the model may call."""
    required: bool
    parallel: bool


class ToolReference(Wire):
    type: Name = "function"
    name: str = Field(default="", max_length=256)
    namespace: str = Field(default="", max_length=256)

    @property
    def hosted(self) -> bool:
        return self.type not in ("function", "custom", "namespace")

    def among(self, tools: list[OfferedTool]) -> list[OfferedTool]:
        if self.hosted:
            return []
        if self.type == "namespace":
            found = [tool for tool in tools if tool.namespace == self.name]
        else:
            found = [tool for tool in tools if tool.name == flat_name(self.namespace, self.name)]
            found = found or [
                tool for tool in tools if tool.declared_name == self.name and not self.namespace
            ]
        if not (self.name and found):
            raise ApiError(f"`tool_choice` names `{self.name}`, which is not in `tools`.", "tool_choice")
        return found


class AllowedTools(Wire):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Annotated[ToolReference, BeforeValidator(unwrapped)]] = Field(max_length=limits.TOOLS)


def _choice_type(choice: Any) -> str:
    if not isinstance(choice, dict):
        return "mode"
    return "allowed" if choice.get("type") == "allowed_tools" else "named"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[AllowedTools, Tag("allowed")]
    | Annotated[ToolReference, Tag("named")],
    Discriminator(_choice_type),
    BeforeValidator(unwrapped),
]


class ToolFields(Wire):
    tools: Items[AnyTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def added_tools(self) -> list[AnyTool]:
        """Returns the tools that items of the conversation declare.

        Each replaces an earlier one of its name.
        """
        return []

    def hosted_tools(self) -> list[str]:
        """Returns the types of the request's provider-hosted tools, which the model is not shown."""
        return [tool.type for tool in (*self.tools, *self.added_tools()) if isinstance(tool, HostedTool)]

    def declared_tools(self) -> list[OfferedTool]:
        tools = [each for tool in self.tools for each in tool.offered()]
        if repeated := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
            raise ApiError(f"Two tools are named `{repeated[0]}`.", "tools")
        tools += [each for tool in self.added_tools() for each in tool.offered()]
        tools = list({tool.name: tool for tool in tools}.values())
        if len(tools) > limits.TOOLS:
            raise ApiError(
                f"`tools` has {len(tools)} tools in all, and the limit is {limits.TOOLS}.", "tools"
            )
        return tools

    def offered(self) -> Offer:
        tools, choice, parallel = self.declared_tools(), self.tool_choice, self.parallel_tool_calls
        hosted = self.hosted_tools()
        if isinstance(choice, str):
            offer = Offer([] if choice == "none" else tools, choice == "required", parallel)
        elif isinstance(choice, AllowedTools):
            allowed = {tool.name for reference in choice.tools for tool in reference.among(tools)}
            offer = Offer(
                [tool for tool in tools if tool.name in allowed], choice.mode == "required", parallel
            )
            hosted = [reference.type for reference in choice.tools]
        else:
            offer, hosted = Offer(choice.among(tools), required=True, parallel=False), [choice.type]
        if offer.required and not offer.tools:
            cause = f"this server can't run `{hosted[0]}`" if hosted else "there are no `tools`"
            raise ApiError(f"`tool_choice` requires a call, but {cause}.", "tool_choice")
        return offer
