"""Small conversations that show what a chat template keeps. No text occurs twice in one of them."""

from collections.abc import Iterator

from formwork.server.body import Json


def _turn(role: str, text: str, *calls: int) -> Json:
    made = [
        {"id": str(n), "function": {"name": "look_up", "arguments": f'{{"query": "Query {n}"}}'}}
        for n in calls
    ]
    return {"role": role, "content": text} | ({"tool_calls": made} if made else {})


def _result(call: int) -> Json:
    return {"role": "tool", "content": f"Result {call}", "tool_call_id": str(call)}


TOOL = {
    "name": "look_up",
    "description": "A listed tool",
    "parameters": {"type": "object", "properties": {"query": {"type": "string", "description": "Text"}}},
}
_RULE, _SECOND_RULE, _LATE_RULE = (_turn("system", f"Rule {number}") for number in range(3))
_ASK, _ASK_AGAIN, _ASK_LAST = (_turn("user", f"Question {number}") for number in range(3))
_ANSWER, _ANSWER_AGAIN = (_turn("assistant", f"Answer {number}") for number in range(2))
_CALL = _turn("assistant", "", 1)

QUESTION = [_ASK]
ANSWERED = [_ASK, _ANSWER, _ASK_AGAIN]
TOOL_LOOP = [_ASK, _CALL, _result(1)]
FIRST_SYSTEM = [_RULE, _ASK]
SYSTEM_WITH_TOOL_LOOP = [_RULE, *TOOL_LOOP]
LATER_SYSTEMS = [_RULE, _SECOND_RULE, _ASK, _ANSWER, _LATE_RULE, _ASK_AGAIN]
REPEATED_ROLES = [_ASK, _ASK_AGAIN, _ANSWER, _ANSWER_AGAIN, _ASK_LAST]
ASSISTANT_FIRST = [_ANSWER, _ASK]
CALL_FIRST = [_CALL, _result(1)]
ONLY_SYSTEM = [_RULE]
TWO_CALLS = [_ASK, _turn("assistant", "", 1, 2), _result(1), _result(2)]
TEXT_BESIDE_CALL = [_ASK, _turn("assistant", "Preamble", 1), _result(1), _ANSWER, _ASK_AGAIN]
USER_AFTER_RESULT = [*TOOL_LOOP, _ASK_AGAIN]


def is_whole(conversation: list[Json], prompt: str) -> bool:
    """Whether a chat template's prompt has all of a test conversation's texts, with the turns in order."""
    turns = (message for message in conversation if message["role"] != "system" and message["content"])
    places = [prompt.find(turn["content"]) for turn in turns]
    return places == sorted(places) and all(text in prompt for text in _texts(conversation))


def _texts(conversation: list[Json]) -> Iterator[str]:
    for message in conversation:
        yield message["content"]
        yield from (f"Query {call['id']}" for call in message.get("tool_calls", ()))
