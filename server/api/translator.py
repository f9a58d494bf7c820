"""The interface of a generating route, which turns a body into engine requests and updates into a reply."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from formwork.engine.events import Usage
from formwork.engine.request import Request
from formwork.grammar.constraints import JsonSchema
from formwork.server.api.conversation import ConversationBody
from formwork.server.api.files import Readings, Source, files_of, require_readable, unread, with_files_shown
from formwork.server.api.options import GenerationBody
from formwork.server.api.store import Store
from formwork.server.api.unseen import without_unseen_images
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.evidence.reasons import reason_for
from formwork.server.media import require_vision
from formwork.server.media.files import InlineFile
from formwork.server.prompts.billing import without_billing_header
from formwork.server.prompts.prompter import Prompter
from formwork.server.tuned.adapter import TunedAdapter, TunedTask, prompt_tokens
from formwork.server.updates import Update

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront

Body = TypeVar("Body", bound=GenerationBody)


@dataclass(frozen=True)
class Context:
    """The server state that request translators share.

    They run on any thread, so they read only constants.
    """

    model_name: str
    engine: "EngineFront"
    prompter: Prompter
    store: Store
    thinking: bool | None = None
    """Whether the model thinks where a request doesn't say. None leaves that to the model."""
    tuned: Mapping[str, TunedAdapter] = field(default_factory=dict)

    def adapter(self, model: str) -> int | None:
        names = list(self.engine.options.adapters)
        return names.index(model) if model in names else None

    def served_as(self, model: str) -> str:
        """Returns the name of the model or adapter that serves a request for `model`."""
        return self.model_name if self.adapter(model) is None else model


