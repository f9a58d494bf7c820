"""A model whose template thinks, and writes tool calls in a format of its own."""

import json

import numpy as np
import pytest
from openai.types.responses import Response

from tests.engine.scripted import encode, says, text_of
from tests.server.scripting import (
    CHAT,
    CITY,
    HELLO,
    THINKS_AND_CALLS,
    WEATHER,
    events_of,
    json_format,
    scripted_server,
)

OPEN, CLOSED = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"
THOUGHT = "They want a city. STOP and think: {not json}"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture(scope="module")
def thinker():
    with scripted_server(THINKS_AND_CALLS) as served:
        yield served


def test_thinking_is_free_and_the_constraint_starts_after_it(thinker):
    thinker.say(THOUGHT + '</think>\n\n{"city": "Oslo"}', after=OPEN)
    ask = {"response_format": json_format(CITY), "stop": "STOP"}
    reply = thinker.chat(**ask).json()
    message = reply["choices"][0]["message"]
    assert thinker.prompt.endswith(OPEN)
    assert (message["reasoning_content"], message["content"]) == (THOUGHT, '{"city": "Oslo"}')
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] > 10
    deltas = [event["choices"][0]["delta"] for event in events_of(thinker.chat(**ask, stream=True))]
    for key in ("reasoning_content", "content"):
        assert "".join(delta.get(key, "") for delta in deltas) == message[key]


def test_with_thinking_off_the_constraint_starts_at_once(thinker):
    thinker.say('{"city": "Oslo"}', after=CLOSED)
    choice = thinker.choice(
        response_format=json_format(CITY), chat_template_kwargs={"enable_thinking": False}
    )
    assert choice["message"] == {"role": "assistant", "content": '{"city": "Oslo"}', "refusal": None}


@pytest.mark.parametrize(("budget", "thought"), [(3, "They want a"), (0, None)])
def test_a_budget_ends_the_thinking(thinker, budget, thought):
    thinker.say(THOUGHT, after=OPEN)
    choice = thinker.choice(guided_choice=["Oslo"], thinking_budget=budget)
    assert (choice["message"].get("reasoning_content"), choice["message"]["content"]) == (thought, "Oslo")


def test_the_templates_own_tool_format_is_used_both_ways(thinker):
    thinker.say(f"Ask.</think>\n\n{CALL}", after=OPEN)
    message = thinker.choice(tools=[WEATHER])["message"]
    assert message["content"] is None
    (call,) = message["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "weather",
        {"city": "Oslo"},
    )
    assert json.dumps({"type": "function", "function": WEATHER}) in thinker.prompt
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Sleet"}
    thinker.choice(tools=[WEATHER], messages=[*HELLO, message, result])
    assert f"<think>Ask.</think>{CALL}<|im_end|>\n<|im_start|>tool\nweather gave Sleet" in thinker.prompt


@pytest.mark.parametrize("budget", [None, 2])
@pytest.mark.parametrize("logprobs", [False, True])
def test_a_constrained_answer_follows_the_templates_blank_line(thinker, budget, logprobs):
    thinker.say("It is\n</think>\n\nOslo", after=OPEN)
    choice = thinker.choice(guided_choice=["Bern", "Oslo", "Rome"], thinking_budget=budget, logprobs=logprobs)
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("It is", "Oslo")


@pytest.mark.parametrize(("first_choice", "calls"), [("The", False), ("\n", True), ("<", True)])
@pytest.mark.parametrize("on_length", ["truncate", "close"])
def test_a_wish_for_prose_means_an_answer_and_not_a_call(thinker, first_choice, calls, on_length):
    call, answer = says(CALL, after=CLOSED), says('{"city": "Rome"}', after=CLOSED)

    def script(context):
        logits = np.maximum(call(context) + 1, answer(context))
        if text_of(context).endswith(CLOSED.encode()):
            logits[encode(first_choice)] = 99
        return logits

    thinker.runner.script = script
    message = thinker.choice(
        tools=[WEATHER],
        response_format=json_format(CITY),
        chat_template_kwargs={"enable_thinking": False},
        on_length=on_length,
    )["message"]
    assert (message["content"], "tool_calls" in message) == (None if calls else '{"city": "Rome"}', calls)
    assert 'final answer as JSON that follows this schema.\n{"type":"object"' in thinker.prompt


