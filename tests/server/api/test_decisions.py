"""/v1/systemone, through typesafe-sdk."""

import json
import math

import numpy as np
import pytest
import zstandard
from typesafe_sdk import Choice, Noul, Score, TypeSafeClient

from formwork.server import limits
from tests.engine.scripted import encode, says, text_of
from tests.server.scripting import refusal, scripted_server

PATH = "/v1/systemone"
LONG = "a refund for an order that never arrived"
SPAM = {"spam": {"type": "noul", "instructions": "Is it spam?"}}


def decide(server, state, questions):
    with TypeSafeClient(base_url=server.url, api_key="none") as client:
        return client.system_one(state=state, questions=questions)


def answers(choose):
    """A script that is sure of the option which `choose` picks for a prompt, unless the state is empty."""
    sure = says(lambda prompt: json.dumps({"answer": choose(prompt)}))

    def script(context):
        return sure(context) * (b"N/A" not in text_of(context))

    return script


def test_each_kind_of_question_gets_a_distribution(server):
    wanted = {"want": LONG, "spam": "no", "urgent": "today"}
    server.runner.script = answers(lambda prompt: next(v for key, v in wanted.items() if key in prompt))
    reply = decide(
        server,
        {"message": "Where is my money?"},
        {
            "topic": Choice(
                instructions="What do they want?", criteria={"a": None, LONG: "Money back", "a refund": None}
            ),
            "spam": Noul(instructions="Is it spam?", criteria={"true": "An advert"}),
            "urgency": Score(instructions="How urgent?", criteria=["never", "soon", "today"]),
        },
    )
    topic, urgency = reply.choices["topic"], reply.scores["urgency"]
    assert (topic.choice, list(topic.probabilities)) == (LONG, ["a", LONG, "a refund"])
    assert topic.confidence == topic.probabilities[LONG] > 0.99
    assert reply.nouls["spam"].noul < 0.01
    assert urgency.score == pytest.approx(2, abs=0.01) and urgency.legend[1] == "soon"
    assert sum(urgency.probabilities.values()) == pytest.approx(1)
    assert reply.request_id.startswith("req_")


def test_a_liking_that_owes_nothing_to_the_state_counts_half(server):
    logits = np.zeros(server.engine.vocabulary.size, np.float32)
    logits[encode("yes")] = 2
    server.runner.script = lambda _: logits
    assert decide(server, "Hello", SPAM).nouls["spam"].noul == pytest.approx(1 / (1 + math.exp(-1)), abs=1e-4)


def test_any_text_or_json_can_be_an_option(server):
    labels = ['"', " ", "<|im_end|>", "日本語\n", "}"]
    levels = ["same", "same", "", {"a": [1]}]
    reply = decide(
        server, [], {"label": Choice(criteria=dict.fromkeys(labels)), "level": Score(criteria=levels)}
    )
    assert list(reply.choices["label"].probabilities) == labels
    assert list(reply.scores["level"].legend.values()) == levels
    (stop,) = encode("<|im_end|>")
    assert len({request.prompt.count(stop) for request in server.requests[-18:]}) == 1


def test_the_order_of_the_options_changes_no_prompt(server):
    for names in ("cab", "bca"):
        decide(server, "Hello", {"q": Choice(criteria=dict.fromkeys(names))})
    assert server.requests[-6:] == server.requests[-12:-6]


@pytest.mark.parametrize("room", [{}, {"max_running": 1, "max_waiting": 0}])
def test_the_state_is_computed_once_however_short_the_queue(room):
    state = "zebra " * 600
    questions = {
        str(index): Choice(instructions=f"Question {index}", criteria=dict.fromkeys("abcd"))
        for index in range(3)
    }
    with scripted_server(**room) as server:
        reply = decide(server, state, questions)
    computed = [
        token for segments in server.runner.passes for segment in segments for token in segment.tokens
    ]
    assert len(reply.choices) == 3
    assert 600 <= text_of(computed).count(b"bra") < 610
    assert reply.usage.input_tokens == pytest.approx(len(computed), abs=24)


def test_a_compressed_body_is_read_within_the_limit(server):
    def post(body, encoding="zstd"):
        return server.http.post(PATH, content=body, headers={"Content-Encoding": encoding})

    body = json.dumps({"state": "Hello", "questions": SPAM}).encode()
    assert post(zstandard.compress(body)).json()["answers"] == post(body, "identity").json()["answers"]
    refusal(post(zstandard.compress(b" " * (limits.BODY_BYTES + 1))), 413)
    assert "zstd" in refusal(post(body))["message"]
    assert "br" in refusal(post(body, "br"), 415)["message"]


def test_the_sdk_lists_the_model(server):
    with TypeSafeClient(base_url=server.url, api_key="none") as client:
        assert [model.name for model in client.models.list().models] == ["SmolLM2-135M-Instruct"]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"questions": {"where": {"type": "box"}}}, "questions.where", "box"),
        ({"questions": {}}, "questions", "at least 1"),
        ({"questions": {"q": {"type": "choice", "criteria": {}}}}, "questions.q.criteria", "at least 1"),
        ({"assets": {"a": {"data_base64": ""}}}, "assets", "not supported"),
        ({"state": "word " * 5000}, "state", "maximum context length"),
    ],
)
def test_what_cant_be_answered_is_refused_by_name(server, fields, param, cause):
    error = refusal(server.http.post(PATH, json={"state": "Hello", "questions": SPAM} | fields))
    assert error["param"] == param and cause in error["message"]
