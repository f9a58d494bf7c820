"""Histories that agents really send. Each is served, and the model is told the truth about it."""

import json
import typing

import anthropic
import pytest
from anthropic.types.beta import BetaContentBlockParam
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseInputItemParam

from formwork.server.api.openai.chat import Message
from formwork.server.jsontext import with_whole_characters
from formwork.server.prompts.results import NO_RESULT, with_results_matched
from tests.server.scripting import CHAT, HELLO, THINKS_AND_CALLS, WEATHER, refusal, scripted_server

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = [CHAT, RESPONSES, MESSAGES]
BYE = {"role": "user", "content": "Bye"}
FUNCTION = {"type": "function", **WEATHER}


@pytest.fixture(scope="module")
def native():
    with scripted_server(THINKS_AND_CALLS) as served:
        yield served


def claude(server, messages, **fields):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        return client.messages.create(model="any", max_tokens=1, messages=messages, **fields)


def codex(server, items, **fields):
    return server.client.responses.create(model="any", input=items, **{"max_output_tokens": 1} | fields)


def prompt_after(server, path, cities, results):
    """The prompt for one turn of calls, whose ids are their cities, and for results by id."""
    arguments = {city: json.dumps({"city": city}) for city in cities}
    if path == CHAT:
        calls = [{"id": c, "function": {"name": "weather", "arguments": arguments[c]}} for c in cities]
        turns = [{"role": "assistant", "content": None, "tool_calls": calls}] * bool(calls)
        turns += [{"role": "tool", "tool_call_id": key, "content": text} for key, text in results.items()]
        server.client.chat.completions.create(model="any", max_tokens=1, messages=[*HELLO, *turns])
    elif path == RESPONSES:
        items = [
            {"type": "function_call", "call_id": city, "name": "weather", "arguments": arguments[city]}
            for city in cities
        ]
        items += [{"type": "function_call_output", "call_id": k, "output": v} for k, v in results.items()]
        codex(server, [*HELLO, *items])
    else:
        uses = [{"type": "tool_use", "id": c, "name": "weather", "input": {"city": c}} for c in cities]
        blocks = [{"type": "tool_result", "tool_use_id": k, "content": v} for k, v in results.items()]
        turns = [{"role": "assistant", "content": uses}] * bool(uses)
        claude(server, [*HELLO, *turns, {"role": "user", "content": blocks}])
    return server.prompt


@pytest.mark.parametrize("path", ROUTES)
def test_results_stand_in_their_calls_order_whatever_came_first(server, native, path):
    cities = ["Oslo", "Rome", "Bern"]
    for served in (server, native):
        prompt = prompt_after(served, path, cities, {"Bern": "Fog", "Oslo": "Sleet", "Rome": "Sun"})
        assert prompt.index("Sleet") < prompt.index("Sun") < prompt.index("Fog")
        prompt = prompt_after(served, path, cities, {"Bern": "Fog", "Oslo": "Sleet"})
        assert prompt.index("Sleet") < prompt.index(NO_RESULT) < prompt.index("Fog")


@pytest.mark.parametrize("path", ROUTES)
def test_a_result_whose_call_has_left_the_window_is_not_given_to_another_call(native, path):
    told = "user\n[The result of an earlier call to a tool, with the id gone]\nHail"
    assert told in prompt_after(native, path, [], {"gone": "Hail"})
    prompt = prompt_after(native, path, ["Oslo"], {"gone": "Hail", "Oslo": "Sleet"})
    assert told in prompt and "weather gave Sleet" in prompt


