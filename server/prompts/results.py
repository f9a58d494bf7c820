"""Pairs tool results with their calls.

Most chat templates write no call ids, so a model pairs a turn's calls and results by position alone.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count

from formwork.server.body import Json
from formwork.server.prompts.history import arguments_text

NO_RESULT = "[This call has no result.]"


def with_results_matched(messages: list[Json]) -> list[Json]:
    """Reorders tool results to follow their calls directly, in the calls' order.

    Each has its call's id and name.

    Calls get ids of nine characters, which some templates insist on. A result that answers no call of the
    turn before it becomes a user's turn that says what it is, and so does a message with the role `note`.
    """
    numbers = count(1)
    known: dict[str, Json] = {}
    shaped = []
    for turns, replies in _rounds(messages):
        calls: list[tuple[str, Json]] = []
        for turn in turns:
            if given := turn.get("tool_calls"):
                made = [call | {"id": f"{next(numbers):09}", "type": "function"} for call in given]
                calls += zip((call.get("id", "") for call in given), made, strict=True)
                turn = turn | {"tool_calls": made}
            shaped.append(turn)
        known |= calls
        results, others = _pair([given_id for given_id, _ in calls], replies)
        if results:
            for place, (_, call) in enumerate(calls):
                result = results.get(place, {"role": "tool", "content": NO_RESULT})
                shaped.append(result | {"tool_call_id": call["id"], "name": call["function"]["name"]})
        shaped += [_as_turn(message, known) for message in others]
    return shaped


def _rounds(messages: list[Json]) -> Iterator[tuple[list[Json], list[Json]]]:
    """Splits a conversation into rounds: consecutive assistant turns, and the messages up to the next one."""
    turns: list[Json] = []
    replies: list[Json] = []
    for message in messages:
        if message["role"] == "assistant" and replies:
            yield turns, replies
            turns, replies = [], []
        (turns if message["role"] == "assistant" else replies).append(message)
    yield turns, replies


def _pair(call_ids: list[str], replies: list[Json]) -> tuple[dict[int, Json], list[Json]]:
    """Pairs tool results with calls. Returns the results by their call's index, and the other messages.

    Where clients repeat an id or give none, a result answers the earliest such call that has no result.
    """
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, call_id in enumerate(call_ids):
        places[call_id].append(place)
    results: dict[int, Json] = {}
    unpaired = []
    for message in replies:
        if message["role"] == "tool" and (waiting := places.get(message.get("tool_call_id", ""))):
            results[waiting.popleft()] = message
        else:
            unpaired.append(message)
    free = deque(place for place in range(len(call_ids)) if place not in results)
    others = []
    for message in unpaired:
        if message["role"] == "tool" and free and not (message.get("tool_call_id") and call_ids[free[0]]):
            results[free.popleft()] = message
        else:
            others.append(message)
    return results, others


def _as_turn(message: Json, known: dict[str, Json]) -> Json:
    if message["role"] == "note":
        return message | {"role": "user"}
    if message["role"] != "tool":
        return message
    if (call_id := message.get("tool_call_id")) and (call := known.get(call_id)):
        subject = f"the earlier call {call['function']['name']}({arguments_text(call)[:200]})"
    else:
        subject = f"an earlier call to {message.get('name') or 'a tool'}"
        subject += f", with the id {call_id}" if call_id else ""
    return {"role": "user", "content": f"[The result of {subject}]\n{message['content']}"}
