"""Builds a response's output items, and the events that announce each step."""

from collections.abc import Callable
from dataclasses import dataclass, field

from formwork.grammar.tools.parser import CallStart, Content
from formwork.server.body import Json
from formwork.server.updates import Part, Reasoning

# For each type of item, the name in its `.delta` and `.done` events.
_STREAMS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
}


@dataclass
class _OpenItem:
    item: Json
    """As it was announced: without its text."""
    place: Json
    texts: list[str] = field(default_factory=list)

    @property
    def type(self) -> str:
        return self.item["type"]

    def part(self, text: str) -> Json:
        extra: Json = {"annotations": [], "logprobs": []} if self.type == "message" else {}
        return {"type": _STREAMS[self.type], "text": text, **extra}

    def text_event(self, step: str, **members: str) -> Json:
        extra: Json = {"logprobs": []} if self.type == "message" else {}
        return {"type": f"response.{_STREAMS[self.type]}.{step}", **self.place, **members, **extra}


class Output:
    def __init__(self, new_id: Callable[[str], str]) -> None:
        self.items: list[Json] = []
        """The finished ones."""
        self._new_id = new_id
        self._open: _OpenItem | None = None

    def add(self, part: Part) -> list[Json]:
        if isinstance(part, CallStart):
            call = {"call_id": self._new_id("call"), "name": part.name, "arguments": ""}
            return self._begin("function_call", "fc", call)
        events = []
        open_type = self._open.type if self._open else None
        if isinstance(part, Reasoning) and open_type != "reasoning":
            events = self._begin("reasoning", "rs", {"summary": [], "content": []})
        elif isinstance(part, Content) and open_type != "message":
            events = self._begin("message", "msg", {"role": "assistant", "content": []})
        assert self._open
        self._open.texts.append(part.text)
        return [*events, self._open.text_event("delta", delta=part.text)]

    def finish(self, status: str) -> list[Json]:
        """A completed response holds an answer, even if it is empty."""
        unanswered = status == "completed" and (self._open is None or self._open.type == "reasoning")
        return (self.add(Content("")) if unanswered else []) + self._close(status)

    def _begin(self, kind: str, id_prefix: str, members: Json) -> list[Json]:
        events = self._close("completed")
        item = {"id": self._new_id(id_prefix), "type": kind, "status": "in_progress", **members}
        index = len(self.items)
        self._open = opened = _OpenItem(item, {"item_id": item["id"], "output_index": index})
        events.append({"type": "response.output_item.added", "output_index": index, "item": item})
        if kind != "function_call":
            opened.place["content_index"] = 0
            events.append({"type": "response.content_part.added", **opened.place, "part": opened.part("")})
        return events

    def _close(self, status: str) -> list[Json]:
        opened, self._open = self._open, None
        if opened is None:
            return []
        text = "".join(opened.texts)
        if opened.type == "function_call":
            item = opened.item | {"status": status, "arguments": text}
            events = [opened.text_event("done", name=item["name"], arguments=text)]
        else:
            item = opened.item | {"status": status, "content": [opened.part(text)]}
            part_done = {"type": "response.content_part.done", **opened.place, "part": opened.part(text)}
            events = [opened.text_event("done", text=text), part_done]
        events.append({"type": "response.output_item.done", "output_index": len(self.items), "item": item})
        self.items.append(item)
        return events
