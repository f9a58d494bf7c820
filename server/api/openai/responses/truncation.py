"""`truncation: "auto"`: drops the oldest turns of a conversation that is too long."""

from bisect import bisect_left
from collections.abc import Callable

from formwork.server.body import Json


def fitting_messages(messages: list[Json], fits: Callable[[list[Json]], bool]) -> list[Json]:
    """Drops a conversation's oldest turns until it `fits`, or until no more may be dropped."""
    if fits(messages):
        return messages
    turns = _droppable_turns(messages)

    def without(count: int) -> list[Json]:
        dropped = {index for turn in turns[:count] for index in turn}
        return [message for index, message in enumerate(messages) if index not in dropped]

    return without(bisect_left(range(len(turns)), True, key=lambda count: fits(without(count))))


def _droppable_turns(messages: list[Json]) -> list[list[int]]:
    """Groups the messages' indexes into turns that can be dropped, oldest first.

    Before the last user message, a turn is a user message and all that answered it. After it, a turn is an
    assistant's calls and their results. System messages, that user message and the last turn after it stay.
    """
    task = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=-1)
    earlier: list[list[int]] = []
    later: list[list[int]] = []
    for index, message in enumerate(messages):
        if message["role"] == "system" or index == task:
            continue
        turns, opener = (earlier, "user") if index < task else (later, "assistant")
        if message["role"] == opener or not turns:
            turns.append([])
        turns[-1].append(index)
    return earlier + later[:-1]
