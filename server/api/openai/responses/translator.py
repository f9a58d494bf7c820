"""One request to /v1/responses: its history from the store, its event stream, and what is kept of it."""

import itertools

from formwork.engine.events import Usage
from formwork.engine.request import Request
from formwork.server import limits
from formwork.server.api.openai.responses.body import STORED_ITEMS, Item, Reference, ResponseBody, as_messages
from formwork.server.api.openai.responses.output import Output
from formwork.server.api.translator import Context, Translator, output_details, token_origins
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.updates import Piece, Update


class ResponseTranslator(Translator[ResponseBody]):
    BODY = ResponseBody
    NAMED_EVENTS = True

    def __init__(self, body: ResponseBody, context: Context) -> None:
        super().__init__(body, context)
        self._id = context.store.new_id("resp")
        self._output = Output(context.store.new_id)
        self._sequence = itertools.count()
        self._pieces: list[Piece] = []
        self._status = "in_progress"
        self._history: list[Item] = []
        self._sources: list[Item | bytes] = []
        if body.previous_response_id:
            self._recall(body.previous_response_id, "previous_response_id")
        for index, item in enumerate(body.input):
            if isinstance(item, Reference):
                self._recall(item.id, f"input[{index}].id")
            else:
                self._sources.append(item)

    def request(self) -> Request:
        for source in self._sources:
            self._history += STORED_ITEMS.validate_json(source) if isinstance(source, bytes) else [source]
        messages = as_messages(self._history)
        if self.body.instructions:
            messages.insert(0, {"role": "system", "content": self.body.instructions})
        if not messages:
            raise ApiError("`input` must hold at least one message.", "input")
        return self.body.conversation_request(messages, self.answer, self.context.prompter)

    def start(self) -> list[Json]:
        response = self._response()
        return self._numbered(
            [{"type": f"response.{s}", "response": response} for s in ("created", "in_progress")]
        )

    def update(self, update: Update) -> list[Json]:
        self._pieces += update.pieces
        events = [event for part in update.parts for event in self._output.add(part)]
        if update.finish:
            self._status = "incomplete" if update.finish == "length" else "completed"
            events += self._output.finish(self._status)
        return self._numbered(events)

    def end(self, usages: list[Usage]) -> list[Json]:
        if self.body.store:
            self._remember()
        response = self._response() | {"usage": _usage(usages[0])}
        if self.body.token_origins:
            response["token_origins"] = token_origins(self._pieces)
        return self._numbered([{"type": f"response.{self._status}", "response": response}])

    def fail(self, error: ApiError) -> list[Json]:
        """The SDKs raise on an event that has an `error` member, and other clients read its flat copy."""
        self._status = "failed"
        problem = error.body()["error"]
        response = self._response() | {"error": {"code": error.code, "message": str(error)}}
        failed = {"type": "response.failed", "response": response}
        return self._numbered([{**problem, "type": "error", "error": problem}, failed])

    def whole(self, choices: list[Update], usages: list[Usage]) -> Json:
        self.update(choices[0])
        return self.end(usages)[-1]["response"]

    def _recall(self, key: str, field: str) -> None:
        self._sources.append(stored := self.context.store.get(key, field))
        self.recalled_bytes += len(stored)
        if self.recalled_bytes > limits.BODY_BYTES:
            raise ApiError(f"The stored items come to more than {limits.BODY_BYTES} bytes.", field)

    def _remember(self) -> None:
        store = self.context.store
        for item in self._output.items:
            store.put(item["id"], [item])
        store.put(self._id, [item.model_dump() for item in self._history] + self._output.items)

    def _numbered(self, events: list[Json]) -> list[Json]:
        for event in events:
            event["sequence_number"] = next(self._sequence)
        return events

    def _response(self) -> Json:
        body = self.body
        choice = body.tool_choice
        text_format = (
            body.text.format.model_dump(by_alias=True, exclude_unset=True) if body.text.format else None
        )
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "model": self.context.model_name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(self._output.items),
            "usage": None,
            "instructions": body.instructions or None,
            "max_output_tokens": getattr(body, body.limit_field),
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": body.previous_response_id,
            "store": body.store,
            "temperature": body.temperature,
            "text": {"format": text_format or {"type": "text"}},
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", **choice.model_dump()},
            "tools": [{"type": "function", "strict": True, **tool.model_dump()} for tool in body.tools],
            "top_p": body.top_p,
            "truncation": "disabled",
        }


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": output_details([usage]),
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
