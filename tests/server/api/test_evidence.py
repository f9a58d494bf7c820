"""Evidence and interventions, in each route's reply."""

import json

import pytest
from openai import OpenAI

from tests.server.scripting import CHAT, CITY, HELLO, WEATHER, events_of, refusal

TURNS = [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Où? To Oslo"}]
ROUTES = {
    CHAT: {"messages": TURNS},
    "/v1/completions": {"prompt": "Où? To Oslo assistant\n"},
    "/v1/responses": {"input": TURNS},
    "/v1/messages": {"messages": TURNS},
}


def reported(server, path, member, stream, **fields):
    """Every value of `member` in a reply, wherever its route puts it."""
    response = server.post(path, **ROUTES[path], **fields, stream=stream)
    events = events_of(response) if stream else [response.json()]
    holders = [each for event in events for each in event.get("choices") or [event.get("response", event)]]
    return [holder[member] for holder in holders if member in holder]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_evidence_comes_once_and_points_into_the_last_user_message(server, path, stream):
    server.say('{"city": "Oslo"}')
    ((item,),) = reported(server, path, "evidence", stream, guided_json=CITY, evidence=True)
    message = None if "prompt" in ROUTES[path] else 2
    assert (item["pointer"], item["intervention"]) == ("/city", None)
    assert item["span"] == {"message": message, "start": 7, "end": 11, "text": "Oslo"}
    assert item["likelihood"] > 0.99
    assert reported(server, path, "evidence", stream, guided_json=CITY) == []


def test_each_choice_and_each_call_has_its_own_evidence(server):
    server.say('{"tool": "weather", "arguments": {"city": "Oslo"}}')
    lists = reported(server, CHAT, "evidence", False, tools=[WEATHER], evidence=True, n=2)
    assert [[(item["call"], item["span"]["start"]) for item in items] for items in lists] == [[(0, 7)]] * 2


def test_the_sdks_final_completion_has_the_evidence_and_can_be_sent_back(server):
    server.say('{"city": "Oslo"}')
    ask = {"model": "any", "temperature": 0, "extra_body": {"guided_json": CITY, "evidence": True}}
    with OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        with client.chat.completions.stream(messages=TURNS, **ask) as stream:
            message = stream.get_final_completion().choices[0].message
        assert message.evidence == client.chat.completions.create(messages=TURNS, **ask).choices[0].evidence
        assert client.chat.completions.create(messages=[*TURNS, message, *HELLO], **ask).choices


def test_evidence_needs_json(server):
    assert refusal(server.chat(evidence=True, regex="a+"))["param"] == "evidence"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_a_value_that_the_server_ended_is_reported(server, path, stream):
    server.say(json.dumps({"city": "very " * 50}))
    ask = {"guided_json": CITY, "on_length": "close", "max_tokens": 14}
    (interventions,) = reported(server, path, "interventions", stream, **ask)
    assert [each["kind"] for each in interventions] == ["closed"]
    assert "token limit" in interventions[0]["reason"]


def test_repair_and_locale_reach_the_engine(server):
    server.say('{"city": "Oslo"}')
    server.choice(structured_outputs={"json": CITY, "repair": False, "locale": "de-DE"})
    assert (server.requests[-1].repair, server.requests[-1].locale) == (False, "de-DE")
    error = refusal(server.chat(structured_outputs={"json": CITY, "locale": "elvish"}))
    assert error["param"] == "structured_outputs.locale"
