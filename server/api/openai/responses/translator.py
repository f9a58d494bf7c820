"""One request to /v1/responses: its history from the store, its event stream, and what is kept of it."""

import itertools

from pydantic_core import to_json

from formwork.engine.errors import PromptTooLong
from formwork.engine.events import Usage
from formwork.engine.request import Request
from formwork.server import limits
from formwork.server.api.openai.responses.body import (
    STORED_ITEMS,
    Item,
    MessageItem,
    Reference,
    ResponseBody,
    as_messages,
)
from formwork.server.api.openai.responses.output import Output
from formwork.server.api.openai.responses.stored import ONLY_RECENT
from formwork.server.api.openai.responses.truncation import fitting_messages
from formwork.server.api.store import Stored
from formwork.server.api.tool_types import HostedTool
from formwork.server.api.tools import AllowedTools, ToolReference
from formwork.server.api.translator import Context, Translator, last_index, output_details
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.updates import Update


class ResponseTranslator(Translator[ResponseBody]):
    BODY = ResponseBody
    NAMED_EVENTS = True
    # Set by `conversation`, since the history may declare tools.
    _output: Output
    _settings: Json

    def __init__(self, body: ResponseBody, context: Context) -> None:
        super().__init__(body, context)
        self._id = context.store.new_id("resp")
        self._sequence = itertools.count()
        self._whole = Update(0)
        self._status = "in_progress"
        self._history: list[Item] = []
        self._sources: list[Item | bytes] = []
        if body.previous_response_id:
            self._recall(body.previous_response_id, "previous_response_id", "previous_response_not_found")
        for index, item in enumerate(body.input):
            if isinstance(item, Reference):
                self._recall(item.id, f"input[{index}].id", "not_stored")
            else:
                self._sources.append(item)

    def conversation(self) -> list[Json]:
        for source in self._sources:
            self._history += STORED_ITEMS.validate_json(source) if isinstance(source, bytes) else [source]
        self.body.take_settings(self._history)
        self._settings = _echoed_settings(self.body)
        vocabulary = self.context.engine.vocabulary
        self._output = Output(self.context.store.new_id, self.body.declared_tools(), vocabulary)
        messages = as_messages(self._history)
        if self.body.instructions:
            messages.insert(0, {"role": "system", "content": self.body.instructions})
        if not messages:
            raise ApiError("`input` must hold at least one message.", "input")
        return messages

    def translate(self) -> list[Request]:
        messages = self.messages
        kept = fitting_messages(messages, self._fits) if self.body.truncation == "auto" else messages
        if len(kept) < len(messages):
            self._settings["dropped_messages"] = len(messages) - len(kept)
        return [self.render(kept, self.body.alternatives)]

    def source_message(self) -> int | None:
        return last_index(isinstance(item, MessageItem) and item.role == "user" for item in self.body.input)

    def start(self) -> list[Json]:
        response = self._response()
        return self._numbered(
            [{"type": f"response.{s}", "response": response} for s in ("created", "in_progress")]
        )

    def update(self, update: Update) -> list[Json]:
        self._whole.extend(update)
        events = self._output.add(update)
        if update.finish:
            self._status = "incomplete" if update.finish == "length" else "completed"
            events += self._output.finish(self._status)
        return self._numbered(events)

    def end(self, usages: list[Usage]) -> list[Json]:
        response = self._response() | {"usage": _usage(usages[0])} | self.annotations(self._whole)
        if self.body.store:
            self._remember(response)
        return self._numbered([{"type": f"response.{self._status}", "response": response}])

    def fail(self, error: ApiError) -> list[Json]:
        """Returns the events that end a failed stream.

        The SDKs raise on an event that has an `error` member, and other clients read its flat copy.
        """
        self._status = "failed"
        problem = error.body()["error"]
        # A response's own error has a closed set of codes.
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response() | {"error": {"code": code, "message": str(error)}}
        failed = {"type": "response.failed", "response": response}
        return self._numbered([{**problem, "type": "error", "error": problem}, failed])

    def whole(self, choices: list[Update], usages: list[Usage]) -> Json:
        self.update(choices[0])
        return self.end(usages)[-1]["response"]

    def _fits(self, messages: list[Json]) -> bool:
        try:
            return len(self.render(messages).prompt) <= self.prompt_room()
        except PromptTooLong:
            return False

    def _recall(self, key: str, field: str, code: str) -> None:
        if (stored := self.context.store.get(key)) is None:
            advice = "Send the whole conversation instead; in the AI SDK, set `store: false`."
            raise ApiError(f"`{field}`: `{key[:100]}` is not found. {ONLY_RECENT} {advice}", field, code=code)
        self._sources.append(stored.items)
        self.recalled_bytes += len(stored.items)
        if self.recalled_bytes > limits.BODY_BYTES:
            raise ApiError(f"The stored items come to more than {limits.BODY_BYTES} bytes.", field)

    def _remember(self, response: Json) -> None:
        store = self.context.store
        for item in self._output.items:
            store.put(item["id"], Stored(to_json([item])))
        store.put(self._id, Stored(to_json([*self._history, *self._output.items]), to_json(response)))

    def _numbered(self, events: list[Json]) -> list[Json]:
        for event in events:
            event["sequence_number"] = next(self._sequence)
        return events

    def _response(self) -> Json:
        sampling = self.submitted[0].sampling
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(self._output.items),
            "usage": None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **self._settings,
        }


def _echoed_settings(body: ResponseBody) -> Json:
    """Returns the fields of a Responses reply that echo the request's settings."""
    plain = {"parallel_tool_calls", "previous_response_id", "store", "top_logprobs", "truncation"}
    choice = body.tool_choice
    given_format = (
        body.text.format.model_dump(by_alias=True, exclude_unset=True) if body.text.format else None
    )
    settings = body.model_dump(include=plain) | {
        "instructions": body.instructions or None,
        "max_output_tokens": body.token_limit,
        "metadata": body.metadata,
        "text": {"format": given_format or {"type": "text"}},
        "tool_choice": choice if isinstance(choice, str) else _choice(choice),
        "tools": [tool.model_dump() for tool in body.tools if not isinstance(tool, HostedTool)],
    }
    if hosted := body.hosted_tools():
        settings["omitted_tools"] = hosted
    return settings


def _choice(choice: AllowedTools | ToolReference) -> Json:
    if isinstance(choice, AllowedTools):
        return {"type": choice.type, "mode": choice.mode, "tools": [_choice(tool) for tool in choice.tools]}
    return {"type": choice.type} | choice.model_dump(exclude_defaults=True)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": output_details([usage]),
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
