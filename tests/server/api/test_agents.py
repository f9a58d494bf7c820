"""What coding agents send on Responses, and the errors that agents act on."""

import json

import openai
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.scripting import HELLO, WEATHER, events_of, refusal

PATH = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
FUNCTION = {"type": "function", **WEATHER}
CLOCK = {"type": "function", "name": "clock"}
NAMESPACE = {"type": "namespace", "name": "sky", "description": "About the sky.", "tools": [FUNCTION]}
PATCH = {"type": "custom", "name": "patch"}
SEARCH = {"type": "web_search"}


def call(name, **arguments):
    return json.dumps({"tool": name, "arguments": arguments}, ensure_ascii=False)


def streamed(server, **fields):
    events = events_of(server.post(PATH, **{"input": "Hi", "stream": True, "speculate": False} | fields))
    for event in events:
        EVENT.validate_python(event)
    return events, Response.model_validate(events[-1]["response"])


def test_a_function_in_a_namespace_is_called_and_answered(server):
    server.say(call("sky__weather", city="Oslo"))
    _, response = streamed(server, tools=[FUNCTION, NAMESPACE])
    (item,) = response.output
    assert (item.namespace, item.name, item.arguments) == ("sky", "weather", '{"city": "Oslo"}')
    assert "About the sky." in server.prompt
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "Sleet"}
    streamed(server, tools=[NAMESPACE], previous_response_id=response.id, input=[result])
    assert call("sky__weather", city="Oslo") in server.prompt


def test_a_custom_tool_streams_its_input_as_plain_text(server):
    text = '*** Begin\n+print("é\\n")\n*** End'
    server.say(call("patch", input=text))
    events, response = streamed(server, tools=[PATCH])
    (item,) = response.output
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert (item.type, item.input) == ("custom_tool_call", text)
    assert len(deltas) > 3 and "".join(deltas) == text
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Applied"}
    streamed(server, tools=[PATCH], input=[*HELLO, item.model_dump(), result])
    assert server.prompt.index(call("patch", input=text)) < server.prompt.index("Applied")


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [("regex", r'go\n"(left|up)"'), ("lark", 'start: "go\\n\\"" ("left" | "up") "\\""')],
)
def test_a_custom_tools_grammar_is_enforced(server, syntax, definition):
    tool = PATCH | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    server.say(call("patch", input="Anything I like"))
    _, response = streamed(server, tools=[tool], tool_choice=PATCH)
    assert response.output[0].input in ('go\n"left"', 'go\n"up"')


def test_a_hosted_tool_is_left_out_and_reported_unless_it_is_required(server):
    _, response = streamed(server, tools=[SEARCH, FUNCTION])
    assert (response.omitted_tools, [tool.name for tool in response.tools]) == (["web_search"], ["weather"])
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [SEARCH]}
    for tools, choice in [
        ([SEARCH], "required"),
        ([SEARCH, FUNCTION], SEARCH),
        ([SEARCH, FUNCTION], allowed),
    ]:
        error = refusal(server.post(PATH, input="Hi", tools=tools, tool_choice=choice))
        assert error["param"] == "tool_choice" and "web_search" in error["message"]


def test_allowed_tools_narrow_the_calls_on_both_routes(server):
    server.say(call("weather", city="Oslo"))
    allowed = {"mode": "required", "tools": [CLOCK]}
    ask = {"tools": [FUNCTION, CLOCK], "parallel_tool_calls": False}
    _, response = streamed(server, **ask, tool_choice={"type": "allowed_tools", **allowed})
    allowed["tools"] = [{"type": "function", "function": {"name": "clock"}}]
    choice = server.choice(**ask, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert response.output[0].name == choice["message"]["tool_calls"][0]["function"]["name"] == "clock"


def test_a_null_keyword_in_a_tool_is_absent_but_a_null_value_stays(server):
    inner = {"type": "object", "properties": None, "default": {"required": None}}
    parameters = {"type": "object", "properties": {"required": inner}, "required": None}
    server.choice(tools=[{"name": "f", "parameters": parameters}])
    assert json.loads(server.requests[-1].constraint.tools[0].parameters) == {
        "type": "object",
        "properties": {"required": {"type": "object", "default": {"required": None}}},
    }


def test_truncation_drops_the_oldest_turns_and_keeps_calls_with_their_results(server):
    items = [{"role": "user", "content": "Old " + "word " * 1000}, {"role": "assistant", "content": "Stale"}]
    items.append({"role": "user", "content": "The task"})
    for step in range(5):
        items.append(
            {"type": "function_call", "call_id": str(step), "name": f"step{step}", "arguments": "{}"}
        )
        items.append({"type": "function_call_output", "call_id": str(step), "output": "word " * 1000})
    ask = {"input": items, "instructions": "The rules"}
    assert refusal(server.post(PATH, **ask))["code"] == "context_length_exceeded"
    reply = server.post(PATH, **ask, truncation="auto").json()
    marks = ["Old", "Stale", "The rules", "The task", *(f"step{step}" for step in range(5))]
    assert [mark for mark in marks if mark in server.prompt] == [*marks[2:4], *marks[6:]]
    assert reply["dropped_messages"] == 6
    counted = server.client.responses.input_tokens.count(**ask, truncation="auto")
    assert counted.input_tokens == reply["usage"]["input_tokens"]


def test_logprobs_cover_the_text_and_not_the_call_after_it(server):
    server.say("One moment.\n" + call("weather", city="Oslo"))
    ask = {"tools": [FUNCTION], "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    events, response = streamed(server, **ask)
    part = response.output[0].content[0]
    assert "".join(entry.token for entry in part.logprobs) == part.text
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}
    deltas = [entry for each in events if each["type"].endswith("text.delta") for entry in each["logprobs"]]
    whole = server.post(PATH, input="Hi", **ask).json()["output"][0]["content"][0]["logprobs"]
    assert deltas == whole == [entry.model_dump() for entry in part.logprobs]


def test_a_response_is_retrieved_until_it_is_deleted(server):
    responses = server.client.responses
    made = responses.create(model="any", input="Hi", temperature=0)
    assert responses.retrieve(made.id) == made
    responses.delete(made.id)
    for gone in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError):
            gone(made.id)
    error = refusal(server.post(PATH, input="Hi", previous_response_id=made.id))
    assert error["code"] == "previous_response_not_found"
    assert refusal(server.post(PATH, input=[{"id": made.output[0].id}]))["code"] == "not_stored"


@pytest.mark.parametrize("words", [5000, 50_000])
@pytest.mark.parametrize("use_responses_api", [False, True])
def test_an_overflow_is_worded_as_clients_expect(server, words, use_responses_api):
    model = ChatOpenAI(
        model="any", base_url=f"{server.url}/v1", api_key="none", use_responses_api=use_responses_api
    )
    with pytest.raises(ContextOverflowError, match="This model's maximum context length is 4096 tokens"):
        model.invoke("word " * words)


@pytest.mark.parametrize(
    ("path", "advice"),
    [("/v1/embeddings", "embedding server"), ("/v1/files/a", "inline"), ("/v1/batches", "formwork batch")],
)
def test_a_route_that_is_not_served_says_what_to_use(server, path, advice):
    assert advice in refusal(server.http.post(path), 404)["message"]
