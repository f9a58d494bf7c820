import math

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from formwork.engine.request import SamplingParams
from tests.server.scripting import CITY, HELLO, events_of, json_format, refusal

UNICODE = "Ünï 日本語 🎉\u2028and\u0085more"


class Place(BaseModel):
    city: str
    people: int


def test_a_reply_has_openais_shape_and_counts(server):
    reply = ChatCompletion.model_validate(server.chat(model="gpt-anything").json())
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("Hello there.", "stop")
    assert reply.model == "SmolLM2-135M-Instruct"
    assert reply.usage.prompt_tokens == len(server.requests[-1].prompt)
    assert reply.usage.completion_tokens == 4
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 4
    assert server.prompt.endswith("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")


def test_a_stream_joins_to_the_whole_reply(server):
    server.say(UNICODE)
    response = server.chat(stream=True, stream_options={"include_usage": True}, speculate=False)
    assert response.text.endswith("data: [DONE]\n\n")
    *chunks, last = [ChatCompletionChunk.model_validate(event) for event in events_of(response)]
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == UNICODE
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert last.choices == []
    assert last.usage.completion_tokens == server.chat().json()["usage"]["completion_tokens"]
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_the_sdk_parses_and_streams_a_typed_answer(server):
    server.say('{"city": "Oslo", "people": 7}')
    ask = {"model": "any", "messages": HELLO, "response_format": Place, "temperature": 0}
    whole = server.client.chat.completions.parse(**ask)
    with server.client.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion()
    assert (
        whole.choices[0].message.parsed == streamed.choices[0].message.parsed == Place(city="Oslo", people=7)
    )
    with pytest.raises(openai.LengthFinishReasonError):
        server.client.chat.completions.parse(**ask, max_completion_tokens=3)


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_both_spellings_of_the_limit_cut_the_reply(server, field):
    choice = server.choice(**{field: 2})
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Hello there", "length")


@pytest.mark.parametrize("stop", [" the", ["nowhere", " the"], ["", " the"]])
def test_stop_is_a_string_or_a_list(server, stop):
    assert server.choice(stop=stop)["message"]["content"] == "Hello"


def test_options_reach_the_engine(server):
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": -3}
    sampling |= {"presence_penalty": 0.2, "frequency_penalty": -0.3, "repetition_penalty": 1.1}
    others = {"min_tokens": 1, "max_tokens": 2, "coalesce": False, "speculate": False}
    server.choice(**sampling, **others, logit_bias={"5": -100}, logprobs=True, top_logprobs=2)
    request = server.requests[-1]
    assert request.sampling == SamplingParams(**sampling, logit_bias={5: -100}, logprobs=2)
    assert {name: getattr(request, name) for name in others} == others


def test_several_choices_are_indexed_and_share_the_prompt(server):
    reply = server.chat(n=3).json()
    assert [(c["index"], c["message"]["content"]) for c in reply["choices"]] == [
        (index, "Hello there.") for index in range(3)
    ]
    assert reply["usage"]["prompt_tokens"] == len(server.requests[-1].prompt)
    assert reply["usage"]["completion_tokens"] == 12
    with server.client.chat.completions.stream(model="any", messages=HELLO, n=3, temperature=0) as stream:
        assert [c.message.content for c in stream.get_final_completion().choices] == ["Hello there."] * 3


def test_logprob_bytes_join_to_the_content(server):
    server.say('{"city": "東京 🎉"}')
    choice = server.choice(response_format=json_format(CITY), logprobs=True, top_logprobs=3)
    entries = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == choice["message"]["content"]
    for entry in entries:
        assert 1 <= len(entry["top_logprobs"]) <= 3
        assert math.isfinite(entry["logprob"]) and entry["logprob"] <= entry["top_logprobs"][0]["logprob"]


def test_a_long_reply_has_logprobs_for_every_token(server):
    choices = server.chat(n=30, min_tokens=10, max_tokens=10, logprobs=True).json()["choices"]
    assert [len(choice["logprobs"]["content"]) for choice in choices] == [10] * 30


def test_token_origins_join_to_the_text_and_agree_with_usage(server):
    schema = {"type": "object", "properties": {"the_name_of_the_city": {"type": "string"}}}
    server.say('{"the_name_of_the_city": "東京"}')
    ask = {
        "response_format": json_format(schema | {"required": ["the_name_of_the_city"]}),
        "token_origins": True,
    }
    reply = server.chat(**ask, speculate=False).json()
    origins = reply["choices"][0]["token_origins"]
    assert "".join(piece["text"] for piece in origins) == '{"the_name_of_the_city": "東京"}'
    forced = sum(piece["origin"] == "forced" for piece in origins)
    # The stop token is counted, and has no text to show.
    assert 3 < forced == reply["usage"]["completion_tokens_details"]["forced_tokens"] - 1
    chunks = events_of(server.chat(**ask, speculate=False, stream=True))
    assert [piece for chunk in chunks for piece in chunk["choices"][0].get("token_origins", [])] == origins
    plain = server.choice(**ask, speculate=False, coalesce=False)["token_origins"]
    assert {piece["origin"] for piece in plain} == {"sampled"}


def test_a_prediction_saves_passes_and_is_counted(server):
    text = "Seven quiet herons crossed the frozen marsh before any farmer had woken up."
    server.say(text)
    reply = server.chat(prediction={"type": "content", "content": [{"type": "text", "text": text}]}).json()
    details = reply["usage"]["completion_tokens_details"]
    assert reply["choices"][0]["message"]["content"] == text
    assert details["accepted_prediction_tokens"] > 5
    assert details["forward_passes"] < reply["usage"]["completion_tokens"] / 2


def test_cached_tokens_are_kept_apart_by_salt(server):
    def cached(salt):
        return server.chat(cache_salt=salt).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached("first"), cached("second")) == (0, 0)
    assert cached("first") > 20


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [5_000, 500_000])
def test_a_prompt_past_the_context_is_refused_with_the_numbers(server, stream, words):
    error = refusal(server.chat(messages=[{"role": "user", "content": "word " * words}], stream=stream))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")
    assert "4096" in error["message"]


def test_the_model_is_listed_without_a_slash(server):
    assert [model.id for model in server.client.models.list()] == ["SmolLM2-135M-Instruct"]
    assert server.client.models.retrieve("some/other").id == "SmolLM2-135M-Instruct"
