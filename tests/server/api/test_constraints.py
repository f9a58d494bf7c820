import json

import openai
import pytest

from formwork.grammar.constraints import Choice, Dfa, Ebnf, JsonSchema, Lark, Regex
from tests.engine.scripted import encode
from tests.server.scripting import CITY, HELLO, WEATHER, events_of, json_format, refusal

CHECK = "/v1/grammar/check"
TEXT = json.dumps(CITY, separators=(",", ":"))
GRAMMAR = 'root ::= "yes" | "no"'
LARK = 'start: "yes" | "no"'
(YES,) = encode("yes")
SPELLINGS = [
    ({"response_format": json_format(CITY)}, JsonSchema(TEXT, strict=True)),
    ({"response_format": json_format(CITY, strict=None)}, JsonSchema(TEXT)),
    ({"response_format": {"type": "json_object"}}, JsonSchema('{"type":"object"}')),
    ({"response_format": {"type": "json_object", "schema": CITY}}, JsonSchema(TEXT)),
    ({"structured_outputs": {"json_object": True}}, JsonSchema('{"type":"object"}')),
    ({"structured_outputs": {"json": CITY, "whitespace": "indent"}}, JsonSchema(TEXT, whitespace="indent")),
    (
        {"response_format": json_format(CITY), "structured_outputs": {"whitespace": "compact"}},
        JsonSchema(TEXT, strict=True, whitespace="compact"),
    ),
    ({"guided_json": CITY}, JsonSchema(TEXT)),
    ({"guided_json": {}}, JsonSchema("{}")),
    ({"json_schema": json.dumps(CITY, indent=1)}, JsonSchema(TEXT)),
    ({"structured_outputs": {"regex": "y.s"}}, Regex("y.s")),
    ({"guided_regex": "y.s"}, Regex("y.s")),
    ({"regex": "y.s", "response_format": {"type": "text"}}, Regex("y.s")),
    ({"structured_outputs": {"choice": ["yes", "no"]}}, Choice(("yes", "no"))),
    ({"guided_choice": ["yes", "no"]}, Choice(("yes", "no"))),
    ({"structured_outputs": {"grammar": GRAMMAR}}, Ebnf(GRAMMAR)),
    ({"structured_outputs": {"grammar": LARK}}, Lark(LARK)),
    (
        {"response_format": json_format(CITY), "structured_outputs": {"key_order": "any"}},
        JsonSchema(TEXT, strict=True, key_order="any"),
    ),
    *(({name: GRAMMAR}, Ebnf(GRAMMAR)) for name in ("guided_grammar", "ebnf", "grammar")),
    (
        {"structured_outputs": {"dfa": {"start": 0, "accept": [1], "transitions": [[0, YES, 1]]}}},
        Dfa(0, frozenset([1]), ((0, YES, 1),)),
    ),
]


@pytest.mark.parametrize(("fields", "constraint"), SPELLINGS)
def test_every_spelling_is_enforced_on_every_route(server, fields, constraint):
    documents = {"indent": '{\n  "city": "Oslo"\n}', "compact": '{"city":"Oslo"}', "auto": '{"city": "Oslo"}'}
    text = documents[constraint.whitespace] if isinstance(constraint, JsonSchema) else "yes"
    server.say(text)
    answers = [
        server.choice(**fields)["message"]["content"],
        server.post("/v1/completions", prompt="assistant\n", **fields).json()["choices"][0]["text"],
        server.post("/v1/responses", input="Hi", **fields).json()["output"][0]["content"][0]["text"],
    ]
    assert answers == [text] * 3
    assert [request.constraint for request in server.requests[-3:]] == [constraint] * 3
    results = server.post(CHECK, **fields, texts=[text, "nonsense"]).json()["results"]
    assert [result["accepted"] for result in results] == [True, False]


def test_check_gives_offsets_and_what_is_checked_on_close(server):
    tags = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    schema = {"type": "object", "properties": {"tags": tags}, "required": ["tags"]}
    texts = ['{"tags": ["a", "b"]}', '{"tags": 1}', '{"tags": [', '{"tags": ["a", "a"]}']
    reply = server.post(CHECK, response_format=json_format(schema), texts=texts).json()
    assert reply["results"][:3] == [
        {"accepted": True, "offset": None},
        {"accepted": False, "offset": 9},
        {"accepted": False, "offset": 10},
    ]
    assert not reply["results"][3]["accepted"]
    assert reply["checked_on_close"] == ["/properties/tags/uniqueItems"]
    assert reply["compile_ms"] >= 0
    assert refusal(server.post(CHECK, texts=["a"]))["param"] == "response_format"


