"""/v1/completions"""

from collections import Counter
from typing import Any

from pydantic import Field, field_validator

from formwork.engine.request import Request
from formwork.grammar.tools.parser import Content
from formwork.server import limits
from formwork.server.api.constraints import Index
from formwork.server.api.openai.logprobs import token_logprobs
from formwork.server.api.options import GenerationBody
from formwork.server.api.translator import ChoicesTranslator, Context
from formwork.server.body import Items, Json
from formwork.server.updates import Update


class CompletionBody(GenerationBody):
    PROMPT_FIELD = "prompt"

    prompt: str | Items[Index]
    """Text or token ids."""
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _unwrap_batch(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise ValueError("a list of prompts is not supported. Send a request for each, at the same time")
        return prompt[0]


class CompletionTranslator(ChoicesTranslator[CompletionBody]):
    BODY = CompletionBody
    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, body: CompletionBody, context: Context) -> None:
        super().__init__(body, context)
        self._characters_written: Counter[int] = Counter()

    def request(self) -> Request:
        prompt = self.body.prompt
        tokens = self.context.prompter.encode(prompt) if isinstance(prompt, str) else prompt
        constraint = self.answer.constraint if self.answer else None
        return self.body.engine_request(tokens, constraint, self.body.logprobs)

    def choice(self, update: Update, streamed: bool) -> Json:
        text = "".join(part.text for part in update.parts if isinstance(part, Content))
        return {"text": text, "logprobs": None if self.body.logprobs is None else self._logprobs(update)}

    def _logprobs(self, update: Update) -> Json:
        offsets = []
        for piece in update.pieces:
            offsets.append(self._characters_written[update.choice])
            self._characters_written[update.choice] += len(piece.text)
        entries = token_logprobs(update.pieces, self.context.vocabulary)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in entries
            ],
            "text_offset": offsets,
        }
