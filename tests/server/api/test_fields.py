"""Which fields are refused, which are ignored, and what becomes of a body that is not clean JSON."""

import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formwork.server import limits
from formwork.server.api.anthropic.body import MessagesBody
from formwork.server.api.openai.chat import ChatBody
from formwork.server.api.openai.responses.body import ResponseBody
from tests.server.scripting import CHAT, CITY, HELLO, WEATHER, json_format, refusal

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
REFUSED = [
    ({"messages": []}, "messages"),
    ({"messages": None}, "messages"),
    ({"messages": [{"content": "x"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    ({"messages": [*HELLO, {"role": "function", "content": "x"}]}, "messages[1].role"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content"),
    ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": 2}, "top_p"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"min_tokens": 9, "max_tokens": 2}, "min_tokens"),
    ({"n": limits.CHOICES + 1}, "n"),
    ({"stop": ["x"] * (limits.STOP_STRINGS + 1)}, "stop"),
    ({"stop": ["x", 1]}, "stop[1]"),
    ({"logit_bias": {"999999": 1}}, "logit_bias"),
    ({"logit_bias": {"word": 1}}, "logit_bias.word"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools[0]"),
    ({"tools": [{"name": "f", "input_schema": CITY}]}, "tools[0]"),
    ({"tools": [WEATHER, WEATHER]}, "tools"),
    ({"tools": [WEATHER], "tool_choice": {"type": "allowed_tools"}}, "tool_choice.tools"),
    ({"tools": [{"type": "funktion", "function": WEATHER}]}, "tools[0]"),
    ({"structured_outputs": {"quote": True}}, "structured_outputs.quote"),
    ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
    ({"tools": [WEATHER], "regex": "a"}, "regex"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"type": "text", "schema": CITY}}, "response_format"),
    ({"response_format": {"type": "json_schema", "json_schema": CITY}}, "response_format.json_schema.type"),
    ({"response_format": json_format(CITY), "guided_regex": "a"}, "guided_regex"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
    ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    ({"structured_outputs": {"regex": "a", "whitespace": "compact"}}, "structured_outputs.whitespace"),
    ({"guided_json": "{not json"}, "guided_json"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
    *(
        ({name: value}, name)
        for name, value in {
            "audio": {"voice": "x"},
            "modalities": ["text", "audio"],
            "functions": [WEATHER],
            "function_call": "auto",
            "web_search_options": {},
            "moderation": {"model": "x"},
            "best_of": 2,
            "repeat_penalty": 1.1,
            "text": {"format": {"type": "json_object"}},
            "format": "json",
            "guided_whitespace_pattern": " ",
            "output_schema": CITY,
            "extra_body": {"regex": "a"},
            "temprature": 0,
        }.items()
    ),
]


@pytest.mark.parametrize(("fields", "param"), REFUSED, ids=[param for _, param in REFUSED])
def test_a_bad_field_is_refused_by_name_even_when_streaming(server, fields, param):
    assert refusal(server.chat(**fields, stream=True))["param"] == param


def test_harmless_fields_and_neutral_values_change_nothing(server):
    server.choice()
    harmless = {
        **dict.fromkeys(["service_tier", "prompt_cache_key"], "x"),
        **dict.fromkeys(["prompt_cache_retention", "reasoning_effort", "verbosity"], "low"),
        **{"metadata": {"a": "b"}, "store": True, "prompt_cache_options": {"a": 1}, "cache_prompt": True},
        **{"stream_options": {"include_obfuscation": False}, "modalities": ["text"], "functions": []},
        **{"best_of": 1, "top_k": -1, "logprobs": False, "tools": [], "grammar": "", "ignore_eos": False},
        **{"response_format": {"type": "text"}, "guided_decoding_backend": "xgrammar", "on_length": "close"},
    }
    server.choice(**harmless)
    server.choice(**{name: None for name in ChatBody.model_fields if name not in ("messages", "temperature")})
    server.choice(messages=[{"role": "user", "content": [{"type": "text", "text": "Hello"}], "odd": 1}])
    assert server.requests[-4:] == [server.requests[-4]] * 4


def raw(members="", content="Hello"):
    message = f'{{"role": "user", "content": "{content}"}}'
    return f'{{"temperature": 0,\r\n"messages": [{message}]{members}}}'.encode()


def test_a_bom_and_a_missing_content_type_are_fine(server):
    reply = server.http.post(CHAT, content=codecs.BOM_UTF8 + raw() + b"\r\n\r\n")
    assert reply.json()["choices"][0]["message"]["content"] == "Hello there."


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "JSON"),
        (b"[]", "must be a JSON object"),
        (raw()[:-1], "line 2"),
        (raw(', "guided_choice": ["\\ud83d"]'), "`guided_choice` holds a lone surrogate"),
        (raw(content="é").decode().encode("latin-1"), "UTF-8"),
        (raw(', "top_p": NaN'), "line 2"),
        (raw(', "top_p": 1e999'), "top_p"),
        (raw(', "guided_json": {"maximum": 1e999}'), "too large"),
        (raw(', "seed": ' + "9" * 5000), "line 2"),
        (raw(', "guided_json": ' + '{"items":' * 30_000 + "{}" + "}" * 30_000), "200 levels"),
        (raw(', "stop": ' + json.dumps([0] * 1_000_000)), "stop"),
        (raw("".join(f', "k{index}": 0' for index in range(200))), "200 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_cant_be_read_gets_the_cause(server, body, cause):
    assert cause in refusal(server.http.post(CHAT, content=body))["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit_is_refused(server, chunked):
    body = raw(content="x" * limits.BODY_BYTES)
    error = refusal(server.http.post(CHAT, content=iter([body]) if chunked else body), 413)
    assert str(limits.BODY_BYTES) in error["message"]


WORDS = st.sampled_from(["type", "role", "content", "text", "function", "name", "id", "user", "schema"])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("path", "model"), [(CHAT, ChatBody), ("/v1/responses", ResponseBody), ("/v1/messages", MessagesBody)]
)
def test_no_value_of_any_field_gives_a_500(server, path, model):
    prompt = {model.PROMPT_FIELD: HELLO, "max_completion_tokens": 1}

    @settings(max_examples=100)
    @given(st.sampled_from(sorted(model.model_fields.keys() - {"max_completion_tokens", "n"})), ANY_JSON)
    def check(name, value):
        assert server.post(path, **prompt | {name: value}).status_code in (200, 400)

    check()
