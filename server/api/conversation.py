"""What Chat and Responses share: tools, and the step from a conversation to the engine's request."""

import dataclasses

from pydantic import AliasChoices, Field

from formwork.engine.request import Request
from formwork.grammar.constraints import Constraint, JsonSchema, Tool, ToolCalls
from formwork.server.api.constraints import GivenConstraint, Index, StructuredOutputs, schema_text
from formwork.server.api.options import GenerationBody
from formwork.server.api.tools import Offer, ToolFields
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.prompts.descriptions import Description, list_descriptions, missing_descriptions
from formwork.server.prompts.prompter import Conversation, Prompter
from formwork.server.prompts.thinking import Effort, ThinkingWish


class ConversationBody(GenerationBody, ToolFields):
    chat_template_kwargs: Json = Field({})
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_budget: Index | None = Field(
        None, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget")
    )
    """The most tokens that a thinking model may think for."""
    continue_final_message: bool = False
    """The last message is the assistant's, and the reply goes on from its end."""
    add_generation_prompt: bool = True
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
        messages, prefill = self._split_prefill(messages)
        functions = [tool.definition() for tool in offer.tools]
        calls = tool_calls(offer, answer, self.structured_outputs, prompter) if functions else None
        if calls and prefill and prompter.tool_format.before_answer:
            # In such a format, a message that has begun as an answer can't turn into a call.
            if calls.required:
                raise ApiError("This model can't call a tool in a message that it continues.", "tool_choice")
            calls = None
        constraint = calls or (answer.constraint if answer else None)
        # The plain tool format's prompt shows the answer's schema itself.
        schema = calls.answer if calls and prompter.tool_format.native else constraint
        notes, descriptions = self._schema_notes(schema, messages, bool(calls))
        conversation = Conversation(
            messages,
            functions,
            calls,
            notes,
            self.chat_template_kwargs,
            self._thinking_wish(),
            prefill,
            add_generation_prompt=self.add_generation_prompt or self.continue_final_message,
        )
        prompt = prompter.render(conversation, self.PROMPT_FIELD)
        return dataclasses.replace(
            self.engine_request(prompt.tokens, constraint, logprobs),
            descriptions=tuple(description.text for description in descriptions),
            thinking=prompt.thinking,
            written=prompt.written,
            leading_space=prompter.leading_space and not prefill,
        )

    def _split_prefill(self, messages: list[Json]) -> tuple[list[Json], str]:
        if not self.continue_final_message:
            return messages, ""
        *earlier, last = messages
        if last["role"] != "assistant" or last.get("tool_calls") or last.get("images") or not earlier:
            message = "To be continued, the last message must be an assistant's text, and follow another."
            raise ApiError(message, "continue_final_message")
        return earlier, last["content"]

    def _thinking_wish(self) -> ThinkingWish:
        """The first switch that is given decides whether the model thinks. An effort implies it."""
        options, effort = self.chat_template_kwargs, self.reasoning_effort
        switches = self.enable_thinking, options.get("enable_thinking"), options.get("thinking")
        implied = None if effort is None else effort != "none"
        enabled = next((switch for switch in switches if isinstance(switch, bool)), implied)
        return ThinkingWish(enabled, None if effort == "none" else effort, self.thinking_budget)

    def _schema_notes(
        self, schema: Constraint | None, messages: list[Json], beside_tools: bool
    ) -> tuple[str, list[Description]]:
        """What to add to the prompt, and the descriptions that the model has from there alone."""
        if self.show_schema is False or not isinstance(schema, JsonSchema):
            return "", []
        purpose = "".join(given.purpose for given in self.formats().values())
        missing = missing_descriptions(schema.text, purpose, "\n".join(each["content"] for each in messages))
        if beside_tools or self.show_schema:
            lead = "Call a tool if you need one. Give your final answer as" if beside_tools else "Answer in"
            return f"{lead} JSON that follows this schema. {purpose}".strip() + f"\n{schema.text}", missing
        return list_descriptions(missing), missing


def tool_calls(
    offer: Offer, answer: GivenConstraint | None, options: StructuredOutputs, prompter: Prompter
) -> ToolCalls:
    schema = None
    if answer:
        if not isinstance(answer.constraint, JsonSchema):
            message = f"`tools` can be combined with a JSON schema, but not with `{answer.field}`."
            raise ApiError(message, answer.field)
        schema = answer.constraint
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
