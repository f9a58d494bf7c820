"""What a generating route implements: its body to the engine's request, and updates to its reply."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from formwork.engine.events import Usage
from formwork.engine.request import Request
from formwork.grammar.vocabulary import Vocabulary
from formwork.server.api.options import GenerationBody
from formwork.server.api.store import Store
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.prompts.prompter import Prompter
from formwork.server.updates import Piece, Update

Body = TypeVar("Body", bound=GenerationBody)


@dataclass(frozen=True)
class Context:
    """What all requests share."""

    model_name: str
    prompter: Prompter
    vocabulary: Vocabulary
    store: Store


class Translator(ABC, Generic[Body]):
    """One request's translator. A streamed reply is `start`, any number of `update`s, and `end` or `fail`."""

    BODY: ClassVar[type[GenerationBody]]
    NAMED_EVENTS: ClassVar[bool] = False
    """Each event is sent under its `type`, and no [DONE] follows the last."""

    def __init__(self, body: Body, context: Context) -> None:
        self.body = body
        self.context = context
        self.answer = body.answer_constraint()
        self.created = int(time.time())
        self.recalled_bytes = 0
        """How much of the prompt comes from the store, and not from the body."""

    def spellings(self) -> dict[str, str]:
        return self.body.spellings(self.answer.field if self.answer else "response_format")

    @abstractmethod
    def request(self) -> Request: ...

    @abstractmethod
    def start(self) -> list[Json]: ...

    @abstractmethod
    def update(self, update: Update) -> list[Json]: ...

    @abstractmethod
    def end(self, usages: list[Usage]) -> list[Json]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> list[Json]: ...

    @abstractmethod
    def whole(self, choices: list[Update], usages: list[Usage]) -> Json:
        """The unstreamed reply, from each choice's updates folded into one."""


class ChoicesTranslator(Translator[Body]):
    """The envelope that Chat and Completions share: a list of choices, whole or in chunks."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: Body, context: Context) -> None:
        super().__init__(body, context)
        self._id = f"{self.ID_PREFIX}-{secrets.token_hex(12)}"

    @abstractmethod
    def choice(self, update: Update, streamed: bool) -> Json:
        """The members of a choice that are the route's own."""

    def start(self) -> list[Json]:
        return []

    def update(self, update: Update) -> list[Json]:
        if not (update.parts or update.pieces or update.finish):
            return []
        return [self.envelope(self.CHUNK_OBJECT, [self._full_choice(update, streamed=True)])]

    def end(self, usages: list[Usage]) -> list[Json]:
        if not self.body.stream_options.include_usage:
            return []
        return [self.envelope(self.CHUNK_OBJECT, []) | {"usage": _usage(usages)}]

    def fail(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def whole(self, choices: list[Update], usages: list[Usage]) -> Json:
        written = [self._full_choice(choice, streamed=False) for choice in choices]
        return self.envelope(self.WHOLE_OBJECT, written) | {"usage": _usage(usages)}

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        model = self.context.model_name
        return {"id": self._id, "object": kind, "created": self.created, "model": model, "choices": choices}

    def _full_choice(self, update: Update, streamed: bool) -> Json:
        choice = {"index": update.choice, **self.choice(update, streamed), "finish_reason": update.finish}
        if self.body.token_origins:
            choice["token_origins"] = token_origins(update.pieces)
        return choice


def token_origins(pieces: list[Piece]) -> list[Json]:
    return [{"text": each.text, "origin": each.token.origin, "channel": each.channel} for each in pieces]


def output_details(usages: list[Usage]) -> Json:
    counts = (
        "reasoning_tokens",
        "accepted_prediction_tokens",
        "rejected_prediction_tokens",
        "forced_tokens",
        "drafted_tokens",
        "forward_passes",
    )
    return {count: sum(getattr(usage, count) for usage in usages) for count in counts}


def _usage(usages: list[Usage]) -> Json:
    """The prompt counts once, however many choices share it."""
    prompt, completion = usages[0].prompt_tokens, sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": min(usage.cached_tokens for usage in usages)},
        "completion_tokens_details": output_details(usages),
    }