def test_check_takes_tools(server):
    texts = [f'{{"tool": "weather", "arguments": {{"city": {city}}}}}' for city in ('"Oslo"', 1)]
    reply = server.post(CHECK, tools=[WEATHER], tool_choice="required", texts=texts).json()
    assert [result["accepted"] for result in reply["results"]] == [True, False]
    broken = [{"name": "f", "parameters": {"$ref": "#/missing"}}]
    assert refusal(server.post(CHECK, tools=broken)) == refusal(server.chat(tools=broken))


def test_the_source_is_the_last_user_message_or_the_prompt(server):
    turns = [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "To Oslo"}]
    ask = {"structured_outputs": {"json": CITY, "quote": True}, "max_tokens": 1}
    server.choice(messages=turns, **ask)
    server.post("/v1/responses", input=turns, **ask)
    server.post("/v1/messages", messages=turns, **ask)
    server.post("/v1/completions", prompt=["To Oslo"], **ask)
    server.post("/v1/completions", prompt=encode("To Oslo"), **ask)
    assert [(each.source, each.constraint.quote) for each in server.requests[-5:]] == [("To Oslo", True)] * 5


def test_a_refused_schema_gets_the_same_400_from_check_and_generation(server):
    broken = json_format({"type": "object", "properties": {"a": {"$ref": "#/$defs/missing"}}})
    error = refusal(server.chat(response_format=broken, stream=True))
    assert error == refusal(server.post(CHECK, response_format=broken))
    assert (error["code"], error["param"], error["keyword"]) == (
        "constraint_refused",
        "response_format",
        "$ref",
    )
    assert error["pointer"].startswith("/properties/a")
    assert error["pointer"] in error["message"] and "$ref" in error["message"]


def test_a_constraint_that_cant_be_met_is_a_422_or_an_error_event(server):
    unmeetable = json_format({"type": "string", "pattern": "^(?=.*a)(?!.*a).{1,6}$"})
    server.say('"hello"')
    error = refusal(server.chat(response_format=unmeetable), 422)
    assert (error["code"], error["keyword"]) == ("constraint_unmet", "pattern")
    events = events_of(server.chat(response_format=unmeetable, stream=True))
    assert events[-1] == {"error": error}
    assert not any(event["choices"][0]["finish_reason"] for event in events[:-1])
    with pytest.raises(openai.APIError, match="pattern"):
        ask = {
            "model": "any",
            "input": HELLO,
            "extra_body": {"response_format": unmeetable},
            "temperature": 0,
        }
        list(server.client.responses.create(**ask, stream=True))


def test_on_length_close_gives_a_valid_document_or_a_400(server):
    server.say(json.dumps({"city": "very " * 50}))
    ask = {"response_format": json_format(CITY), "on_length": "close"}
    choice = server.choice(**ask, max_tokens=14)
    assert choice["finish_reason"] == "length"
    assert json.loads(choice["message"]["content"])["city"].startswith("very")
    assert refusal(server.chat(**ask, max_tokens=2, stream=True))["code"] == "constraint_refused"


def test_descriptions_are_shown_unless_the_request_says_otherwise(server):
    schema = CITY | {"properties": {"city": {"type": "string", "description": "Where the user lives"}}}
    ask = {"response_format": json_format(schema), "max_tokens": 1}
    messages = [{"role": "system", "content": "Be exact."}, *HELLO]
    server.choice(**ask, messages=messages)
    system = server.prompt.partition("<|im_end|>")[0]
    assert system.startswith("<|im_start|>system\nBe exact.\n") and "city: Where the user lives" in system
    server.choice(**ask, show_schema=False)
    assert "lives" not in server.prompt
    server.choice(**ask, show_schema=True)
    assert json.dumps(schema, separators=(",", ":")) in server.prompt


def test_descriptions_that_overflow_the_context_name_the_way_out(server):
    ask = {"response_format": json_format(CITY | {"description": "word " * 5000}), "max_tokens": 1}
    assert "show_schema" in refusal(server.chat(**ask))["message"]
    server.choice(**ask, show_schema=False)
