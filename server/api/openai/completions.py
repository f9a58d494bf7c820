"""The route /v1/completions: its request body and its reply."""

import codecs
from collections import Counter
from dataclasses import replace
from itertools import accumulate
from typing import Annotated

from pydantic import Field

from formwork.engine.request import Request
from formwork.grammar.tools.parser import Content
from formwork.server import limits
from formwork.server.api.constraints import Index
from formwork.server.api.openai.choices import ChoicesTranslator
from formwork.server.api.openai.logprobs import token_logprob, token_logprobs
from formwork.server.api.options import GenerationBody, Unlimited
from formwork.server.api.translator import Context
from formwork.server.body import Items, Json
from formwork.server.errors import ApiError
from formwork.server.updates import Update

Prompt = str | Items[Index]


class CompletionBody(GenerationBody):
    PROMPT_FIELD = "prompt"

    prompt: Prompt | Items[str] | Items[Items[Index]] = Field(union_mode="left_to_right")
    """The prompt: text or token ids, or a list of either."""
    max_tokens: Annotated[Annotated[int, Field(ge=0, lt=2**63)] | None, Unlimited] = None
    """The most tokens to generate. 0 is allowed only with `echo`."""
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    echo: bool = False
    """Put the prompt before the reply, in `text` and in `logprobs`."""
    add_special_tokens: bool = True
    """Whether to add the tokenizer's special tokens around a prompt, such as a start token."""

    def prompts(self) -> list[Prompt]:
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return prompt if several else [prompt]  # type: ignore[return-value, list-item]


class CompletionTranslator(ChoicesTranslator[CompletionBody]):
    BODY = CompletionBody
    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, body: CompletionBody, context: Context) -> None:
        super().__init__(body, context)
        self._vocabulary = context.engine.vocabulary
        self._characters_written: Counter[int] = Counter()
        self._held: dict[int, Update] = {}

    def translate(self) -> list[Request]:
        body = self.body
        if (count := len(body.prompts()) * body.n) > limits.PROMPTS:
            raise ApiError(
                f"`prompt` and `n` make {count} choices, and the limit is {limits.PROMPTS}.", "prompt"
            )
        if body.token_limit == 0 and not body.echo:
            raise ApiError("`max_tokens` may be 0 only with `echo`.", "max_tokens")
        return [self._request(prompt) for prompt in body.prompts()]

    def update(self, update: Update) -> list[Json]:
        if not (self.body.echo and self.body.logprobs is not None):
            return super().update(update)
        # The prompt's logprobs go first, but come with the choice's end.
        self._held.setdefault(update.choice, Update(update.choice)).extend(update)
        return super().update(self._held.pop(update.choice)) if update.finish else []

    def choice(self, update: Update, streamed: bool) -> Json:
        text = "".join(part.text for part in update.parts if isinstance(part, Content))
        echoed = (
            self._prompt_text(update.choice)
            if self.body.echo and update.choice not in self._characters_written
            else ""
        )
        self._characters_written[update.choice] += len(echoed)
        return {
            "text": echoed + text,
            "logprobs": None if self.body.logprobs is None else self._logprobs(update),
        }

    def _request(self, prompt: Prompt) -> Request:
        body = self.body
        constraint = self.answer.constraint if self.answer else None
        if isinstance(prompt, str):
            tokens, source = self.context.prompter.encode(prompt, body.add_special_tokens), prompt
        elif max(prompt, default=0) >= self._vocabulary.size:
            raise ApiError(f"Token ids run from 0 to {self._vocabulary.size - 1} for this model.", "prompt")
        else:
            tokens, source = prompt, "".join(self._token_texts(prompt)) if constraint else ""
        request = replace(body.engine_request(tokens, constraint, body.logprobs), source=source)
        scored = body.echo and (body.logprobs is not None or body.token_limit == 0)
        return replace(request, score_from=1) if scored else request

    def _token_texts(self, tokens: list[int]) -> list[str]:
        """Returns the text that each token adds, in whole characters."""
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        return [decode(self._vocabulary.pieces[token]) for token in tokens]

    def _prompt_text(self, choice: int) -> str:
        index = choice // self.body.n
        given = self.body.prompts()[index]
        if isinstance(given, str) and self.body.truncate_prompt_tokens is None:
            return given
        return "".join(self._token_texts(self.submitted[index].prompt))

    def _logprobs(self, update: Update) -> Json:
        start = self._characters_written[update.choice]
        *offsets, end = accumulate((len(piece.text) for piece in update.pieces), initial=start)
        self._characters_written[update.choice] = end
        entries = token_logprobs(update.pieces, self._vocabulary)
        if self.body.echo and update.finished:
            prompt = self.submitted[update.choice // self.body.n].prompt
            first, *pieces = (self._vocabulary.pieces[token] for token in prompt)
            scored = zip(pieces, update.finished.prompt_logprobs, strict=True)
            # Scoring clients drop `max_tokens` entries from the end, so a stop token needs one too.
            unlisted = update.finished.usage.completion_tokens - len(entries)
            entries = [
                {"token": first.decode(errors="backslashreplace")},
                *(token_logprob(piece, logprobs, self._vocabulary) for piece, logprobs in scored),
                *entries,
                *[{"token": ""}] * unlisted,
            ]
            # From the prompt's end, since the tokenizer may have put a token before its text.
            behind = accumulate(len(text) for text in reversed(self._token_texts(prompt)))
            offsets = [*reversed([max(start - length, 0) for length in behind]), *offsets, *[end] * unlisted]
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry.get("logprob") for entry in entries],
            "top_logprobs": [_alternatives(entry) for entry in entries],
            "text_offset": offsets,
        }


def _alternatives(entry: Json) -> Json | None:
    if "top_logprobs" not in entry:
        return None
    # Reversed, so that of two tokens with one text the likelier stays.
    best = {top["token"]: top["logprob"] for top in reversed(entry["top_logprobs"])}
    return dict(sorted(best.items(), key=lambda pair: -pair[1]))