IDS = st.sampled_from("abcde")
HISTORIES = st.lists(st.one_of(st.lists(IDS, max_size=4, unique=True), IDS, st.none()), max_size=12)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(HISTORIES)
def test_no_result_is_lost_or_stands_in_another_calls_place(history):
    messages = []
    for place, step in enumerate(history):
        if isinstance(step, list):
            calls = [{"id": name, "function": {"name": name}} for name in step]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        elif step:
            messages.append({"role": "tool", "tool_call_id": step, "content": f"{step}:{place};"})
        else:
            messages.append({"role": "user", "content": f"user:{place};"})
    shaped = with_results_matched(messages)
    text = "".join(message["content"] for message in shaped)
    assert all(text.count(each["content"]) == 1 for each in messages if each["content"])
    waiting, previous = [], None
    for message in shaped:
        if message["role"] == "assistant":
            waiting = (waiting if previous == "assistant" else []) + message["tool_calls"]
        elif message["role"] == "tool":
            call = waiting.pop(0)
            assert previous != "user" and message["tool_call_id"] == call["id"]
            assert message["content"] == NO_RESULT or message["content"][0] == call["function"]["name"]
        previous = message["role"]


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        (RESPONSES, {"type": "encrypted_content", "encrypted_content": "AAAA"}),
        (RESPONSES, {"type": "input_image", "file_id": "AAAA"}),
        (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "AAAA"}}),
    ],
)
def test_a_part_that_cannot_be_read_is_noted_in_a_result_and_refused_from_a_user(native, path, part):
    prompt = prompt_after(native, path, ["Oslo"], {"Oslo": [{"type": "text", "text": "Sleet"}, part]})
    assert "Sleet" in prompt and "left out" in prompt and "AAAA" not in prompt
    field = "input" if path == RESPONSES else "messages"
    error = refusal(native.post(path, **{field: [{"role": "user", "content": [part]}]}))
    assert error["param"].startswith(f"{field}[0].content")


@pytest.mark.parametrize("thought", ["Ask Oslo", [{"type": "text", "text": "Ask Oslo"}]])
def test_another_providers_parts_in_an_assistants_turn_are_served(native, thought):
    def prompt(**turn):
        messages = [*HELLO, {"role": "assistant", **turn}, BYE]
        assert native.post(CHAT, messages=messages, max_tokens=1).status_code == 200
        return native.prompt

    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "Sleet"}]
    assert Message(role="assistant", content=parts).reasoning_content == "Ask Oslo"
    assert prompt(content=parts) == prompt(content="Sleet", reasoning_content="Ask Oslo")
    assert "left out" in prompt(content=[{"type": "redacted_thinking", "data": "AAAA"}])


def test_a_result_that_is_an_object_is_told_what_it_may_be(native):
    error = refusal(native.post(CHAT, messages=[*HELLO, {"role": "tool", "content": {"degrees": 3}}]))
    assert error["param"] == "messages[1].content" and "a string, or a list of parts" in error["message"]


def types_in(union):
    """The `type` of each of an SDK's typed dictionaries."""
    kinds = (
        typing.get_type_hints(each).get("type")
        for each in typing.get_args(union)
        if isinstance(each, type) and issubclass(each, dict)
    )
    return {name for kind in kinds for name in typing.get_args(kind) if isinstance(name, str)}


def test_every_kind_of_item_in_openais_sdk_is_served(server):
    own = {"message", "function_call", "custom_tool_call", "item_reference", "compaction_trigger"}
    kinds = sorted(types_in(ResponseInputItemParam) - own)
    assert len(kinds) > 20
    codex(server, [*HELLO, *({"type": kind} for kind in kinds), BYE])
    assert "[web_search_call: {}]" in server.prompt


def test_every_kind_of_block_in_anthropics_sdk_is_served(server):
    own = {"text", "image", "document", "search_result", "tool_use", "tool_result"}
    kinds = sorted(types_in(BetaContentBlockParam) - own)
    assert len(kinds) > 10
    claude(server, [*HELLO, {"role": "assistant", "content": [{"type": kind} for kind in kinds]}, BYE])
    assert "[server_tool_use: {}]" in server.prompt


