"""The envelope that Chat and Completions share: a list of choices, whole or in chunks."""

import secrets
from abc import abstractmethod
from typing import ClassVar

from formwork.engine.events import Usage
from formwork.server.api.translator import Body, Context, Translator, output_details
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.updates import Update


class ChoicesTranslator(Translator[Body]):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: Body, context: Context) -> None:
        super().__init__(body, context)
        self._id = f"{self.ID_PREFIX}-{secrets.token_hex(12)}"

    @abstractmethod
    def choice(self, update: Update, streamed: bool) -> Json:
        """Returns the route's own fields of a choice in a reply, such as `message`, `delta` or `text`."""

    def start(self) -> list[Json]:
        return []

    def update(self, update: Update) -> list[Json]:
        if not (update.parts or update.pieces or update.finish):
            return []
        return [self.envelope(self.CHUNK_OBJECT, [self._full_choice(update, streamed=True)])]

    def end(self, usages: list[Usage]) -> list[Json]:
        if not self.body.stream_options.include_usage:
            return []
        return [self.envelope(self.CHUNK_OBJECT, []) | {"usage": self._usage(usages)}]

    def fail(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def whole(self, choices: list[Update], usages: list[Usage]) -> Json:
        written = [self._full_choice(choice, streamed=False) for choice in choices]
        return self.envelope(self.WHOLE_OBJECT, written) | {"usage": self._usage(usages)}

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self.created,
            "model": self.model_name,
            "choices": choices,
        }

    def _full_choice(self, update: Update, streamed: bool) -> Json:
        choice = {"index": update.choice, **self.choice(update, streamed), "finish_reason": update.finish}
        return choice | self.annotations(update)

    def _usage(self, usages: list[Usage]) -> Json:
        """Sums token usage over a reply's choices. A prompt counts once, however many choices share it."""
        by_prompt = [usages[first : first + self.body.n] for first in range(0, len(usages), self.body.n)]
        prompt = sum(choices[0].prompt_tokens for choices in by_prompt)
        cached = sum(min(usage.cached_tokens for usage in choices) for choices in by_prompt)
        completion = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": output_details(usages),
        }
