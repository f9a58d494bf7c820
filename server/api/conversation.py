"""What Chat and Responses share: tools, and the step from a conversation to the engine's request."""

import dataclasses
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from formwork.engine.request import Request
from formwork.grammar.constraints import NO_PARAMETERS, JsonSchema, Tool, ToolCalls
from formwork.server import limits
from formwork.server.api.constraints import Index, Spelled, schema_text
from formwork.server.api.options import GenerationBody
from formwork.server.body import Items, Json, Wire
from formwork.server.errors import ApiError
from formwork.server.prompts.descriptions import describe_schema
from formwork.server.prompts.prompter import Conversation, Prompter


def _unwrap_function(value: Any) -> Any:
    """Chat wraps a function's members in `function`. Responses puts them beside `type`."""
    if not isinstance(value, dict):
        return value
    kind = value.get("type") or "function"
    if kind != "function":
        raise ValueError(f"the type `{str(kind)[:50]}` is not supported, only `function`")
    return value.get("function") or value


class FunctionName(Wire):
    name: str = Field(min_length=1, max_length=256)


class Function(FunctionName):
    description: str = ""
    parameters: Json = Field({})

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_schema(cls, data: Any) -> Any:
        if isinstance(data, dict) and not data.get("parameters"):
            for name, value in data.items():
                if isinstance(value, dict) and "output" not in name and "properties" in (name, *value):
                    raise ValueError(f"the arguments' schema belongs in `parameters`, not `{name[:50]}`")
        return data

    def definition(self) -> Json:
        described = {"description": self.description} if self.description else {}
        return {"name": self.name, **described, "parameters": self.parameters or NO_PARAMETERS}


class WrappedFunction(Wire):
    type: Literal["function"]
    function: Function


FunctionTool = Annotated[Function, BeforeValidator(_unwrap_function, WrappedFunction | Function)]
NamedChoice = Annotated[FunctionName, BeforeValidator(_unwrap_function)]


class ConversationBody(GenerationBody):
    tools: Items[FunctionTool] = Field([], max_length=limits.TOOLS)
    tool_choice: NamedChoice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field({})
    thinking_budget: Index | None = None
    """The most tokens that a thinking model may think for."""
    show_schema: bool | None = None
    """Show the model the whole schema, or none of it. By default, the descriptions that the prompt lacks."""

    def conversation_request(
        self, messages: list[Json], answer: Spelled | None, prompter: Prompter, logprobs: int | None = None
    ) -> Request:
        functions = [function.definition() for function in self._offered()]
        calls = self._tool_calls(functions, answer, prompter) if functions else None
        constraint = calls or (answer.constraint if answer else None)
        # The plain tool format's prompt shows the answer's schema itself.
        schema = calls.answer if calls and prompter.tool_format.native else constraint
        notes = self._schema_notes(schema, messages, bool(calls)) if isinstance(schema, JsonSchema) else ""
        conversation = Conversation(
            messages, functions, calls, notes, self.chat_template_kwargs, self.thinking_budget
        )
        prompt, thinking = prompter.render(conversation, self.PROMPT_FIELD)
        return dataclasses.replace(
            self.engine_request(prompt, constraint, logprobs),
            thinking=thinking,
            keep_special_tokens=calls is not None and prompter.tool_format.keeps_special_tokens,
        )

    def spellings(self, constraint_field: str) -> dict[str, str]:
        return super().spellings("tools" if self.tools and self.tool_choice != "none" else constraint_field)

    def _offered(self) -> list[Function]:
        """The tools that the model may call."""
        if repeated := [name for name, count in Counter(t.name for t in self.tools).items() if count > 1]:
            raise ApiError(f"Two tools are named `{repeated[0]}`.", "tools")
        if isinstance(self.tool_choice, FunctionName):
            named = [tool for tool in self.tools if tool.name == self.tool_choice.name]
            if not named:
                message = f"`tool_choice` names `{self.tool_choice.name}`, which is not in `tools`."
                raise ApiError(message, "tool_choice")
            return named
        if self.tool_choice == "required" and not self.tools:
            raise ApiError("`tool_choice` is required, but there are no `tools`.", "tool_choice")
        return [] if self.tool_choice == "none" else self.tools

    def _tool_calls(self, functions: list[Json], answer: Spelled | None, prompter: Prompter) -> ToolCalls:
        schema = None
        if answer:
            if not isinstance(answer.constraint, JsonSchema):
                message = f"`tools` can be combined with a JSON schema, but not with `{answer.field}`."
                raise ApiError(message, answer.field)
            schema = answer.constraint
        required = self.tool_choice != "auto"
        return ToolCalls(
            tools=tuple(Tool(each["name"], schema_text(each["parameters"], "tools")) for each in functions),
            format=prompter.tool_format.name,
            required=required,
            parallel=self.parallel_tool_calls and not isinstance(self.tool_choice, FunctionName),
            answer=None if required else schema,
        )

    def _schema_notes(self, schema: JsonSchema, messages: list[Json], beside_tools: bool) -> str:
        if self.show_schema is False:
            return ""
        purpose = "".join(given.purpose for given in self.formats().values())
        if beside_tools or self.show_schema:
            lead = "Call a tool if you need one. Give your final answer as" if beside_tools else "Answer in"
            return f"{lead} JSON that follows this schema. {purpose}".strip() + f"\n{schema.text}"
        return describe_schema(schema.text, purpose, "\n".join(message["content"] for message in messages))