class Translator(ABC, Generic[Body]):
    """Converts one request between a route's wire format and the engine's.

    A streamed reply is `start`, any number of `update`s, and `end` or `fail`.
    """

    BODY: ClassVar[type[GenerationBody]]
    NAMED_EVENTS: ClassVar[bool] = False
    """Whether the route's stream names each event by its `type`, and ends without [DONE]."""

    def __init__(self, body: Body, context: Context) -> None:
        self.body = body
        self.context = context
        self.model_name = context.served_as(body.model)
        self.answer = body.answer_constraint()
        self.created = int(time.time())
        self.recalled_bytes = 0
        """How many bytes of the prompt come from stored responses, as by `previous_response_id`."""
        self.messages: list[Json] = []
        """The request's conversation as Chat Completions messages. `files` sets it."""
        self.readings: Readings = {}
        """The content read from the request's files. The caller sets it between `files` and `requests`."""
        self.source = Source([], {})
        self.image_urls: list[str] = []
        """The URLs of the images in the conversation that was last rendered, in order."""
        self._omitted_images = 0
        self.submitted: list[Request] = []
        """The requests that were submitted to the engine. They are set before the reply starts."""
        self.evidence: dict[int, list[Json]] = {}
        """The evidence items of each choice, by its index. They are set before the choice's last update."""
        self.tuned: TunedTask | None = None
        """The state of a request that a tuned adapter answers with its own prompt. None for any other."""

    def source_message(self) -> int | None:
        """The index of the request's message that quotes and evidence spans refer to."""
        return None

    def field_names(self) -> dict[str, str]:
        body = self.body
        answer_field = self.answer.field if self.answer else "response_format"
        may_call = isinstance(body, ConversationBody) and body.has_tools() and body.tool_choice != "none"
        return body.field_names() | {"constraint": "tools" if may_call else answer_field}

    def conversation(self) -> list[Json]:
        """Returns the request's conversation as Chat messages, or none on a route without messages."""
        return []

    def files(self) -> list[InlineFile]:
        """Returns the request's files, which must be read before its prompt can be written."""
        self.messages = self.conversation()
        return files_of(self.messages)

    def requests(self) -> list[Request]:
        """Returns the engine requests for this API request, one for each prompt."""
        defaults = self.context.engine.generation_config
        if self.body.model in self.context.tuned:
            defaults = {}
        unset = {name: value for name, value in defaults.items() if name not in self.body.model_fields_set}
        return [
            replace(
                self._truncated(request),
                sampling=replace(request.sampling, **unset),
                adapter=self.context.adapter(self.body.model),
            )
            for request in self.translate()
        ]

    def render(self, messages: list[Json], logprobs: int | None = None) -> Request:
        """Builds the engine's request for a conversation in Chat's shape."""
        body = self.body
        assert isinstance(body, ConversationBody)
        self.source = Source(messages, self.readings)
        messages = [with_files_shown(message, self.readings) for message in messages]
        messages = without_billing_header(messages) or messages
        if body.is_agents(messages, self.answer):
            has_vision = self.context.engine.vision is not None
            messages, self._omitted_images = without_unseen_images(messages, has_vision)
        else:
            require_readable(self.readings, body.PROMPT_FIELD)
        self.image_urls = [image["url"] for message in messages for image in message.get("images", ())]
        if self.image_urls:
            require_vision(self.context.engine.vision, body.PROMPT_FIELD)
        request = self._tuned_request(messages, logprobs) or body.conversation_request(
            messages, self.answer, self.context.prompter, self.context.thinking, logprobs
        )
        return replace(request, source=self.source.text)

    def annotations(self, update: Update) -> Json:
        """Returns the members that Formwork adds to a choice or a chunk, beyond those of its wire format."""
        members: Json = {}
        if self.body.token_origins:
            members["token_origins"] = [
                {"text": text, "origin": token.origin, "channel": channel}
                for token, channel, text in update.pieces
            ]
        if update.finished and update.finished.interventions:
            members["interventions"] = [
                asdict(each) | {"reason": reason_for(each)} for each in update.finished.interventions
            ]
        if update.finished and self._omitted_images:
            members["omitted_images"] = self._omitted_images
        if update.finished and (files := unread(self.readings)):
            members["unread_files"] = files
        if update.finished and update.choice in self.evidence:
            members["evidence"] = self.evidence[update.choice]
        return members

    @abstractmethod
    def translate(self) -> list[Request]:
        """Converts the route's body to engine requests. `requests` then adds the defaults and the adapter."""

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
        """Builds the unstreamed reply. Each of `choices` has the whole output of one choice."""

    def _tuned_request(self, messages: list[Json], logprobs: int | None) -> Request | None:
        body, adapter, answer = self.body, self.context.tuned.get(self.body.model), self.answer
        assert isinstance(body, ConversationBody)
        if not (adapter and answer and isinstance(answer.constraint, JsonSchema)) or body.has_tools():
            return None
        self.tuned = task = adapter.task(messages, answer.constraint, answer.field)
        if task is None:
            return None
        prompter = self.context.prompter
        prompt = prompt_tokens(prompter, adapter.manifest.prompt, task.text, body.PROMPT_FIELD)
        request = replace(
            body.engine_request(prompt, task.constraint, logprobs), leading_space=prompter.leading_space
        )
        return task.adjusted(
            request, "temperature" in body.model_fields_set, bool(body.truncate_prompt_tokens)
        )

    def _truncated(self, request: Request) -> Request:
        kept = self.body.truncate_prompt_tokens
        if kept is None:
            return request
        if self.image_urls:
            raise ApiError(
                "`truncate_prompt_tokens` can't be combined with images.", "truncate_prompt_tokens"
            )
        prompt = request.prompt[-(self.prompt_room() if kept == -1 else kept) :]
        dropped = len(request.prompt) - len(prompt)
        return replace(request, prompt=prompt, shared_tokens=max(0, request.shared_tokens - dropped))

    def prompt_room(self) -> int:
        """Returns the most tokens that a prompt may keep when it is truncated. The reply gets up to half."""
        length, limit = self.context.engine.max_length, self.body.token_limit
        return length - max(1, min(length // 8 if limit is None else limit, length // 2))


def last_index(flags: Iterable[bool]) -> int | None:
    return max((index for index, flag in enumerate(flags) if flag), default=None)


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
