"""One request to /v1/messages: its conversation, its content blocks and its event stream."""

import secrets

from pydantic_core import from_json

from formwork.engine.events import Usage
from formwork.engine.request import Request
from formwork.grammar.tools.parser import Arguments, CallStart, Content
from formwork.server.api.anthropic.blocks import SIGNATURE, ShownBlock, as_messages
from formwork.server.api.anthropic.body import MessagesBody
from formwork.server.api.anthropic.shapes import error_body
from formwork.server.api.translator import Context, Translator, last_index, output_details
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.updates import Part, Reasoning, Update

_BLOCK_TYPES = {Content: "text", Reasoning: "thinking", Arguments: "tool_use"}
# For each type of block, the type of its deltas and the member that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesTranslator(Translator[MessagesBody]):
    BODY = MessagesBody
    NAMED_EVENTS = True

    def __init__(self, body: MessagesBody, context: Context) -> None:
        super().__init__(body, context)
        self._id = f"msg_{secrets.token_hex(12)}"
        self._whole = Update(0)
        self._blocks: list[Json] = []
        """The reply's finished content blocks."""
        self._open: Json | None = None
        self._texts: list[str] = []
        self._omits_thinking = body.thinking.display == "omitted"

    def conversation(self) -> list[Json]:
        body = self.body
        messages = as_messages(body.messages)
        if body.system:
            messages.insert(0, {"role": "system", "content": body.system})
        if len(messages) > 1 and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        elif messages[-1]["role"] == "assistant":
            body.continue_final_message, body.add_generation_prompt = True, False
        return messages

    def translate(self) -> list[Request]:
        return [self.render(self.messages)]

    def source_message(self) -> int | None:
        """Returns the index of the user message that quotes and evidence spans refer to.

        Consecutive user turns count as one, at the first one's index.
        """
        turns = self.body.messages
        index = last_index(
            turn.role == "user" and any(isinstance(block, ShownBlock) for block in turn.content)
            for turn in turns
        )
        while index and turns[index - 1].role == "user":
            index -= 1
        return index

    def start(self) -> list[Json]:
        usage = {"input_tokens": len(self.submitted[0].prompt), "output_tokens": 0}
        return [{"type": "message_start", "message": self._message() | {"usage": usage}}]

    def update(self, update: Update) -> list[Json]:
        self._whole.extend(update)
        # A client that did not ask for thinking reads the first block as text.
        parts = [
            part for part in update.parts if self.body.enable_thinking or not isinstance(part, Reasoning)
        ]
        events = [event for part in parts for event in self._add(part)]
        if update.finish:
            events += [] if self._open else self._add(Content(""))
            events += self._close()
        return events

    def end(self, usages: list[Usage]) -> list[Json]:
        last = {"type": "message_delta", "delta": self._ending(usages[0]), "usage": _usage(usages[0])}
        return [last | self.annotations(self._whole), {"type": "message_stop"}]

    def fail(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def whole(self, choices: list[Update], usages: list[Usage]) -> Json:
        self.update(choices[0])
        message = self._message() | self._ending(usages[0]) | {"usage": _usage(usages[0])}
        return message | self.annotations(self._whole)

    def _message(self) -> Json:
        hosted = self.body.hosted_tools()
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": list(self._blocks),
            "stop_reason": None,
            "stop_sequence": None,
            **({"omitted_tools": hosted} if hosted else {}),
        }

    def _ending(self, usage: Usage) -> Json:
        finished = self._whole.finished
        assert finished
        reason, stop_string = "end_turn", None
        if self._whole.finish == "tool_calls":
            reason = "tool_use"
        elif self._whole.finish == "length":
            filled = usage.prompt_tokens + usage.completion_tokens >= self.context.engine.max_length
            reason = "model_context_window_exceeded" if filled else "max_tokens"
        elif finished.stop_string is not None:
            reason, stop_string = "stop_sequence", finished.stop_string
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _add(self, part: Part) -> list[Json]:
        if isinstance(part, CallStart):
            call_id = f"toolu_{secrets.token_hex(12)}"
            return self._begin({"type": "tool_use", "id": call_id, "name": part.name, "input": {}})
        kind = _BLOCK_TYPES[type(part)]
        events = []
        if self._open is None or self._open["type"] != kind:
            events = self._begin({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        self._texts.append(part.text)
        if kind == "thinking" and self._omits_thinking:
            return events
        delta_type, member = _DELTAS[kind]
        return [*events, self._delta({"type": delta_type, member: part.text})]

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks), "delta": delta}

    def _begin(self, block: Json) -> list[Json]:
        events = self._close()
        self._open = block
        return [*events, {"type": "content_block_start", "index": len(self._blocks), "content_block": block}]

    def _close(self) -> list[Json]:
        block, text = self._open, "".join(self._texts)
        self._open, self._texts = None, []
        if block is None:
            return []
        events = [{"type": "content_block_stop", "index": len(self._blocks)}]
        if block["type"] == "tool_use":
            # A call that was cut off keeps the arguments that are whole.
            members = {"input": from_json(text.strip() or "{}", allow_partial=True)}
        elif block["type"] == "thinking":
            shown, signature = ("", SIGNATURE + text) if self._omits_thinking else (text, SIGNATURE)
            members = {"thinking": shown, "signature": signature}
            events.insert(0, self._delta({"type": "signature_delta", "signature": signature}))
        else:
            members = {"text": text}
        self._blocks.append(block | members)
        return events


def _usage(usage: Usage) -> Json:
    """Writes token usage in Anthropic's shape, where `input_tokens` leaves out cached tokens."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens, **output_details([usage])},
    }
