"""Anthropic's Messages API, through its own SDK."""

import itertools

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.server.scripting import CITY, HELLO, THINKS_AND_CALLS, WEATHER, events_of, refusal, scripted_server

PATH = "/v1/messages"
ASK = {"model": "any", "max_tokens": 200, "messages": HELLO, "extra_body": {"temperature": 0}}
TOOLS = [{"name": "weather", "description": WEATHER["description"], "input_schema": CITY}]
OSLO = '{"tool": "weather", "arguments": {"city": "Oslo"}}'
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
EVENT = TypeAdapter(RawMessageStreamEvent)


class Place(BaseModel):
    city: str


def sdk(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


@pytest.fixture
def client(server):
    with sdk(server) as client:
        yield client


def blocks(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


def whole_and_streamed(client, **fields):
    whole = client.messages.create(**ASK | fields)
    with client.messages.stream(**ASK | fields) as stream:
        streamed = stream.get_final_message()
    assert blocks(streamed) == blocks(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "Hello there.", "end_turn", None),
        ({"max_tokens": 1}, "Hello", "max_tokens", None),
        ({"stop_sequences": ["!", " the"]}, "Hello", "stop_sequence", " the"),
        ({"stop_sequences": ["Hello"]}, "", "stop_sequence", "Hello"),
    ],
)
def test_a_reply_says_why_it_ended(client, fields, text, reason, sequence):
    message = whole_and_streamed(client, **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)
    assert message._request_id.startswith("req_")


def test_the_stream_has_every_event_in_order(server):
    server.say(f"One moment.\n{OSLO}")
    events = events_of(server.post(PATH, messages=HELLO, tools=TOOLS, stream=True))
    for event in events:
        EVENT.validate_python(event)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    steps = [kind for kind, _ in itertools.groupby(event["type"] for event in events)]
    assert steps == ["message_start", *block, *block, "message_delta", "message_stop"]
    assert (
        Message.model_validate(server.post(PATH, messages=HELLO, tools=TOOLS).json()).stop_reason
        == "tool_use"
    )


def test_a_tool_loop_makes_the_prompt_that_chat_makes(server, client):
    server.say(OSLO)
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    asked = whole_and_streamed(client, tools=TOOLS, system=system)
    assert blocks(asked) == [{"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}]
    result = {"type": "tool_result", "tool_use_id": asked.content[0].id, "content": "Sleet"}
    turns = [
        *HELLO,
        {"role": "assistant", "content": asked.content},
        {"role": "user", "content": [result, {"type": "text", "text": "And now?"}]},
    ]
    history = {"messages": turns, "tools": TOOLS, "system": system}
    usage = client.messages.create(**ASK | history).usage
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    server.choice(
        tools=[WEATHER],
        messages=[
            {"role": "system", "content": "Be brief."},
            *HELLO,
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "Sleet"},
            {"role": "user", "content": "And now?"},
        ],
    )
    assert server.requests[-1].prompt == server.requests[-2].prompt
    counted = client.messages.count_tokens(model="any", **history).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens == len(server.requests[-1].prompt)


@pytest.mark.parametrize(
    ("said", "choice", "calls"),
    [
        (OSLO, {"type": "none"}, 0),
        (f"{OSLO}\n{OSLO}", {"type": "any"}, 2),
        (f"{OSLO}\n{OSLO}", {"type": "auto", "disable_parallel_tool_use": True}, 1),
        ("No need.", {"type": "tool", "name": "weather"}, 1),
    ],
)
def test_tool_choice_decides_what_is_called(server, client, said, choice, calls):
    server.say(said)
    message = client.messages.create(**ASK, tools=TOOLS, tool_choice=choice)
    assert [block.type for block in message.content].count("tool_use") == calls


def test_a_call_that_is_cut_off_says_max_tokens(server, client):
    server.say(OSLO.replace("Oslo", "far " * 30))
    message = whole_and_streamed(client, tools=TOOLS, max_tokens=20)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_the_sdk_parses_a_typed_answer(server, client):
    server.say('{"city": "Oslo"}')
    assert client.messages.parse(**ASK, output_format=Place).parsed_output == Place(city="Oslo")
    assert server.requests[-1].constraint.strict


def test_a_last_assistant_turn_is_continued(server, client):
    message = whole_and_streamed(client, messages=[*HELLO, {"role": "assistant", "content": "Hello"}])
    assert message.content[0].text == " there."
    assert server.prompt.endswith("assistant\nHello")


def test_documents_and_failed_results_reach_the_model(server, client):
    document = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Buy milk."}}
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [document]}
    turns = [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    client.messages.create(**ASK | {"messages": turns})
    assert "Error:\nNote\nBuy milk." in server.prompt


def test_what_a_coding_agent_sends_is_accepted_and_a_hosted_tool_is_reported(client):
    message = client.beta.messages.create(
        **ASK,
        tools=[*TOOLS, SEARCH],
        metadata={"user_id": "x"},
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert (message.content[0].text, message.omitted_tools) == ("Hello there.", [SEARCH["type"]])


def user(block):
    return [{"role": "user", "content": [block]}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": user({"type": "container_upload"})}, "messages[0].content"),
        (
            {"messages": user({"type": "document", "source": {"type": "file", "file_id": "a"}})},
            "messages[0].content[0].source",
        ),
        ({"messages": user({"type": "tool_use", "id": "a", "name": "f"})}, "messages[0].content"),
        ({"tools": [WEATHER]}, "tools[0]"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"output_config": {"task_budget": {"total": 1}}}, "output_config.task_budget"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0]"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
    ],
)
def test_a_refusal_names_its_field_in_anthropics_shape(server, fields, param):
    response = server.post(PATH, **{"messages": HELLO} | fields)
    assert refusal(response)["param"] == param
    assert ErrorResponse.model_validate(response.json()).error.type == "invalid_request_error"


def test_a_failure_during_a_stream_raises_in_the_sdk(client, monkeypatch):
    monkeypatch.setattr("formwork.server.updates.ChoiceReader.read", lambda *_: 1 / 0)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(client.messages.create(**ASK, stream=True))


def test_thinking_is_off_unless_asked_for_and_the_key_goes_in_its_own_header():
    with scripted_server(THINKS_AND_CALLS, api_key="sesame") as server, sdk(server, "sesame") as client:
        server.say("Hello there.", after="</think>\n\n")
        assert blocks(whole_and_streamed(client)) == [{"type": "text", "text": "Hello there."}]
        server.say("A greeting.\n</think>\n\nHello there.", after="<think>\n")
        message = whole_and_streamed(client, thinking={"type": "enabled", "budget_tokens": 50})
        assert (message.content[0].thinking, message.content[1].text) == ("A greeting.", "Hello there.")
        assert server.requests[-1].thinking.budget == 50
        hidden = whole_and_streamed(client, thinking={"type": "adaptive", "display": "omitted"})
        assert hidden.content[0].thinking == ""
        for earlier in (message, hidden):
            turns = [*HELLO, {"role": "assistant", "content": earlier.content}, *HELLO]
            client.messages.create(**ASK | {"messages": turns})
            assert "<think>A greeting.</think>Hello there." in server.prompt
        assert [model.display_name for model in client.models.list()] == [message.model]
        with (
            sdk(server, "wrong") as stranger,
            pytest.raises(anthropic.AuthenticationError, match="authentication_error"),
        ):
            stranger.messages.create(**ASK)
