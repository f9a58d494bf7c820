"""Anthropic's and TypeSafe's SDKs, and scoring by echo."""

import anthropic
import httpx
import pytest
from typesafe_sdk import Choice, TypeSafeClient

from tests.e2e.tasks import NAME, QUESTION, REPORT, Forecast, Weather, user


def test_anthropic_streamed_tool_then_typed_output(live_server):
    ask = {"model": NAME, "max_tokens": 100, "extra_body": {"temperature": 0}}
    tools = [{"name": "get_weather", "input_schema": Weather.model_json_schema()}]
    choice = {"type": "tool", "name": "get_weather"}
    with anthropic.Anthropic(base_url=live_server.url, api_key="unused", max_retries=0) as client:
        with client.messages.stream(
            **ask, messages=user(QUESTION), tools=tools, tool_choice=choice
        ) as stream:
            (call,) = stream.get_final_message().content
        assert Weather.model_validate(call.input)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": REPORT}
        turns = [*user(QUESTION), {"role": "assistant", "content": [call]}, *user([result])]
        assert isinstance(
            client.messages.parse(**ask, messages=turns, output_format=Forecast).parsed_output, Forecast
        )


def test_a_decision_follows_its_state(live_server):
    questions = {
        "sky": Choice(instructions="What is the weather?", criteria={"snowing": None, "sunny": None})
    }
    with TypeSafeClient(base_url=live_server.url, api_key="unused", timeout=60) as client:
        snowy, sunny = (
            client.system_one(state=state, questions=questions).choices["sky"].probabilities
            for state in (REPORT, REPORT.replace("snowing", "sunny"))
        )
    assert sum(snowy.values()) == pytest.approx(1)
    assert snowy["snowing"] > sunny["snowing"]


def test_echo_scores_a_text_as_generation_did(live_server):
    def complete(**fields):
        body = {"temperature": 0, "logprobs": 1, "echo": True} | fields
        return httpx.post(f"{live_server.url}/v1/completions", json=body, timeout=60).json()["choices"][0]

    generated = complete(prompt="Snow is white, and grass", max_tokens=4)
    scored = complete(prompt=generated["text"], max_tokens=0)["logprobs"]
    assert scored["tokens"] == generated["logprobs"]["tokens"]
    assert scored["token_logprobs"][1:] == pytest.approx(
        generated["logprobs"]["token_logprobs"][1:], abs=0.02
    )
