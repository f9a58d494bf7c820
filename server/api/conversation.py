"""What Chat and Responses share: tools, and the step from a conversation to the engine's request."""

import dataclasses

from pydantic import Field

from formwork.engine.request import Request
from formwork.grammar.constraints import JsonSchema, Tool, ToolCalls
from formwork.server.api.constraints import GivenConstraint, Index, schema_text
from formwork.server.api.options import GenerationBody
from formwork.server.api.tools import Offer, ToolFields
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.prompts.descriptions import describe_schema
from formwork.server.prompts.prompter import Conversation, Prompter


class ConversationBody(GenerationBody, ToolFields):
    chat_template_kwargs: Json = Field({})
    thinking_budget: Index | None = None
    """The most tokens that a thinking model may think for."""
    show_schema: bool | None = None
    """Show the model the whole schema, or none of it. By default, the descriptions that the prompt lacks."""

    def conversation_request(
        self,
        messages: list[Json],
        answer: GivenConstraint | None,
        prompter: Prompter,
        logprobs: int | None = None,
    ) -> Request:
        offer = self.offered()
        functions = [tool.definition() for tool in offer.tools]
        calls = self._tool_calls(offer, answer, prompter) if functions else None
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

    def _tool_calls(self, offer: Offer, answer: GivenConstraint | None, prompter: Prompter) -> ToolCalls:
        schema = None
        if answer:
            if not isinstance(answer.constraint, JsonSchema):
                message = f"`tools` can be combined with a JSON schema, but not with `{answer.field}`."
                raise ApiError(message, answer.field)
            schema = answer.constraint
        if any(tool.grammar for tool in offer.tools):
            raise ApiError("A custom tool's grammar can't be enforced.", "tools")
        options = self.structured_outputs
        return ToolCalls(
            tools=tuple(
                Tool(
                    tool.name,
                    schema_text(tool.definition()["parameters"], "tools"),
                    tool.strict,
                    tool.grammar,
                )
                for tool in offer.tools
            ),
            format=prompter.tool_format.name,
            required=offer.required,
            parallel=offer.parallel,
            answer=None if offer.required else schema,
            key_order=options.key_order,
            quote=options.quote,
        )

    def _schema_notes(self, schema: JsonSchema, messages: list[Json], beside_tools: bool) -> str:
        if self.show_schema is False:
            return ""
        purpose = "".join(given.purpose for given in self.formats().values())
        if beside_tools or self.show_schema:
            lead = "Call a tool if you need one. Give your final answer as" if beside_tools else "Answer in"
            return f"{lead} JSON that follows this schema. {purpose}".strip() + f"\n{schema.text}"
        return describe_schema(schema.text, purpose, "\n".join(message["content"] for message in messages))