def test_another_providers_history_is_shown_without_its_ciphertext_and_not_as_the_models_words(native):
    search = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "tides"}}
    compaction = {"type": "compaction", "encrypted_content": "gAAAA"}
    first = codex(native, [compaction, *HELLO, search, {"role": "assistant", "content": "At six."}, BYE])
    codex(native, "More", previous_response_id=first.id)
    prompts = [native.prompt]
    found = {"type": "web_search_result", "title": "tides", "encrypted_content": "gAAAA"}
    blocks = [{"type": "web_search_tool_result", "content": [found]}, {"type": "text", "text": "At six."}]
    claude(native, [*HELLO, {"role": "assistant", "content": blocks}, BYE])
    for prompt in (*prompts, native.prompt):
        assert "tides" in prompt and "left out" in prompt and "gAAAA" not in prompt
        assert "assistant\nAt six.<|im_end|>" in prompt


def test_a_misspelt_type_is_an_error_and_no_note(server):
    assert refusal(server.post(RESPONSES, input=[{"type": "function_calls"}]))["param"] == "input[0]"
    turn = {"role": "assistant", "content": [{"type": "tooluse"}]}
    assert refusal(server.post(MESSAGES, messages=[turn]))["param"] == "messages[0].content[0]"


@pytest.mark.parametrize("kind", ["additional_tools", "tool_search_output"])
def test_tools_that_the_input_declares_can_be_called_then_and_later(server, kind):
    server.say('{"tool": "weather", "arguments": {"city": "Oslo"}}')
    ask = {"max_output_tokens": 50, "temperature": 0, "tool_choice": "required"}
    first = codex(server, [{"type": kind, "role": "developer", "tools": [FUNCTION]}, *HELLO], **ask)
    later = codex(server, "Again", previous_response_id=first.id, **ask)
    assert [(each.output[0].name, each.output[0].arguments) for each in (first, later)] == [
        ("weather", '{"city": "Oslo"}')
    ] * 2
    assert WEATHER["description"] in server.prompt


def test_an_update_in_the_input_sets_the_effort(native):
    codex(native, [*HELLO, {"type": "configuration_update", "reasoning": {"effort": "none"}}])
    assert native.prompt.endswith("</think>\n\n")


@pytest.mark.parametrize("path", ROUTES)
def test_half_an_emoji_is_replaced(server, path):
    """JavaScript's JSON.stringify writes one as an escape. Python's SDKs can't encode one at all."""
    turn = {"role": "user", "content": "Built \ud83c, \udf89 \U0001f389 \\ud83c"}
    body = {"input" if path == RESPONSES else "messages": [turn], "max_tokens": 1}
    assert server.http.post(path, content=json.dumps(body)).is_success
    assert "Built \ufffd, \ufffd \U0001f389 \\ud83c" in server.prompt


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["\ud83c", "\udf89", "\\", "ud83c", "u", '"']), max_size=8).map("".join))
def test_halves_are_replaced_as_a_utf_16_decoder_does(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(with_whole_characters(json.dumps(text))) == expected


def test_claude_codes_changing_first_block_leaves_the_prefix_cached(server):
    rules = {"type": "text", "text": " ".join(f"Keep shelf {n} tidy." for n in range(20))}
    for mark in ("1a2b3", "9f8e7"):
        header = f"x-anthropic-billing-header: cc_version=2.1.200.{mark[:3]}; cc_entrypoint=cli; cch={mark};"
        usage = claude(server, HELLO, system=[{"type": "text", "text": header}, rules]).usage
    assert usage.input_tokens <= 4 and "billing" not in server.prompt


def test_a_custom_tools_call_in_a_chat_history_is_shown_as_on_responses(native):
    custom = {"name": "patch", "input": 'Say "hi"'}
    result = {"role": "tool", "tool_call_id": "a", "content": "Applied"}
    turn = {"role": "assistant", "tool_calls": [{"id": "a", "type": "custom", "custom": custom}]}
    native.client.chat.completions.create(model="any", max_tokens=1, messages=[*HELLO, turn, result])
    on_chat = native.prompt
    output = {"type": "custom_tool_call_output", "call_id": "a", "output": "Applied"}
    codex(native, [*HELLO, {"type": "custom_tool_call", "call_id": "a", **custom}, output])
    assert on_chat == native.prompt and "patch" in on_chat
