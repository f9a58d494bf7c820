"""Builds the output items of a Responses reply, and their streaming events."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic_core import from_json

from formwork.grammar.tools.parser import CallStart, Content
from formwork.grammar.vocabulary import Vocabulary
from formwork.server.api.openai.logprobs import token_logprobs
from formwork.server.api.tool_types import CUSTOM_INPUT, OfferedTool
from formwork.server.body import Json
from formwork.server.updates import Part, Piece, Reasoning, Update

# For each type of item, the name in its `.delta` and `.done` events.
_STREAMS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
# For each type of call, the member that holds its text.
_CALL_TEXT = {"function_call": "arguments", "custom_tool_call": "input"}


@dataclass
class _OpenItem:
    item: Json
    """The Responses output item as its `output_item.added` event gave it, without its text."""
    place: Json
    text: str = ""
    logprobs: list[Json] = field(default_factory=list)
    arguments: str = ""
    """The JSON arguments that the model has written for a custom tool, which wrap the tool's input text."""

    @property
    def type(self) -> str:
        return self.item["type"]

    def part(self) -> Json:
        extra = {"annotations": [], "logprobs": list(self.logprobs)} if self.type == "message" else {}
        return {"type": _STREAMS[self.type], "text": self.text, **extra}

    def text_event(self, step: str, logprobs: list[Json], **members: str) -> Json:
        extra = {"logprobs": logprobs} if self.type == "message" else {}
        return {"type": f"response.{_STREAMS[self.type]}.{step}", **self.place, **members, **extra}

    def new_input(self, arguments: str) -> str:
        """Takes more of a custom tool's JSON arguments, and returns what they add to its input."""
        self.arguments += arguments
        with suppress(ValueError):
            members = from_json(self.arguments, allow_partial="trailing-strings")
            return members.get(CUSTOM_INPUT, "")[len(self.text) :]
        return ""


class Output:
    def __init__(
        self, new_id: Callable[[str], str], tools: Iterable[OfferedTool], vocabulary: Vocabulary
    ) -> None:
        self.items: list[Json] = []
        """The finished output items of a Responses reply."""
        self._new_id = new_id
        self._tools = {tool.name: tool for tool in tools}
        self._vocabulary = vocabulary
        self._open: _OpenItem | None = None
        self._pieces: deque[Piece] = deque()
        """The answer's tokens whose text has not been streamed yet."""
        self._unmatched = 0
        """How many characters of the answer were streamed before their tokens' logprobs arrived."""

    def add(self, update: Update) -> list[Json]:
        self._pieces.extend(piece for piece in update.pieces if piece.channel == "content")
        return [event for part in update.parts for event in self._add(part)]

    def finish(self, status: str) -> list[Json]:
        """Ends a Responses reply's output, and returns the last streaming events.

        A completed response has a message, even an empty one.
        """
        unanswered = status == "completed" and (self._open is None or self._open.type == "reasoning")
        return (self._add(Content("")) if unanswered else []) + self._close(status)

    def _add(self, part: Part) -> list[Json]:
        if isinstance(part, CallStart):
            return self._begin_call(self._tools[part.name])
        events = []
        open_type = self._open.type if self._open else None
        if isinstance(part, Reasoning) and open_type != "reasoning":
            events = self._begin("reasoning", "rs", {"summary": [], "content": []})
        elif isinstance(part, Content) and open_type != "message":
            events = self._begin("message", "msg", {"role": "assistant", "content": []})
        opened = self._open
        assert opened
        text = part.text
        if opened.type == "custom_tool_call" and not (text := opened.new_input(text)):
            return []
        logprobs = self._logprobs(text) if isinstance(part, Content) else []
        opened.text += text
        opened.logprobs += logprobs
        return [*events, opened.text_event("delta", logprobs, delta=text)]

    def _logprobs(self, text: str) -> list[Json]:
        """Returns the logprobs of the tokens that wrote `text`, and never those of a tool call after it."""
        self._unmatched += len(text)
        taken = []
        while self._pieces and self._unmatched > 0:
            taken.append(self._pieces.popleft())
            self._unmatched -= len(taken[-1].text)
        return token_logprobs(taken, self._vocabulary)

    def _begin_call(self, tool: OfferedTool) -> list[Json]:
        kind, id_prefix = ("custom_tool_call", "ctc") if tool.custom else ("function_call", "fc")
        call = {"call_id": self._new_id("call"), "name": tool.declared_name, _CALL_TEXT[kind]: ""}
        return self._begin(kind, id_prefix, call | ({"namespace": tool.namespace} if tool.namespace else {}))

    def _begin(self, kind: str, id_prefix: str, members: Json) -> list[Json]:
        events = self._close("completed")
        item = {"id": self._new_id(id_prefix), "type": kind, "status": "in_progress", **members}
        index = len(self.items)
        self._open = opened = _OpenItem(item, {"item_id": item["id"], "output_index": index})
        events.append({"type": "response.output_item.added", "output_index": index, "item": item})
        if kind not in _CALL_TEXT:
            opened.place["content_index"] = 0
            events.append({"type": "response.content_part.added", **opened.place, "part": opened.part()})
        return events

    def _close(self, status: str) -> list[Json]:
        opened, self._open = self._open, None
        if opened is None:
            return []
        if member := _CALL_TEXT.get(opened.type):
            item = opened.item | {"status": status, member: opened.text}
            events = [opened.text_event("done", [], name=item["name"], **{member: opened.text})]
        else:
            item = opened.item | {"status": status, "content": [opened.part()]}
            part_done = {"type": "response.content_part.done", **opened.place, "part": opened.part()}
            events = [opened.text_event("done", opened.logprobs, text=opened.text), part_done]
        events.append({"type": "response.output_item.done", "output_index": len(self.items), "item": item})
        self.items.append(item)
        return events
