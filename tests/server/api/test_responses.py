import itertools

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from formwork.server.api.store import Store, Stored
from tests.server.scripting import WEATHER, events_of, refusal

PATH = "/v1/responses"
TOOLS = [{"type": "function", **WEATHER, "description": None}]
OSLO = '{"tool": "weather", "arguments": {"city": "Oslo"}}'
TEXT_STEPS = ["content_part.added", "output_text.delta", "output_text.done", "content_part.done"]
CALL_STEPS = ["function_call_arguments.delta", "function_call_arguments.done"]
EVENT = TypeAdapter(ResponseStreamEvent)


class Place(BaseModel):
    city: str


def without_ids(output):
    return [{key: value for key, value in item.items() if not key.endswith("id")} for item in output]


def test_the_sdk_parses_and_streams_a_typed_answer(server):
    server.say('{"city": "Oslo"}')
    ask = {
        "model": "any",
        "input": "Where?",
        "instructions": "Be brief.",
        "temperature": 0,
        "text_format": Place,
    }
    assert server.client.responses.parse(**ask).output_parsed == Place(city="Oslo")
    assert server.prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhere?")
    with server.client.responses.stream(**ask) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Oslo")


@pytest.mark.parametrize(
    ("said", "items"),
    [("Hello there.", [TEXT_STEPS]), ("", [TEXT_STEPS]), (f"One moment.\n{OSLO}", [TEXT_STEPS, CALL_STEPS])],
)
def test_the_stream_has_every_event_in_order_and_folds_to_the_whole(server, said, items):
    server.say(said)
    response = server.post(PATH, input="Hi", tools=TOOLS, stream=True, speculate=False)
    events = events_of(response)
    for event in events:
        EVENT.validate_python(event)
        assert f"event: {event['type']}\n" in response.text
    steps = [kind.removeprefix("response.") for kind, _ in itertools.groupby(e["type"] for e in events)]
    inner = [step for item in items for step in ["output_item.added", *item, "output_item.done"]]
    assert steps == ["created", "in_progress", *inner, "completed"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == output
    for index, item in enumerate(output):
        deltas = [event for event in events if "delta" in event and event["item_id"] == item["id"]]
        assert {event["output_index"] for event in deltas} == {index}
        text = item["arguments"] if "arguments" in item else item["content"][0]["text"]
        assert "".join(event["delta"] for event in deltas) == text
    whole = server.post(PATH, input="Hi", tools=TOOLS).json()
    assert Response.model_validate(whole).status == "completed"
    assert without_ids(whole["output"]) == without_ids(output)


def test_a_cut_off_response_is_incomplete(server):
    last = events_of(server.post(PATH, input="Hi", max_output_tokens=2, stream=True))[-1]
    response = Response.model_validate(last["response"])
    assert (last["type"], response.status) == ("response.incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.output_text, response.usage.output_tokens) == ("Hello there", 2)


def test_every_way_to_give_history_makes_the_same_prompt(server):
    server.say(f"One moment.\n{OSLO}")
    question = {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}
    first = server.post(PATH, input=[question], tools=TOOLS, instructions="Not carried over.").json()
    result = {"type": "function_call_output", "call_id": first["output"][1]["call_id"], "output": "Sleet"}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    server.say("Bring a coat.")
    for history in (
        {"input": [question, *first["output"], result]},
        {"input": [question, *references, result]},
        {"input": [result], "previous_response_id": first["id"]},
    ):
        second = server.post(PATH, tools=TOOLS, **history).json()
    assert server.requests[-3:] == [server.requests[-1]] * 3
    server.post(PATH, input="Thanks", previous_response_id=second["id"])
    turns = ["Weather?", "One moment.", OSLO, "Sleet", "Bring a coat.", "Thanks"]
    assert sorted(turns, key=server.prompt.index) == turns
    assert "carried over" not in server.prompt


def test_an_unknown_or_unstored_id_gets_a_clear_error(server):
    unstored = server.post(PATH, input="Hi", store=False).json()
    error = refusal(server.post(PATH, input="Hi", previous_response_id=unstored["id"]))
    assert error["param"] == "previous_response_id"
    error = refusal(server.post(PATH, input=[{"id": unstored["output"][0]["id"]}]))
    assert error["param"] == "input[0].id" and "store: false" in error["message"]


def test_the_store_forgets_the_oldest_first():
    store = Store("replica7", capacity=5000)
    keys = [store.new_id("resp") for _ in range(10)]
    for key in keys:
        store.put(key, Stored(b"x" * 1000))
    assert keys[0].startswith("resp_replica7_")
    assert all(store.get(key) for key in keys[-3:])
    store.put("larger than the store", Stored(b"x" * 5000))
    assert store.get(keys[-1]) and not store.get(keys[-4])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "compaction_trigger"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "x"}}, "prompt"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(server, fields, param):
    assert refusal(server.post(PATH, **{"input": "Hi"} | fields))["param"] == param


def test_what_agents_send_by_default_is_accepted(server):
    defaults = {"tools": [], "include": [], "reasoning": {"effort": "none"}, "text": {"verbosity": "low"}}
    defaults |= {
        "truncation": "disabled",
        "max_tool_calls": 3,
        "access_programs": {"a": 1},
        "background": False,
    }
    reply = server.post(PATH, input="Hi", token_origins=True, **defaults).json()
    assert "".join(piece["text"] for piece in reply["token_origins"]) == "Hello there."
