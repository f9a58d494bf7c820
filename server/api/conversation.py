"""The request fields that Chat and Responses share, and the step from a conversation to a `Request`."""

import dataclasses

from pydantic import AliasChoices, Field

from formwork.engine.request import Request
from formwork.engine.thinking import ANSWER_TOKENS, needs_answer
from formwork.grammar.constraints import Choice, Constraint, Ebnf, JsonSchema, Lark, Regex, Tool, ToolCalls
from formwork.server.api.constraints import GivenConstraint, Index, StructuredOutputs, schema_text
from formwork.server.api.options import GenerationBody
from formwork.server.api.tools import Offer, ToolFields
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.prompts.descriptions import list_descriptions, missing_descriptions
from formwork.server.prompts.history import as_json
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
    """If true, the reply continues the last message, which must be the assistant's."""
    add_generation_prompt: bool = True
    show_schema: bool | None = None
    """Whether to show the model the whole schema, or none of it. By default it is shown what it needs."""

    def conversation_request(
        self,
        messages: list[Json],
        answer: GivenConstraint | None,
        prompter: Prompter,
        thinks: bool | None = None,
        logprobs: int | None = None,
    ) -> Request:
        """Builds the engine's request for a conversation. `thinks` is the server's default for thinking."""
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
        notes = self._schema_notes(schema, messages, bool(calls))
        conversation = Conversation(
            messages,
            functions,
            calls,
            notes,
            self.chat_template_kwargs,
            self._thinking_wish(thinks, constraint),
            prefill,
            add_generation_prompt=self.add_generation_prompt or self.continue_final_message,
            thinking_notes=self._thinking_notes(constraint),
        )
        prompt = prompter.render(conversation, self.PROMPT_FIELD)
        request = self.engine_request(prompt.tokens, constraint, logprobs)
        return dataclasses.replace(
            request,
            shared_tokens=prompter.shared_tokens(prompt) if request.user else 0,
            thinking=prompt.thinking,
            written=prompt.written,
            leading_space=prompter.leading_space and not prefill,
        )

    def is_agents(self, messages: list[Json], answer: GivenConstraint | None) -> bool:
        """Whether a request is an agent's: tools have run, or the model may choose a call or text.

        Tools that only give an answer its shape, as instructor's do, don't count.
        """
        if any(message["role"] == "tool" for message in messages):
            return True
        return answer is None and self.has_tools() and not self.offered().required

    def _split_prefill(self, messages: list[Json]) -> tuple[list[Json], str]:
        if not self.continue_final_message:
            return messages, ""
        *earlier, last = messages
        if last["role"] != "assistant" or last.get("tool_calls") or last.get("images") or not earlier:
            message = "To be continued, the last message must be an assistant's text, and follow another."
            raise ApiError(message, "continue_final_message")
        return earlier, last["content"]

    def _thinking_wish(self, default: bool | None, constraint: Constraint | None) -> ThinkingWish:
        """Reads from the request whether the model should think.

        The first switch given wins; an effort means yes.
        """
        options, effort = self.chat_template_kwargs, self.reasoning_effort
        switches = self.enable_thinking, options.get("enable_thinking"), options.get("thinking")
        implied = None if effort is None else effort != "none"
        enabled = next((switch for switch in switches if isinstance(switch, bool)), implied)
        if enabled is None and self.thinking_budget is not None:
            enabled = default or None
        elif enabled is None:
            # So small a limit was chosen for the answer, and half of it would hold no useful thought.
            is_short = self.token_limit is not None and self.token_limit < 2 * ANSWER_TOKENS
            enabled = False if is_short and needs_answer(constraint) else self.thinks_unasked(default)
        return ThinkingWish(enabled, None if effort == "none" else effort, self.thinking_budget)

    def thinks_unasked(self, default: bool | None) -> bool | None:
        return default

    def _schema_notes(self, schema: Constraint | None, messages: list[Json], beside_tools: bool) -> str:
        """Returns the prompt text that tells the model about the JSON schema, or about its descriptions."""
        if self.show_schema is False or not isinstance(schema, JsonSchema):
            return ""
        if beside_tools:
            return self._whole_schema(schema, "Call a tool if you need one. Give your final answer as")
        if self.show_schema:
            return self._whole_schema(schema)
        prompt = "\n".join(each["content"] for each in messages)
        return list_descriptions(missing_descriptions(schema.text, self._purpose, prompt))

    def _thinking_notes(self, constraint: Constraint | None) -> str:
        """Returns prompt text that describes the constraint, as no grammar guides a model's thinking."""
        match None if self.show_schema is False else constraint:
            case JsonSchema() as schema if not self.show_schema:
                return self._whole_schema(schema)
            case Choice(options):
                return f"Answer with exactly one of these, and nothing else: {as_json(options)}"
            case Regex(pattern):
                return f"Your whole answer must match this regular expression: {pattern}"
            case Ebnf(grammar) | Lark(grammar):
                return f"Your whole answer must follow this grammar:\n{grammar}"
        return ""

    def _whole_schema(self, schema: JsonSchema, lead: str = "Answer in") -> str:
        return f"{lead} JSON that follows this schema. {self._purpose}".strip() + f"\n{schema.text}"

    @property
    def _purpose(self) -> str:
        return "".join(given.purpose for given in self.formats().values())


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
