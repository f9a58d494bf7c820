"""What one caller can learn of another's requests: cached tokens, drafts and stored responses."""

import secrets

import pytest

from tests.server.scripting import CHAT, THINKS_AND_CALLS, WEATHER, refusal, scripted_server

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = [CHAT, RESPONSES, MESSAGES]
SECRET = "My account number is 4417 1234 5678 9113, and I live at 12 Harbour Street."
BLOCK = 4


@pytest.fixture(scope="module")
def shared():
    with scripted_server(THINKS_AND_CALLS, api_key=["red", "blue"]) as served:
        yield served


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def cached(server, path, system, headers, **fields):
    """How many tokens of a conversation with a secret come from the cache."""
    turns = [{"role": "user", "content": SECRET}]
    tool = {"name": "weather", "input_schema": WEATHER["parameters"]}
    body = {
        CHAT: {"messages": [{"role": "system", "content": system}, *turns], "tools": [WEATHER]},
        RESPONSES: {"instructions": system, "input": turns, "tools": [WEATHER]},
        MESSAGES: {"system": system, "messages": turns, "tools": [tool]},
        "/v1/completions": {"prompt": system + SECRET},
    }[path]
    usage = server.http.post(path, json=body | fields | {"max_tokens": 1}, headers=headers).json()["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


def tokens_before_secret(server):
    tokens, decode = server.requests[-1].prompt, server.engine.tokenizer.decode
    return next(count for count in range(len(tokens)) if decode(tokens[: count + 1]).endswith("My"))


@pytest.mark.parametrize("path", [*ROUTES, "/v1/completions"])
def test_keys_share_no_prefix_whether_or_not_they_are_required(shared, server, path):
    for served in (shared, server):
        system = f"Rules {secrets.token_hex()}."
        salt = {"cache_salt": system}
        assert cached(served, path, system, bearer("red"), **salt) == 0
        assert cached(served, path, system, bearer("blue"), **salt) == 0
        assert cached(served, path, system, {"x-api-key": "red"}, **salt) > tokens_before_secret(served)


def test_a_wrong_key_beside_a_right_one_is_not_the_tenant(shared):
    cached(shared, CHAT, "Two headers.", bearer("red"))
    assert cached(shared, CHAT, "Two headers.", bearer("x") | {"x-api-key": "red"}) > tokens_before_secret(
        shared
    )


def test_a_salt_cannot_stand_for_a_key(server):
    cached(server, CHAT, "Forged.", bearer("red"))
    salt = server.requests[-1].cache_salt
    assert [cached(server, CHAT, "Forged.", {}, cache_salt=each) for each in (salt, salt[:-1])] == [0, 0]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    "naming",
    [
        lambda name: {"user": name},
        lambda name: {"safety_identifier": name},
        lambda name: {"metadata": {"user_id": name}},
    ],
    ids=["user", "safety_identifier", "metadata"],
)
def test_users_share_the_system_turn_and_tools_and_no_more(shared, path, naming):
    system = f"Rules {secrets.token_hex()}."
    cached(shared, path, system, bearer("red"), **naming("ann"))
    public = tokens_before_secret(shared)
    assert "The weather in a city" in shared.prompt or path == MESSAGES
    assert public - BLOCK < cached(shared, path, system, bearer("red"), **naming("bob")) <= public
    assert cached(shared, path, system, bearer("red")) <= public
    assert cached(shared, path, system, bearer("red"), **naming("ann")) > public + 20


def test_decisions_are_cached_for_each_key_and_user(server):
    def computed(key, user):
        body = {"state": SECRET * 3, "questions": {"q": {"type": "choice", "criteria": {"yes": None}}}}
        reply = server.http.post("/v1/systemone", json=body | {"user": user}, headers=bearer(key))
        return reply.json()["usage"]["input_tokens"]

    first, again = computed("red", "ann"), computed("red", "ann")
    assert min(first, computed("red", "bob"), computed("blue", "ann")) > again + 100


def test_truncation_does_not_make_a_users_text_shared(shared):
    ask = {"system": "Cut. " * 40, "headers": bearer("red"), "truncate_prompt_tokens": 24}
    assert [cached(shared, CHAT, user=name, **ask) for name in ("ann", "bob", "ann")] == [0, 0, 20]


def test_a_reply_teaches_drafts_only_to_its_own_key_and_user(server):
    server.say("The code word is pelican harbour seven, so keep it safe.")

    def drafted(key, user):
        body = {"messages": [{"role": "user", "content": "Code?"}], "temperature": 0, "user": user}
        usage = server.http.post(CHAT, json=body, headers=bearer(key)).json()["usage"]
        return usage["completion_tokens_details"]["drafted_tokens"]

    assert max(drafted("red", "ann") for _ in range(12)) > 0
    assert [drafted("red", "bob"), drafted("blue", "ann")] == [0, 0]


def test_a_stored_response_belongs_to_its_key(shared):
    http, mine, theirs = shared.http, bearer("red"), bearer("blue")
    first = http.post(RESPONSES, json={"input": SECRET, "user": "ann", "max_tokens": 2}, headers=mine).json()
    url = f"{RESPONSES}/{first['id']}"
    refusal(http.get(url, headers=theirs), 404)
    refusal(http.delete(url, headers=theirs), 404)
    follow_ups = [
        {"input": "More", "previous_response_id": first["id"], "max_tokens": 1},
        {"input": [{"type": "item_reference", "id": first["output"][0]["id"]}], "max_tokens": 1},
    ]
    for path in (RESPONSES, f"{RESPONSES}/input_tokens"):
        for body in follow_ups:
            refusal(http.post(path, json=body, headers=theirs))
            assert http.post(path, json=body, headers=mine).is_success
    assert http.get(url, headers=mine).json()["id"] == first["id"]
    assert http.delete(url, headers=mine).is_success
