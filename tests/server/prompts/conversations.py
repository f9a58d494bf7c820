"""Conversations that clients really send, and what a prompt lacks of one."""

import json

from formwork.grammar.constraints import Tool, ToolCalls
from formwork.server.prompts.prompter import Conversation

PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SEARCH = {
    "type": "object",
    "properties": {
        "words": {"type": "array", "items": {"type": "string"}},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        "near": {"$ref": "#/$defs/Place"},
        "order": {"type": ["string", "null"], "enum": ["new", None]},
    },
    "$defs": {"Place": PLACE},
}
TOOLS = [
    {"name": "weather", "description": "Forecasts by city.", "parameters": PLACE},
    {"name": "undescribed_search", "parameters": SEARCH},
    {"name": "clock", "description": "Tells the hour.", "parameters": {"type": "object", "properties": {}}},
]


def turn(role, text, *cities, **fields):
    calls = [
        {"id": city, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in cities
    ]
    return {"role": role, "content": text} | ({"tool_calls": calls} if calls else {}) | fields


def result(city):
    return turn("tool", f"{len(city)} degrees", tool_call_id=city)


SYSTEM, ASK, AGAIN = turn("system", "Be exact."), turn("user", "Is it cold?"), turn("user", "How cold?")
SAID, CALL = turn("assistant", "Rather so."), turn("assistant", "", "Tromsø")
CONVERSATIONS = {
    "two user turns": [SYSTEM, ASK, AGAIN],
    "two assistant turns": [ASK, SAID, turn("assistant", "Very much."), AGAIN],
    "a greeting": [SYSTEM, turn("assistant", "Welcome aboard."), ASK],
    "only a system prompt": [SYSTEM],
    "a late system prompt": [SYSTEM, ASK, SAID, turn("system", "Now use Kelvin."), AGAIN],
    "a call": [SYSTEM, ASK, CALL, result("Tromsø")],
    "two calls": [ASK, turn("assistant", "", "Tromsø", "Bodø"), result("Bodø"), result("Tromsø")],
    "text beside a call": [
        ASK,
        turn("assistant", "I will look.", "Tromsø", reasoning_content="Hmm."),
        result("Tromsø"),
        SAID,
        AGAIN,
    ],
    "two rounds": [ASK, CALL, result("Tromsø"), turn("assistant", "Once more.", "Bodø"), result("Bodø")],
    "a user after a result": [ASK, CALL, result("Tromsø"), AGAIN],
    "a result without its call": [SYSTEM, result("Tromsø"), SAID, AGAIN],
    "a call without its result": [ASK, turn("assistant", "", "Tromsø", "Bodø"), result("Bodø")],
    "an interrupted call": [ASK, CALL, AGAIN],
    "a late result": [ASK, CALL, AGAIN, SAID, result("Tromsø")],
    "a reminder before a result": [SYSTEM, ASK, CALL, turn("system", "Now use Kelvin."), result("Tromsø")],
    "a window that starts with a call": [SYSTEM, CALL, result("Tromsø")],
}


def missing(prompter, decode, messages):
    """The texts that the prompt doesn't have."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    tools = TOOLS if calls else []
    offered = tuple(Tool(tool["name"], "{}") for tool in tools)
    constraint = ToolCalls(offered, prompter.tool_format.name) if tools else None
    prompt = decode(prompter.render(Conversation(messages, tools, constraint), "messages").tokens)
    texts = [message["content"] for message in messages] + [call["id"][:-1] for call in calls]
    texts += [text for tool in tools for text in (tool["name"], tool.get("description", ""))]
    return [text for text in texts if text not in prompt]
