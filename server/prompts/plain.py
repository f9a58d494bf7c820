"""Teaches Formwork's own plain tool-call format to a model whose chat template has no tools.

Small models ignore a description of the format but imitate a turn that shows it, most of all when the same
cue comes before both. So a short example leads the conversation.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from formwork.grammar.constraints import JsonSchema, ToolCalls
from formwork.grammar.tools.formats import PLAIN
from formwork.server.body import Json
from formwork.server.prompts.history import as_json, text_with_calls


class Turn(NamedTuple):
    role: str
    text: str
    called: tuple[str, ...] = ()


MAX_NAMED_IN_CUE = 8


def plain_messages(
    messages: Sequence[Json], tools: Sequence[Json], constraint: ToolCalls | None
) -> list[Json]:
    """OpenAI-shaped messages as system, user and assistant turns of text alone.

    Without tools to call, only earlier calls and results are rewritten.
    """
    turns = _turns(messages)
    if tools and constraint is not None:
        lead = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
        turns = [
            *turns[:lead],
            Turn("system", _describe(tools, constraint)),
            *_example(constraint),
            *_with_cues(turns[lead:], [tool["name"] for tool in tools], constraint),
        ]
    turns = _joined(turn._replace(role="user") if turn.role == "tool" else turn for turn in turns)
    return [{"role": turn.role, "content": turn.text} for turn in turns]


def _describe(tools: Sequence[Json], constraint: ToolCalls) -> str:
    fields = ("name", "description", "parameters")
    lines = ["You can call these tools:"]
    lines += [as_json({field: tool[field] for field in fields if tool.get(field)}) for tool in tools]
    lines.append(f"To call a tool, reply with only {PLAIN.write([('NAME', '{...}')])}")
    if constraint.parallel:
        lines.append("Put each call on its own line.")
    if constraint.required:
        lines.append("Every reply must be a tool call.")
    elif constraint.answer is not None:
        lines.append(f"To answer, reply with only JSON in this schema: {constraint.answer.text}")
    lines.append("The conversation opens with an example, whose tools you don't have.")
    return "\n".join(lines)


def _example(constraint: ToolCalls) -> list[Turn]:
    clock, answer = "example_clock", "The result is 14:05."
    names = [clock]
    if constraint.required:
        names.append("reply_with_time")
        answer = PLAIN.write([(names[-1], '{"time": "14:05"}')])
    turns = [
        Turn("user", "Example: what time is it in Lima?"),
        Turn("assistant", PLAIN.write([(clock, '{"place": "Lima"}')]), (clock,)),
        Turn("tool", _result(clock, "14:05")),
        Turn("assistant", answer),
    ]
    if constraint.answer is not None and not constraint.required:
        # An example of a JSON answer draws a small model away from calling at all.
        del turns[2:]
    return list(_with_cues(turns, names, constraint))


def _with_cues(turns: list[Turn], names: list[str], constraint: ToolCalls) -> Iterator[Turn]:
    """Appends a reminder of the callable tools to each user turn and tool result.

    A reminder depends only on earlier turns, so that the prompt's prefix stays cached.
    """
    unused = names
    for turn in turns:
        unused = names if turn.role == "user" else [name for name in unused if name not in turn.called]
        if turn.role in ("user", "tool"):
            turn = turn._replace(text=f"{turn.text}\n\n{_cue(turn.role, unused, constraint)}")
        yield turn


def _cue(role: str, unused: list[str], constraint: ToolCalls) -> str:
    named = unused if len(unused) <= MAX_NAMED_IN_CUE else []
    calls = " or ".join(f'{PLAIN.before_name}{name}", ...}}' for name in named)
    if role == "user":
        cue = "Call a tool" if constraint.required else "Call a tool if one helps"
        return f"{cue}: {calls}" if calls else f"{cue}."
    if constraint.required:
        return f"Now make the next call, such as: {calls}" if calls else "Now make the next call."
    if constraint.answer is None:
        return "Now answer the request, unless it needs another tool."
    return f"Unless you need another tool, now answer the request in {_outline(constraint.answer)}"


def _outline(answer: JsonSchema) -> str:
    """Describes for the prompt how a JSON answer starts.

    A broken schema is left for the compiler to report.
    """
    match json.loads(answer.text):
        case {"properties": dict(properties)} if properties:
            return f"JSON that starts {{{as_json(next(iter(properties)))}"
    return "the JSON schema."


def _turns(messages: Sequence[Json]) -> list[Turn]:
    names: dict[str | None, str] = {}
    turns = []
    for message in messages:
        role, text = message["role"], text_with_calls(message, PLAIN)
        calls = message.get("tool_calls") or []
        names |= {call.get("id"): call["function"]["name"] for call in calls}
        if role == "tool":
            text = _result(names.get(message.get("tool_call_id"), "the tool"), text)
        called = tuple(call["function"]["name"] for call in calls)
        turns.append(Turn(role, text, called))
    return _joined(turns)


def _result(name: str, text: str) -> str:
    return f"Result of {name}: {text}"


def _joined(turns: Iterable[Turn]) -> list[Turn]:
    """Merges consecutive turns of one role, since many templates insist that roles alternate."""
    runs = (list(run) for _, run in groupby(turns, key=lambda turn: turn.role))
    return [
        Turn(run[0].role, "\n\n".join(t.text for t in run), tuple(name for t in run for name in t.called))
        for run in runs
    ]
