import asyncio
import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formwork.server.batch.job import Job
from formwork.server.batch.results import BatchError, Results
from formwork.server.errors import ApiError


def request(custom_id, prompt="Hello", **fields):
    line = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": {"prompt": prompt}}
    return json.dumps(line | fields, ensure_ascii=False)


async def echo(url, body):
    if body["prompt"] == "refuse":
        raise ApiError("No such thing.", "prompt", code="constraint_refused")
    choice = {"text": body["prompt"], "finish_reason": "length" if body["prompt"] == "long" else "stop"}
    return {"url": url, "choices": [choice], "usage": {"completion_tokens": 2}}


class Folder:
    def __init__(self, path):
        self.source, self.output = path / "in.jsonl", path / "out.jsonl"
        self.prompts = []

    def write(self, *lines):
        self.source.write_text("\n".join(lines), errors="surrogateescape")

    def run(self, answer=echo, concurrency=2, model="m"):
        async def recorded(url, raw):
            body = json.loads(raw)
            self.prompts.append(body["prompt"])
            return await answer(url, body)

        self.prompts.clear()
        with closing(Results(self.output, model)) as results:
            job = Job(self.source, results)
            asyncio.run(job.run(recorded, concurrency))
        return job.tally

    def rows(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def outcomes(self):
        """Each row's id with its text, or with its error's line and code."""
        return sorted(map(outcome, self.rows()), key=repr)


def outcome(row):
    if error := row["error"]:
        return row["custom_id"], error["line"], error["code"]
    return row["custom_id"], row["response"]["body"]["choices"][0]["text"]


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


MIXED = [
    "\ufeff" + request("a", "é\u2028") + "\r",
    "",
    '{"custom_id": "torn", "bo',
    request("a", "again"),
    request(None),
    request(7, "long", method=None, url=None),
    request("b", "refuse"),
    request("c", response_format={}),
    request("d", method="GET"),
    request("e", body=[]),
    request("f", "\udce9"),
    "[]",
    request("g", "last"),
]
MIXED_OUTCOMES = [
    ("a", "é\u2028"),
    ("b", 7, "constraint_refused"),
    ("c", 8, "invalid_request_line"),
    ("d", 9, "invalid_request_line"),
    ("e", 10, "invalid_request_line"),
    ("g", "last"),
    (7, "long"),
    (None, 11, "invalid_json_line"),
    (None, 12, "invalid_json_line"),
    (None, 3, "invalid_json_line"),
    (None, 4, "duplicate_custom_id"),
    (None, 5, "missing_custom_id"),
]


def test_every_line_gets_one_row(folder):
    folder.write(*MIXED)
    tally = folder.run()

    assert folder.outcomes() == MIXED_OUTCOMES
    assert (tally.lines, tally.answered, tally.cut_off, tally.failed, tally.tokens) == (12, 3, 1, 9, 6)
    rows = {row["custom_id"]: row for row in folder.rows()}
    assert rows[7]["response"]["body"]["url"] == "/v1/chat/completions"
    assert rows["b"]["response"]["status_code"] == 400
    assert rows["b"]["response"]["body"]["error"]["param"] == "prompt"
    assert rows["c"]["error"]["message"].startswith('Line 8: "response_format" is not one of')


@settings(max_examples=60)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=2))
def test_a_kill_at_any_byte_loses_and_repeats_nothing(tmp_path_factory, kills):
    folder = Folder(tmp_path_factory.mktemp("batch"))
    folder.write(*MIXED)
    folder.run()
    for share in kills:
        written = folder.output.read_bytes()
        kept = written[: int(len(written) * share)]
        folder.output.write_bytes(kept)
        whole_rows = [json.loads(line) for line in written.splitlines() if line in kept]
        answers = [row for row in whole_rows if row["error"] is None]

        tally = folder.run()

        assert folder.outcomes() == MIXED_OUTCOMES
        assert folder.rows()[: len(answers)] == answers
        assert tally.answered_earlier == len(answers)
        assert not {outcome(row)[1] for row in answers} & set(folder.prompts)


def test_mended_added_and_moved_lines_are_picked_up(folder):
    folder.write(request("a", "kept"), request("b", "refuse"), "{")
    folder.run()
    folder.write(request("c", "new"), request("b", "mended"), request("a", "kept"))
    folder.run()
    assert folder.prompts == ["new", "mended"]
    assert folder.outcomes() == [("a", "kept"), ("b", "mended"), ("c", "new")]


@pytest.mark.parametrize(("prompt", "model"), [("changed", "m"), ("Hello", "another")])
def test_an_answer_to_another_request_is_never_passed_off(folder, prompt, model):
    folder.write(request("a"), "{")
    folder.run()
    before = folder.output.read_bytes()
    folder.write(request("a", prompt))
    with pytest.raises(BatchError, match=r'custom_id "a" \(line 1\) for another request or model'):
        folder.run(model=model)
    assert folder.output.read_bytes() == before


@pytest.mark.parametrize("content", ["my notes", request("a") + "\n", '{"id": "batch_req_1\n{"id": "b'])
def test_a_file_that_is_not_an_output_is_left_alone(folder, content):
    folder.write(request("a"))
    folder.output.write_text(content)
    with pytest.raises(BatchError, match=r"line 1 of .* is not a batch result"):
        folder.run()
    assert folder.output.read_text() == content


def test_two_runs_cannot_share_an_output(folder):
    folder.write(request("a"))
    with closing(Results(folder.output, "m")) as first:
        for step in (lambda: None, first.keep_only_answers):
            step()
            with pytest.raises(BatchError, match="another run is writing"):
                folder.run()


def test_rows_are_on_disk_as_they_come_with_a_bounded_number_in_flight(folder):
    folder.write(*(request(f"r{n}") for n in range(30)))
    in_flight = []

    async def answer(url, body):
        in_flight.append(len(folder.prompts) - len(folder.rows()))
        await asyncio.sleep(0)
        return await echo(url, body)

    folder.run(answer, concurrency=4)
    assert in_flight == [1, 2, 3] + [4] * 27


def test_a_full_queue_is_waited_out_and_a_dead_engine_ends_the_run(folder):
    folder.write(request("a"), request("b"), request("c"))
    statuses = iter([429, 200, 503])

    async def answer(url, body):
        if (status := next(statuses)) != 200:
            raise ApiError("Not now.", status=status)
        return await echo(url, body)

    with pytest.raises(BatchError, match="the engine has stopped"):
        folder.run(answer, concurrency=1)
    assert folder.outcomes() == [("a", "Hello")]


SCHEMA_FORMAT = {"type": "json_schema", "schema": {"type": "object"}}


@pytest.mark.parametrize(
    "ending",
    [
        {"choices": [{"finish_reason": "stop"}, {"finish_reason": "length"}]},
        {"status": "incomplete"},
        {"stop_reason": "max_tokens"},
        {"stop_reason": "model_context_window_exceeded"},
    ],
)
def test_a_cut_off_reply_of_any_route_is_invalid_under_a_constraint(folder, ending):
    constrained = [
        {"response_format": {"type": "json_object"}},
        {"text": {"format": SCHEMA_FORMAT}},
        {"output_config": {"format": SCHEMA_FORMAT}},
        {"output_format": SCHEMA_FORMAT},
    ]
    free = [{"text": {"format": {"type": "text"}}}, {"output_config": {"effort": "low"}}]
    folder.write(*(request(n, body={"prompt": ""} | body) for n, body in enumerate(constrained + free)))

    async def answer(url, body):
        return ending | {"usage": {}}

    tally = folder.run(answer)
    assert (tally.cut_off, tally.invalid) == (6, 4)
