"""Reshapes OpenAI's messages into what chat templates expect. Every message's content is a string."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from formwork.grammar.tools.formats import ToolFormat
from formwork.server.body import Json
from formwork.server.jsontext import with_whole_characters

Reshape = Callable[[list[Json]], list[Json]]

_BLANK = " "
"""The text of a filler turn that is added only to satisfy a chat template. Some refuse an empty one."""


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def with_arguments_as_objects(messages: list[Json]) -> list[Json]:
    return _with_arguments(messages, _arguments_object)


def with_arguments_as_text(messages: list[Json]) -> list[Json]:
    return _with_arguments(messages, arguments_text)


def with_calls_as_text(messages: list[Json], tool_format: ToolFormat) -> list[Json]:
    return [
        _without(message, "tool_calls") | {"content": text_with_calls(message, tool_format)}
        for message in messages
    ]


def text_with_calls(message: Json, tool_format: ToolFormat) -> str:
    """Returns a message's text, followed by its tool calls in the model's own format."""
    text = message.get("content") or ""
    calls = [(call["function"]["name"], arguments_text(call)) for call in _calls(message)]
    return f"{text}\n{tool_format.write(calls)}".lstrip() if calls else text


def with_one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Splits turns with several tool calls: each call after the first moves to just before its result."""
    answered = {message.get("tool_call_id") for message in messages}
    shaped: list[Json] = []
    waiting: dict[str, Json] = {}
    for message in messages:
        if calls := _calls(message):
            turns = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            turns[0] = message | {"tool_calls": calls[:1]}
            for call, turn in zip(calls, turns, strict=True):
                if call["id"] in answered:
                    waiting[call["id"]] = turn
                else:
                    shaped.append(turn)
            continue
        if message.get("tool_call_id") in waiting:
            shaped.append(waiting.pop(message["tool_call_id"]))
        shaped.append(message)
    return shaped


def with_text_before_calls(messages: list[Json]) -> list[Json]:
    """Splits an assistant's turn that has both text and tool calls into a turn for each."""
    shaped = []
    for message in messages:
        if _calls(message) and message["content"].strip():
            shaped.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        shaped.append(message)
    return shaped


def with_reasoning_fields(messages: list[Json]) -> list[Json]:
    return [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in messages]


def with_runs_joined(messages: list[Json]) -> list[Json]:
    """Merges consecutive turns of the user, or of the assistant, into one."""

    def joined(role: str, run: list[Json]) -> Iterator[Json]:
        if role not in ("user", "assistant") or len(run) == 1:
            yield from run
            return
        turn = {key: value for message in run for key, value in message.items()}
        turn["content"] = "\n\n".join(message["content"] for message in run if message["content"])
        calls = [call for message in run for call in _calls(message)]
        yield turn | {"tool_calls": calls} if calls else turn

    runs = groupby(messages, key=lambda message: message["role"])
    return [turn for role, run in runs for turn in joined(role, list(run))]


def with_user_first(messages: list[Json]) -> list[Json]:
    lead = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
    if messages[lead:] and messages[lead]["role"] == "user":
        return messages
    return [*messages[:lead], {"role": "user", "content": _BLANK}, *messages[lead:]]


def with_turns_alternating(messages: list[Json]) -> list[Json]:
    """Inserts blank turns so that the user's and the assistant's texts alternate.

    Calls and results don't count.
    """
    shaped = []
    due = "user"
    for message in messages:
        if message["role"] in ("user", "assistant") and not _calls(message):
            if message["role"] != due:
                shaped.append({"role": due, "content": _BLANK})
            due = "assistant" if message["role"] == "user" else "user"
            message = message | {"content": message["content"] or _BLANK}
        elif _calls(message) and due == "user":
            shaped.append({"role": "user", "content": _BLANK})
            due = "assistant"
        shaped.append(message)
    return shaped


def with_system_note(messages: list[Json], note: str) -> list[Json]:
    """Adds a note after the system prompt, where requests with one schema still share a prefix."""
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": note}, *messages]
    first, *rest = messages
    return [{**first, "content": f"{first['content']}\n\n{note}".strip("\n")}, *rest]


def with_one_system_turn(messages: list[Json]) -> list[Json]:
    """Joins the system messages before the assistant's first turn into one that leads the conversation.

    A later one becomes a user's turn where it stands. At the start it would change the cached prefix.
    """
    first = next((index for index, each in enumerate(messages) if each["role"] == "assistant"), len(messages))
    system = [message["content"] for message in messages[:first] if message["role"] == "system"]
    turns = [message for message in messages[:first] if message["role"] != "system"]
    turns += [each | {"role": "user"} if each["role"] == "system" else each for each in messages[first:]]
    return [{"role": "system", "content": "\n\n".join(system)}, *turns] if system else turns


def without_system_role(messages: list[Json]) -> list[Json]:
    """Move the system prompt into the first user turn."""
    first, *turns = with_one_system_turn(messages)
    if first["role"] != "system":
        return [first, *turns]
    text = first["content"]
    if turns and turns[0]["role"] == "user":
        text += "\n\n" + turns.pop(0)["content"]
    return [{"role": "user", "content": text}, *turns]


def _calls(message: Json) -> list[Json]:
    return message.get("tool_calls") or []


def _with_arguments(messages: list[Json], convert: Callable[[Json], object]) -> list[Json]:
    def converted(message: Json) -> list[Json]:
        return [
            call | {"function": call["function"] | {"arguments": convert(call)}} for call in _calls(message)
        ]

    return [
        message | {"tool_calls": converted(message)} if _calls(message) else message for message in messages
    ]


def _arguments_object(call: Json) -> Json:
    arguments: Any = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = from_json(with_whole_characters(arguments))
    # A call that was cut off is not JSON. Its text is kept as one argument.
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def arguments_text(call: Json) -> str:
    arguments = call["function"].get("arguments") or "{}"
    return arguments if isinstance(arguments, str) else as_json(arguments)


def _without(message: Json, key: str) -> Json:
    return {name: value for name, value in message.items() if name != key}
