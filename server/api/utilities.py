"""The routes that generate nothing: /v1/grammar/check and the tokenizer's."""

from typing import TYPE_CHECKING

from pydantic import Field, field_validator

from formwork.grammar.constraints import Constraint
from formwork.server import limits
from formwork.server.api.constraints import ConstrainedBody, Index
from formwork.server.api.conversation import tool_calls
from formwork.server.api.openai.chat import Message
from formwork.server.api.tools import ToolFields
from formwork.server.body import Items, Json, Wire
from formwork.server.errors import ApiError
from formwork.server.prompts.prompter import Prompter

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront


class CheckBody(ConstrainedBody, ToolFields):
    texts: Items[str] = Field([], max_length=limits.CHECKED_TEXTS)
    """The texts to check against the constraint. With `tools`, write a call as the model would."""
    source: str | None = Field(None, max_length=limits.CHECKED_CHARACTERS)
    """The source text that quotes must come from. Without it, a quote is judged as any other string."""

    @field_validator("texts")
    @classmethod
    def _check_total_length(cls, texts: list[str]) -> list[str]:
        if sum(map(len, texts)) > limits.CHECKED_CHARACTERS:
            raise ValueError(f"together they may have {limits.CHECKED_CHARACTERS} characters at most")
        return texts

    def subject(self, prompter: Prompter) -> tuple[str, Constraint]:
        """Returns the request's field that holds the constraint to check, and that constraint."""
        answer = self.answer_constraint()
        if (offer := self.offered()).tools:
            return "tools", tool_calls(offer, answer, self.structured_outputs, prompter)
        if answer is None:
            message = "Give a constraint as `response_format`, `structured_outputs` or `tools`."
            raise ApiError(message, "response_format")
        return answer


class TokenizeBody(Wire):
    prompt: str | None = Field(None, max_length=limits.TOKENIZED_CHARACTERS)
    messages: Items[Message] | None = None
    """A conversation to tokenize in place of `prompt`. The body is then read as a Chat request."""
    add_special_tokens: bool = True
    """Whether to add the tokenizer's special tokens around `prompt`, such as a start token."""
    return_token_strs: bool = False

    def encode(self, engine: "EngineFront") -> list[int]:
        if self.prompt is None:
            raise ApiError("Give `prompt` or `messages`.", "prompt")
        return engine.tokenizer.encode(self.prompt, add_special_tokens=self.add_special_tokens)

    def reply(self, tokens: list[int], engine: "EngineFront") -> Json:
        reply = {"tokens": tokens, "count": len(tokens), "max_model_len": engine.max_length}
        if self.return_token_strs:
            reply["token_strs"] = engine.tokenizer.convert_ids_to_tokens(tokens)
        return reply


class DetokenizeBody(Wire):
    tokens: Items[Index] = Field(max_length=limits.TOKENIZED_CHARACTERS)

    def reply(self, engine: "EngineFront") -> Json:
        vocabulary = engine.vocabulary
        if (highest := max(self.tokens, default=0)) >= vocabulary.size:
            raise ApiError(
                f"`tokens` holds {highest}, but the vocabulary has {vocabulary.size} ids.", "tokens"
            )
        return {"prompt": vocabulary.tokenizer.decode_batch([self.tokens], skip_special_tokens=False)[0]}


def tokenizer_info(engine: "EngineFront") -> Json:
    """Describes the tokenizer for lm-evaluation-harness, which then needs no copy of it."""
    names = ("bos_token", "eos_token", "pad_token", "chat_template")
    return {name: getattr(engine.tokenizer, name) for name in names}
