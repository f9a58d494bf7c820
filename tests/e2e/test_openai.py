from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.e2e.tasks import EXTRACT, NAME, QUESTION, REPORT, Forecast, Person, Weather, user

ASK = {"model": NAME, "temperature": 0}
TOOLS = [openai.pydantic_function_tool(Weather, name="get_weather")]
ONE_CALL = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}


@pytest.fixture
def client(openai_variables):
    with openai.OpenAI(max_retries=0) as client:
        yield client


def test_chat_parse(client):
    reply = client.chat.completions.parse(**ASK, messages=user(EXTRACT), response_format=Person)
    assert isinstance(reply.choices[0].message.parsed, Person)


def test_chat_stream(client):
    with client.chat.completions.stream(**ASK, messages=user(EXTRACT), response_format=Person) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        assert stream.get_final_completion().choices[0].message.parsed == Person.model_validate_json(text)


def test_chat_tool_loop(client):
    messages = user(QUESTION)
    asked = client.chat.completions.parse(**ASK, **ONE_CALL, messages=messages).choices[0]
    (call,) = asked.message.tool_calls
    assert asked.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Weather)
    messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": REPORT}]
    answered = client.chat.completions.parse(**ASK, messages=messages, response_format=Forecast)
    assert isinstance(answered.choices[0].message.parsed, Forecast)


def test_responses_parse(client):
    assert isinstance(client.responses.parse(**ASK, input=EXTRACT, text_format=Person).output_parsed, Person)


def test_responses_stream(client):
    with client.responses.stream(**ASK, input=EXTRACT, text_format=Person) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert stream.get_final_response().output_parsed == Person.model_validate_json(text)


def test_responses_tool_loop(client):
    asked = client.responses.parse(**ASK, **ONE_CALL, input=QUESTION)
    (call,) = asked.output
    assert isinstance(call.parsed_arguments, Weather)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
    answered = client.responses.parse(**ASK, input=[*user(QUESTION), call, result], text_format=Forecast)
    assert isinstance(answered.output_parsed, Forecast)
    recalled = client.responses.parse(
        **ASK, input=[result], previous_response_id=asked.id, text_format=Forecast
    )
    assert recalled.usage.input_tokens == answered.usage.input_tokens


def test_many_requests_at_once_each_get_their_own_answer(client):
    def answer(age):
        only = {"structured_outputs": {"regex": f"{age} years"}}
        reply = client.chat.completions.create(**ASK, messages=user(EXTRACT), extra_body=only)
        return reply.choices[0].message.content

    ages = range(40, 52)
    with ThreadPoolExecutor(len(ages)) as pool:
        assert list(pool.map(answer, ages)) == [f"{age} years" for age in ages]