def test_an_answer_in_place_of_a_call_does_not_start_with_the_blank_line(thinker):
    thinker.say("No need.</think>\n\nHello.", after=OPEN)
    assert thinker.choice(tools=[WEATHER])["message"]["content"] == "Hello."


def test_responses_has_a_reasoning_item_that_works_as_history(thinker):
    thinker.say("Greet them.</think>\n\nHello.", after=OPEN)
    response = thinker.client.responses.create(model="any", input="Hi", temperature=0)
    Response.model_validate(response.to_dict())
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text) == ("Greet them.", "Hello.")
    with thinker.client.responses.stream(
        model="any", input="More", previous_response_id=response.id, temperature=0
    ) as stream:
        assert "response.reasoning_text.delta" in [event.type for event in stream]
    assert "<think>Greet them.</think>Hello.<|im_end|>" in thinker.prompt


RAMBLING = "Let me see. " * 400
SHAPES = {
    "schema": {"response_format": json_format(CITY)},
    "choice": {"guided_choice": ['{"city": "Oslo"}', "Bern"]},
    "tool": {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False},
}


def rambles(server, answer):
    """Scripts a model that never ends its thinking by itself."""
    thinks, answers = says(RAMBLING, after=OPEN), says(answer, after="</think>\n\n")
    server.runner.script = lambda context: (answers if b"</think>" in text_of(context) else thinks)(context)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"max_tokens": 256}, False),
        ({"max_tokens": 512}, True),
        ({"max_tokens": 80, "enable_thinking": True}, True),
        ({"max_tokens": 80, "thinking_budget": 10_000}, True),
    ],
)
def test_thinking_ends_in_time_for_a_constrained_answer(thinker, shape, fields, thinks):
    rambles(thinker, CALL if shape == "tool" else '{"city": "Oslo"}')
    choice = thinker.choice(**SHAPES[shape], **fields)
    message = choice["message"]
    answer = message["tool_calls"][0]["function"]["arguments"] if shape == "tool" else message["content"]
    assert (answer, "reasoning_content" in message) == ('{"city": "Oslo"}', thinks)
    assert choice["finish_reason"] != "length"


def test_without_a_constraint_thinking_may_use_the_whole_limit(thinker):
    rambles(thinker, "Oslo")
    choice = thinker.choice(max_tokens=20)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"response_format": json_format(CITY)}, '"required":["city"]'),
        ({"guided_choice": ["Bern", "Oslo"]}, '["Bern", "Oslo"]'),
        ({"guided_regex": "Os+lo"}, "Os+lo"),
        ({"guided_grammar": 'start: "Oslo"'}, 'start: "Oslo"'),
    ],
)
def test_only_a_model_that_thinks_is_shown_its_constraint(thinker, fields, text):
    def is_shown(**more):
        thinker.choice(**fields, **more, max_tokens=1)
        return text in thinker.prompt

    assert is_shown(enable_thinking=True)
    assert not is_shown(enable_thinking=False) and not is_shown(enable_thinking=True, show_schema=False)


@pytest.mark.parametrize(("setting", "ending", "other"), [("off", CLOSED, OPEN), ("on", OPEN, CLOSED)])
def test_the_servers_default_holds_on_each_route_until_a_request_says_otherwise(setting, ending, other):
    with scripted_server(THINKS_AND_CALLS, thinking=setting) as server:
        for path, field in (CHAT, "messages"), ("/v1/responses", "input"), ("/v1/messages", "messages"):
            server.post(path, **{field: HELLO}, max_tokens=1)
            assert server.prompt.endswith(ending)
            server.post(path, **{field: HELLO}, max_tokens=1, enable_thinking=setting == "off")
            assert server.prompt.endswith(other)


def test_a_template_gets_the_nearest_effort_that_it_takes_and_keeps_its_default_system_prompt():
    lead = """
    {%- set effort = reasoning_effort | default('xhigh') %}
    {%- if effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('Unknown effort') }}{% endif %}
    {{- 'Effort: ' + effort }}
    {%- if messages[0].role != 'system' %}{{ '<|im_start|>system\\nThink first.<|im_end|>\\n' }}{% endif %}"""
    with scripted_server(lead + THINKS_AND_CALLS) as server:
        for asked, given in ("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh"):
            server.choice(reasoning_effort=asked, response_format=json_format(CITY), max_tokens=1)
            assert server.prompt.startswith(f"Effort: {given}<|im_start|>system\nThink first.\n\nAnswer in")
