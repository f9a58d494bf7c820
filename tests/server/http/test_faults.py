"""Overload, clients that leave, shutdown, and an engine that fails."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from formwork.grammar.errors import InvalidDocument
from formwork.server import limits
from tests.engine.scripted import text_of
from tests.server.scripting import CHAT, CITY, HELLO, events_of, refusal, scripted_server
from tests.waiting import wait_until

ENDLESS = {"messages": HELLO, "min_tokens": 4000, "speculate": False}


@pytest.fixture(scope="module")
def narrow():
    with scripted_server(seconds_a_pass=0.02, max_running=1, max_waiting=1) as served:
        yield served


@contextmanager
def connected(server, **body):
    """A client that sends a request, reads nothing, and leaves at the end of the block."""
    content = json.dumps(body).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n"
    with socket.create_connection(server.address) as connection:
        connection.sendall(head.encode() + content)
        yield


def wait_for_load(server, running, waiting):
    names = ("num_requests_running", "num_requests_waiting")
    wait_until(lambda: tuple(map(server.metric, names)) == (running, waiting))


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_429_and_clients_that_leave_free_it(narrow, stream):
    left = narrow.metric("request_failure_total", code="client_left")
    with connected(narrow, **ENDLESS, stream=stream, regex="[a-z]+"):
        wait_for_load(narrow, 1, 0)
        wait_until(lambda: narrow.metric("grammar_matchers_checked_out") == 1)
        assert narrow.metric("kv_cache_usage_perc") > 0
        with connected(narrow, **ENDLESS, stream=stream):
            wait_for_load(narrow, 1, 1)
            response = narrow.chat(stream=stream)
            assert refusal(response, 429)["code"] == "overloaded"
            assert response.headers["retry-after"] == "1"
        wait_for_load(narrow, 1, 0)
    wait_for_load(narrow, 0, 0)
    assert narrow.metric("kv_cache_usage_perc") == narrow.metric("grammar_matchers_checked_out") == 0
    assert narrow.metric("request_failure_total", code="client_left") == left + 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_during_a_compile_is_dropped(narrow, monkeypatch, stream):
    monkeypatch.setattr(narrow.engine.compiler, "compile", lambda _: asyncio.Event().wait())
    with connected(narrow, messages=HELLO, guided_json=CITY, stream=stream):
        wait_for_load(narrow, 0, 1)
    wait_for_load(narrow, 0, 0)


def test_a_reader_that_stalls_is_dropped(server, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.2)
    # Each event is made larger than the sockets' buffers, so that the second one can't be sent.
    monkeypatch.setattr("formwork.server.http.exchange._frame", lambda *_: b" " * 2**24)
    left = server.metric("request_failure_total", code="client_left")
    with connected(server, **ENDLESS, stream=True):
        wait_until(lambda: server.metric("request_failure_total", code="client_left") == left + 1)
        wait_for_load(server, 0, 0)


def test_a_large_prompt_is_tokenized_while_others_are_served(server, monkeypatch):
    started, release = threading.Event(), threading.Event()
    apply_template = server.engine.tokenizer.apply_chat_template

    def slow_when_large(messages, **options):
        if len(messages[0]["content"]) > 1000:
            started.set()
            assert release.wait(20)
        return apply_template(messages, **options)

    monkeypatch.setattr(server.engine.tokenizer, "apply_chat_template", slow_when_large)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(server.chat, messages=[{"role": "user", "content": "word " * 20_000}])
        assert started.wait(20)
        assert server.choice()["message"]["content"] == "Hello there."
        assert not large.done()
        release.set()
        assert refusal(large.result())["code"] == "context_length_exceeded"


def test_shutdown_stops_admission_finishes_what_it_can_and_fails_the_rest():
    with scripted_server(seconds_a_pass=0.02, shutdown_seconds=3) as server, ThreadPoolExecutor() as pool:
        draining = threading.Event()
        server.runner.before_pass = lambda _: draining.wait(20)
        endless = pool.submit(server.chat, **ENDLESS, stream=True)
        short = pool.submit(server.chat, min_tokens=3, max_tokens=3, speculate=False)
        wait_until(lambda: len(server.requests) == 2)
        server.stop()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        draining.set()
        assert refusal(server.chat(), 503)["code"] == "unavailable"
        assert short.result().json()["usage"]["completion_tokens"] == 3
        assert events_of(endless.result())[-1]["error"]["code"] == "unavailable"


def test_when_the_engine_dies_clients_get_an_error_and_health_fails():
    with scripted_server() as server:
        assert server.http.get("/health").status_code == 200
        server.runner.before_pass = lambda _: 1 / 0
        assert refusal(server.chat(), 503)["type"] == "server_error"
        assert server.http.get("/health").status_code == 503
        assert server.metric("engine_healthy") == 0


def test_nan_logits_fail_that_request_alone(server):
    script = server.runner.script
    server.runner.script = lambda context: script(context) * (np.nan if b"poison" in text_of(context) else 1)
    error = refusal(server.chat(messages=[{"role": "user", "content": "poison"}]), 500)
    assert error["code"] == "engine_error"
    assert server.choice()["message"]["content"] == "Hello there."


@pytest.mark.parametrize(
    ("fault", "code"),
    [(InvalidDocument("Not valid", "/a", "type"), "invalid_document"), (KeyError(), "internal_error")],
)
def test_a_fault_of_ours_is_an_error_and_a_metric(server, monkeypatch, fault, code):
    def raise_fault(*_):
        raise fault

    monkeypatch.setattr("formwork.server.updates.ChoiceReader.read", raise_fault)
    assert refusal(server.chat(), 500)["code"] == code
    assert events_of(server.chat(stream=True))[-1]["error"]["code"] == code
    failed = events_of(server.post("/v1/responses", input="Hi", stream=True))[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "server_error")
    assert server.metric("request_failure_total", code=code) == 3
    wait_for_load(server, 0, 0)
