import json
import socket
import threading

import pytest

from formwork.server.bench.client import BenchOptions, measure
from formwork.server.bench.workload import BenchError, Case
from tests.server.bench.peer import completion, delta, events, peer

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def case(prompt, schema=SCHEMA, expected=None):
    return Case(messages=[{"role": "user", "content": prompt}], schema=schema, expected=expected)


def prompt_of(body):
    return body["messages"][0]["content"]


def echo(body):
    return completion(prompt_of(body), completion_tokens=6, completion_tokens_details={"forward_passes": 2})


async def test_only_valid_replies_count():
    replies = {
        "right": completion('{"a": 1, "b": [true, "x"]}'),
        "half right": completion('{"a": 1.0, "b": [1, "y"]}'),
        "invalid": completion('{"a": "1", "b": [true, "x"]}'),
        "cut off": completion('{"a": 1', "length"),
        "NaN": completion('{"a": 1, "b": NaN}'),
        "refused": (400, '{"error": {"message": "No"}}'),
        "a web page": (200, "<html>"),
    }
    cases = [case(prompt, expected={"a": 1, "b": [True, "x"]}) for prompt in replies]
    with peer(lambda body: replies.get(prompt_of(body), completion("true"))) as server:
        report = await measure(server.url, cases, BenchOptions())

    assert (report.model, report.requests, report.valid, report.validity) == ("peer", 7, 2, 2 / 7)
    assert report.docs_per_s == 2 / report.seconds
    assert report.field_accuracy == 4 / 21
    assert report.tokens_per_s is report.tokens_per_pass is report.first_token is None
    assert report.failures == {
        "breaks the schema": 1,
        "cut off by the token limit": 1,
        "not JSON": 1,
        "HTTP 400: No": 1,
        "not a chat completion": 1,
    }


async def test_requests_carry_the_limits_the_schema_and_the_extra_fields():
    options = BenchOptions(model="named", temperature=0.5, extra={"speculate": False})
    with peer(echo) as server:
        report = await measure(server.url, [case('{"a": 1}'), case("Hello", schema=None)], options)

    warm_up, structured, free = server.bodies
    assert warm_up["response_format"]["json_schema"]["schema"] == {"type": "boolean"}
    assert structured["response_format"]["json_schema"] == {
        "name": "record",
        "strict": True,
        "schema": SCHEMA,
    }
    assert structured["max_tokens"] == 512
    assert free == {
        "model": "named",
        "messages": [{"role": "user", "content": "Hello"}],
        "temperature": 0.5,
        "max_tokens": 64,
        "speculate": False,
    }
    assert (report.valid, report.tokens_per_doc, report.tokens_per_pass) == (2, 6, 3)
    assert report.field_accuracy is None


async def test_as_many_requests_are_in_flight_as_were_asked_for():
    together = threading.Barrier(3, timeout=20)

    def answer(body):
        if prompt_of(body).startswith("{"):
            together.wait()
        return echo(body)

    cases = [case(json.dumps({"a": n}), expected={"a": n}) for n in range(6)]
    with peer(answer) as server:
        report = await measure(server.url, cases, BenchOptions(concurrency=3))
    assert (report.valid, report.field_accuracy) == (6, 1)


async def test_streams_are_folded_and_timed():
    usage = {"choices": [], "usage": {"completion_tokens": 4}}
    replies = {
        "whole": events(delta(""), delta('{"a": 1, "b": "\u2028'), delta('"}', "stop"), usage),
        "fails": events(delta('{"a": 1}'), {"error": {"message": "Out of retries"}}),
        "breaks off": events(delta('{"a": 1}')),
    }
    with peer(lambda body: replies.get(prompt_of(body), (400, ""))) as server:
        report = await measure(server.url, [case(prompt) for prompt in replies], BenchOptions(stream=True))

    assert server.bodies[1]["stream_options"] == {"include_usage": True}
    assert (report.valid, report.tokens_per_doc) == (1, 4)
    assert report.failures == {"Out of retries": 1, "ended without a finish_reason": 1}
    assert 0 < report.first_token.p50 <= report.latency.p50


@pytest.mark.parametrize("form", ["{}/", "{}/v1", "{}/v1/", "{}/v1/chat/completions", "no scheme"])
async def test_the_url_is_taken_as_people_write_it(form):
    with peer(echo) as server:
        url = server.url.removeprefix("http://") if form == "no scheme" else form.format(server.url)
        assert (await measure(url, [case('{"a": 1}')], BenchOptions())).valid == 1


async def test_the_key_is_sent_and_a_wrong_one_is_an_error():
    cases = [case('{"a": 1}')]
    with peer(echo, key="sesame") as server:
        assert (await measure(server.url, cases, BenchOptions(api_key="sesame"))).valid == 1
        for model in (None, "named"):
            with pytest.raises(BenchError, match="HTTP 401: Wrong key"):
                await measure(server.url, cases, BenchOptions(api_key="barley", model=model))


async def test_a_server_that_is_not_there_is_an_error():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(BenchError, match="can't reach"):
            await measure(f"http://127.0.0.1:{not_listening.getsockname()[1]}", [case("")], BenchOptions())
