"""The bodies of the routes that generate nothing: /v1/grammar/check, /tokenize and /detokenize."""

from typing import TYPE_CHECKING

from pydantic import Field, field_validator

from formwork.server import limits
from formwork.server.api.constraints import ConstrainedBody, GivenConstraint, Index
from formwork.server.body import Items, Json, Wire
from formwork.server.errors import ApiError

if TYPE_CHECKING:
    from formwork.engine.engine import Engine


class CheckBody(ConstrainedBody):
    texts: Items[str] = Field([], max_length=limits.CHECKED_TEXTS)

    @field_validator("texts")
    @classmethod
    def _check_total_length(cls, texts: list[str]) -> list[str]:
        if sum(map(len, texts)) > limits.CHECKED_CHARACTERS:
            raise ValueError(f"together they may have {limits.CHECKED_CHARACTERS} characters at most")
        return texts

    def subject(self) -> GivenConstraint:
        if spelled := self.answer_constraint():
            return spelled
        raise ApiError("Give a constraint as `response_format` or `structured_outputs`.", "response_format")


class TokenizeBody(Wire):
    prompt: str = Field(max_length=limits.TOKENIZED_CHARACTERS)
    add_special_tokens: bool = True
    """Add what the tokenizer puts around a prompt, such as a start token."""

    def reply(self, engine: "Engine") -> Json:
        tokens = engine.tokenizer.encode(self.prompt, add_special_tokens=self.add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": engine.max_length}


class DetokenizeBody(Wire):
    tokens: Items[Index] = Field(max_length=limits.TOKENIZED_CHARACTERS)

    def reply(self, engine: "Engine") -> Json:
        vocabulary = engine.vocabulary
        if (highest := max(self.tokens, default=0)) >= vocabulary.size:
            raise ApiError(
                f"`tokens` holds {highest}, but the vocabulary has {vocabulary.size} ids.", "tokens"
            )
        return {"prompt": vocabulary.tokenizer.decode_batch([self.tokens], skip_special_tokens=False)[0]}
