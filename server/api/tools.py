"""A request's tools and its choice among them, in the shapes of Chat and Responses."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from formwork.grammar.constraints import NO_PARAMETERS, Lark, Regex
from formwork.server import limits
from formwork.server.body import ClosedWire, Items, Json, Wire
from formwork.server.errors import ApiError

CUSTOM_INPUT = "input"
"""The model sees a custom tool as a function with this one string argument."""

Name = Annotated[str, Field(min_length=1, max_length=256)]
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


@dataclass(frozen=True)
class OfferedTool:
    """A tool as the model sees it, whatever shape it was declared in."""

    declared_name: str
    namespace: str
    description: str
    parameters: Json
    strict: bool = False
    custom: bool = False
    grammar: Regex | Lark | None = None
    """What a custom tool's input must match."""

    @property
    def name(self) -> str:
        return flat_name(self.namespace, self.declared_name)

    def definition(self) -> Json:
        described = {"description": self.description} if self.description else {}
        return {"name": self.name, **described, "parameters": self.parameters or NO_PARAMETERS}


class Offer(NamedTuple):
    tools: list[OfferedTool]
    """Those that the model may call."""
    required: bool
    parallel: bool


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({CUSTOM_INPUT: text}, ensure_ascii=False)


def _unwrapped(value: Any) -> Any:
    """Chat nests an object's members under the name of its type. Responses puts them beside `type`."""
    if isinstance(value, dict):
        kind = value.get("type") or "function"
        if isinstance(kind, str) and isinstance(value.get(kind), dict):
            return {**value[kind], "type": kind}
    return value


class FunctionTool(Wire):
    type: Literal["function"] = "function"
    name: Name
    description: str = ""
    parameters: Json = Field({})
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_schema(cls, data: Any) -> Any:
        field = cls.model_fields["parameters"].alias or "parameters"
        if isinstance(data, dict) and not data.get(field):
            for name, value in data.items():
                if isinstance(value, dict) and "output" not in name and "properties" in (name, *value):
                    raise ValueError(f"the arguments' schema belongs in `{field}`, not `{name[:50]}`")
        return data

    @field_validator("parameters")
    @classmethod
    def _drop_null_keywords(cls, parameters: Json) -> Json:
        """Go and Java clients write an empty `required` or `properties` as null."""
        pending: list[Any] = [parameters]
        while pending:
            schema = pending.pop()
            if isinstance(schema, list):
                pending += schema
            elif isinstance(schema, dict):
                for keyword in ("required", "properties"):
                    if schema.get(keyword, ()) is None:
                        del schema[keyword]
                pending += [schema[keyword] for keyword in _SUBSCHEMAS if keyword in schema]
                pending += [
                    list(each.values()) for each in map(schema.get, _SCHEMA_MAPS) if isinstance(each, dict)
                ]
        return parameters

    def offered(self, namespace: str = "", about: str = "") -> Iterator[OfferedTool]:
        yield OfferedTool(
            self.name, namespace, f"{about}\n{self.description}".strip(), self.parameters, self.strict
        )


class TextInput(ClosedWire):
    type: Literal["text"]


class GrammarInput(ClosedWire):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Wire):
    """A tool whose input is one text."""

    type: Literal["custom"]
    name: Name
    description: str = ""
    format: Annotated[TextInput | GrammarInput, Discriminator("type")] = TextInput(type="text")

    def offered(self, namespace: str = "", about: str = "") -> Iterator[OfferedTool]:
        text: Json = {"type": "string"}
        grammar = None
        if isinstance(self.format, GrammarInput):
            syntax, definition = self.format.syntax, self.format.definition
            grammar = Lark(definition) if syntax == "lark" else Regex(definition)
            text["description"] = f"Text in this {syntax} grammar:\n{definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
        description = f"{about}\n{self.description}".strip()
        yield OfferedTool(
            self.name, namespace, description, parameters, strict=True, custom=True, grammar=grammar
        )


class Namespace(Wire):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Items[FunctionTool | CustomTool] = Field(max_length=limits.TOOLS)

    def offered(self) -> Iterator[OfferedTool]:
        for tool in self.tools:
            yield from tool.offered(self.name, self.description)


class HostedTool(Wire):
    """A tool that a provider runs, or whose definition only its own models know."""

    model_config = ConfigDict(extra="allow")

    type: Name

    @model_validator(mode="before")
    @classmethod
    def _refuse_mistyped_function(cls, data: Any) -> Any:
        if isinstance(data, dict) and ("function" in data or ("name" in data and "parameters" in data)):
            raise ValueError(f"a function's type is `function`, not `{str(data.get('type'))[:50]}`")
        return data

    def offered(self) -> Iterator[OfferedTool]:
        return iter(())


def _tool_type(tool: Any) -> str:
    kind = (tool.get("type") if isinstance(tool, dict) else None) or "function"
    return kind if kind in ("function", "custom", "namespace") else "hosted"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_tool_type),
    BeforeValidator(_unwrapped),
]


class ToolReference(Wire):
    type: Name = "function"
    name: str = Field("", max_length=256)
    namespace: str = Field("", max_length=256)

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
    tools: Items[Annotated[ToolReference, BeforeValidator(_unwrapped)]] = Field(max_length=limits.TOOLS)


def _choice_type(choice: Any) -> str:
    if not isinstance(choice, dict):
        return "mode"
    return "allowed" if choice.get("type") == "allowed_tools" else "named"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[AllowedTools, Tag("allowed")]
    | Annotated[ToolReference, Tag("named")],
    Discriminator(_choice_type),
    BeforeValidator(_unwrapped),
]


class ToolFields(Wire):
    tools: Items[AnyTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def hosted_tools(self) -> list[str]:
        """The types of the tools that are left out."""
        return [tool.type for tool in self.tools if isinstance(tool, HostedTool)]

    def declared_tools(self) -> list[OfferedTool]:
        tools = [each for tool in self.tools for each in tool.offered()]
        if len(tools) > limits.TOOLS:
            raise ApiError(
                f"`tools` has {len(tools)} tools in all, and the limit is {limits.TOOLS}.", "tools"
            )
        if repeated := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
            raise ApiError(f"Two tools are named `{repeated[0]}`.", "tools")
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
