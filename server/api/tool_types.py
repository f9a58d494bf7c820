"""The kinds of tool that a request can declare, in the shapes of Chat and Responses."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from formwork.grammar.constraints import NO_PARAMETERS, Lark, Regex
from formwork.grammar.schema.annotations import schemas_by_path
from formwork.server import limits
from formwork.server.body import ClosedWire, Items, Json, Wire

CUSTOM_INPUT = "input"
"""The name of the one string argument of a custom tool, which the model sees as a function."""

Name = Annotated[str, Field(min_length=1, max_length=256)]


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
    """The regex or grammar that a custom tool's input must match."""

    @property
    def name(self) -> str:
        return flat_name(self.namespace, self.declared_name)

    def definition(self) -> Json:
        described = {"description": self.description} if self.description else {}
        return {"name": self.name, **described, "parameters": self.parameters or NO_PARAMETERS}


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({CUSTOM_INPUT: text}, ensure_ascii=False)


def unwrapped(value: Any) -> Any:
    """Flattens a tool or a tool choice from Chat's shape, `{"function": {...}}`, to that of Responses."""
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
        """Drops a null `required` or `properties` from a tool's schema.

        Go and Java clients write them for empty.
        """
        for _, schema in schemas_by_path(parameters):
            for keyword in ("required", "properties"):
                if schema.get(keyword, ()) is None:
                    del schema[keyword]
        return parameters

    def offered(self, namespace: str = "", about: str = "") -> Iterator[OfferedTool]:
        yield OfferedTool(
            self.name, namespace, f"{about}\n{self.description}".strip(), self.parameters, self.strict
        )


class WrappedFunction(Wire):
    """A function tool in Chat's nested shape. It exists only for the OpenAPI document."""

    type: Literal["function"]
    function: FunctionTool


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
    BeforeValidator(unwrapped, WrappedFunction | FunctionTool | CustomTool | Namespace | HostedTool),
]
