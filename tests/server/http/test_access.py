"""The API key, CORS, request ids, logs and metrics."""

import json
import logging

import pytest

from formwork.server.http.listener import bind, ready_message
from formwork.server.observability.logs import Formatter
from formwork.server.settings import Settings
from tests.server.scripting import CHAT, HELLO, refusal, scripted_server
from tests.waiting import wait_until

KEY = "sésame"
PAGE = "https://app.example"
PREFLIGHT = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
SECRET = [{"role": "user", "content": "a private\nmatter"}]


@pytest.fixture(scope="module")
def guarded():
    with scripted_server(
        api_key=KEY, cors_origins=f"{PAGE}/, https://other.example", log_prompts=True
    ) as served:
        yield served


def bearer(key):
    return {"Authorization": f"Bearer {key}".encode()}


def test_the_key_guards_all_but_health_metrics_and_the_playground(guarded):
    paths = guarded.http.get("/openapi.json", headers=bearer(KEY)).json()["paths"] | {
        "/openapi.json": ["get"]
    }
    assert len(paths) > 9
    for path, methods in paths.items():
        for method in methods:
            for headers in ({}, bearer("wrong"), bearer(KEY + "x")):
                status = guarded.http.request(method, path, headers=headers).status_code
                assert status == (200 if path in ("/health", "/metrics") else 401), path
    assert guarded.http.get("/").status_code == 200
    assert refusal(guarded.chat(), 401)["code"] == "invalid_api_key"
    assert guarded.http.post(CHAT, json={"messages": HELLO, "max_tokens": 1}, headers=bearer(KEY)).is_success


def test_cors_is_off_unless_set(server, guarded):
    allowed = "access-control-allow-origin"
    assert allowed not in server.http.options(CHAT, headers=PREFLIGHT).headers
    assert guarded.http.options(CHAT, headers=PREFLIGHT).headers[allowed] == PAGE
    assert guarded.http.post(CHAT, headers={"Origin": PAGE}).headers[allowed] == PAGE
    assert (
        allowed not in guarded.http.options(CHAT, headers=PREFLIGHT | {"Origin": "https://x.example"}).headers
    )


def logged(caplog, response):
    def find():
        wanted = response.headers["x-request-id"]
        return [each for each in caplog.records if getattr(each, "fields", {}).get("request_id") == wanted]

    wait_until(find)
    (record,) = find()
    return Formatter(as_json=True).format(record)


def test_a_request_is_one_log_line_with_its_id_and_without_its_text(server, guarded, caplog):
    caplog.set_level(logging.INFO, "formwork")
    line = logged(caplog, server.chat(messages=SECRET, stream=True))
    assert json.loads(line).items() >= {"route": CHAT, "status": 200, "completion_tokens": 4}.items()
    refused = logged(caplog, server.chat(messages=SECRET, tool_choice={"name": "private"}))
    assert json.loads(refused)["error"] == "invalid_value"
    assert "private" not in line + refused
    line = logged(caplog, guarded.http.post(CHAT, json={"messages": SECRET, "n": 0}, headers=bearer(KEY)))
    assert json.loads(json.loads(line)["body"])["messages"] == SECRET


@pytest.mark.parametrize(("offered", "adopted"), [("trace-1.a", True), ('a" b', False), ("a" * 200, False)])
def test_a_plain_request_id_is_adopted(server, offered, adopted):
    answered = server.http.get("/health", headers={"x-request-id": offered}).headers["x-request-id"]
    assert answered == offered if adopted else answered.startswith("req_")


def test_unknown_routes_get_openais_shape_and_no_label_of_their_own(server):
    assert "/v1" in refusal(server.http.post("/chat/completions"), 404)["message"]
    assert refusal(server.http.get(CHAT), 405)["code"] == "not_found"
    server.http.get("/v1/models/some-name")
    page = server.http.get("/metrics").text
    assert '"/chat/completions"' not in page and "some-name" not in page


def test_metrics_follow_a_request(server):
    counts = ["prompt_tokens_total", "generation_tokens_total", "forward_passes_total"]
    counts += ["time_to_first_token_seconds_count", "e2e_request_latency_seconds_count"]
    counts += ["inter_token_latency_seconds_count"]

    def read():
        return [*map(server.metric, counts), server.metric("request_success_total", finished_reason="length")]

    before = read()
    usage = server.chat(max_tokens=3, speculate=False).json()["usage"]
    assert [new - old for new, old in zip(read(), before, strict=True)] == [
        usage["prompt_tokens"],
        3,
        3,
        1,
        1,
        2,
        1,
    ]


def test_a_port_is_taken_from_the_moment_it_is_bound():
    with bind("127.0.0.1", 0) as first, pytest.raises(SystemExit, match="can't listen"):
        bind(*first.getsockname())


def test_an_empty_key_variable_gets_a_warning(monkeypatch):
    monkeypatch.delenv("FORMWORK_API_KEY", raising=False)
    assert "Warning" not in ready_message("URL", Settings())
    monkeypatch.setenv("FORMWORK_API_KEY", "")
    assert "FORMWORK_API_KEY is empty" in ready_message("URL", Settings())
    assert "Warning" not in ready_message("URL", Settings(api_key=KEY))
