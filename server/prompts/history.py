"""Reshapes OpenAI's messages into what chat templates expect."""

import contextlib

from pydantic_core import from_json

from formwork.grammar.tools.formats import ToolFormat
from formwork.server.body import Json
from formwork.server.prompts.plain import text_with_calls


def native_tool_history(messages: list[Json]) -> list[Json]:
    """Templates want arguments as objects and results by name, and some insist on ids of nine characters."""
    calls: dict[str, Json] = {}
    shaped = []
    count = 0
    for message in messages:
        if message.get("tool_calls"):
            made = []
            for call in message["tool_calls"]:
                count += 1
                made.append({"id": f"{count:09}", "type": "function", "function": _parsed(call["function"])})
                calls[call["id"]] = made[-1]
            message = {**message, "tool_calls": made}
        elif answered := calls.get(message.get("tool_call_id", "")):
            message = {**message, "tool_call_id": answered["id"], "name": answered["function"]["name"]}
        shaped.append(message)
    return shaped


def _parsed(function: Json) -> Json:
    # A call that was cut off is not JSON, and stays text.
    with contextlib.suppress(TypeError, ValueError):
        return {**function, "arguments": from_json(function["arguments"] or "{}")}
    return function


def with_calls_as_text(messages: list[Json], tool_format: ToolFormat) -> list[Json]:
    return [message | {"content": text_with_calls(message, tool_format)} for message in messages]


def with_system_note(messages: list[Json], note: str) -> list[Json]:
    """The note goes between the system prompt and the turns, so requests with one schema share a prefix."""
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": note}, *messages]
    return [{**first, "content": f"{first['content']}\n\n{note}"}, *rest]


def with_one_system_turn(messages: list[Json]) -> list[Json]:
    """Join the system messages, wherever they stand, into the first turn."""
    system = [message["content"] for message in messages if message["role"] == "system"]
    turns = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(system)}, *turns] if system else turns


def without_system_role(messages: list[Json]) -> list[Json]:
    """Move the system prompt into the first user turn."""
    first, *turns = with_one_system_turn(messages)
    if first["role"] != "system":
        return messages
    text = first["content"]
    if turns and turns[0]["role"] == "user":
        text += "\n\n" + turns.pop(0)["content"]
    return [{"role": "user", "content": text}, *turns]
