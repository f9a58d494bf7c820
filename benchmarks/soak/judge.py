"""Decides whether a reply is a right answer, a clear refusal or a fault."""

import json
from collections import defaultdict
from functools import partial
from typing import Any

import httpx

from benchmarks.soak.cases import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Case


class Fault(Exception):
    """A reply in the soak was neither a right answer nor a clear refusal."""


def judge(case: Case, response: httpx.Response) -> str:
    """Names the outcome of a soak request from its reply, or raises `Fault`."""
    try:
        return _outcome(case, response)
    except (ValueError, LookupError, TypeError) as error:
        raise Fault(f"unreadable reply ({error!r})") from error


def _outcome(case: Case, response: httpx.Response) -> str:
    status = response.status_code
    if status >= 500:
        raise Fault(f"status {status}")
    if status == 429 and "retry-after" not in response.headers:
        raise Fault("429 without Retry-After")
    events = _events(response)
    if error := events[-1].get("error"):
        bad_request = case.is_right is None and status in case.refusals
        unmet = case.kind == "checked on close" and error["code"] == "constraint_unmet"
        if not error["message"] or not (bad_request or unmet or status == 429):
            raise Fault("wrongly refused")
        return "refused"
    if case.is_right is None:
        raise Fault("a malformed request was served")

    body = case.body if isinstance(case.body, dict) else {}
    read = {CHAT: _choices, COMPLETIONS: _choices, RESPONSES: _response, MESSAGES: _message}.get(case.route)
    choices = read(events) if read else [(response.text, False)]
    if len(choices) != body.get("n", 1):
        raise Fault(f"{len(choices)} finished choices")
    judged = [text for text, cut in choices if not (cut and case.may_be_cut)]
    if not all(map(case.is_right, judged)):
        raise Fault(f"wrong answer {judged!r}")
    if judged and body.get("evidence"):
        reply, evidence = json.loads(judged[0]), events[-1]["choices"][0]["evidence"]
        is_right = case.is_evidence_right or partial(_quotes_messages, body["messages"])
        if not is_right(reply, evidence):
            raise Fault(f"wrong evidence {evidence!r}")
    return "right" if judged else "cut at its limit"


def last_response(response: httpx.Response) -> Any:
    """The finished object of a reply on /v1/responses, streamed or not."""
    last = _events(response)[-1]
    return last.get("response", last)


def _quotes_messages(messages: list[Any], quotes: dict[str, str], evidence: list[Any]) -> bool:
    passages = {
        item["pointer"][1:]: messages[span["message"]]["content"][span["start"] : span["end"]] if span else ""
        for item in evidence
        for span in [item["span"]]
    }
    return passages == quotes and all(0 <= item["confidence"] <= 1 for item in evidence)


def _events(response: httpx.Response) -> list[Any]:
    if not response.headers["content-type"].startswith("text/event-stream"):
        return [response.json()]
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


def _choices(events: list[Any]) -> list[tuple[str, bool]]:
    """Reads each finished choice of a reply: its text or tool arguments, and whether it was cut off."""
    texts: dict[int, str] = defaultdict(str)
    finished = []
    for choice in (choice for event in events for choice in event["choices"]):
        part = choice.get("message") or choice.get("delta") or {}
        arguments = [call["function"].get("arguments", "") for call in part.get("tool_calls") or ()]
        texts[choice["index"]] += "".join(arguments) or part.get("content") or choice.get("text", "")
        if reason := choice.get("finish_reason"):
            finished.append((texts[choice["index"]], reason == "length"))
    return finished


def _message(events: list[Any]) -> list[tuple[str, bool]]:
    parts = [event["delta"] for event in events if "delta" in event] or [*events[0]["content"], events[0]]
    text = "".join(part.get("text", "") for part in parts)
    return [(text, {"end_turn": False, "max_tokens": True}[parts[-1]["stop_reason"]])]


def _response(events: list[Any]) -> list[tuple[str, bool]]:
    response = events[-1].get("response", events[-1])
    text = "".join(part["text"] for item in response["output"] for part in item["content"])
    return [(text, {"completed": False, "incomplete": True}[response["status"]])]
