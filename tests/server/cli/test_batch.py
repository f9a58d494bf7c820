import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from formwork.server.cli.main import app
from tests.engine.scripted import ScriptedRunner, says, scripted_engine
from tests.model import MODEL
from tests.server.harness import wait_until

SCHEMA = {"type": "object", "properties": {"cold": {"type": "boolean"}}, "required": ["cold"]}
MESSAGES = [{"role": "user", "content": "Is snow cold?"}]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored, and the tests may be one."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def write_requests(*requests):
    lines = [{"custom_id": f"r{number}", **request} for number, request in enumerate(requests)]
    Path("in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def read_rows():
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert len({row["custom_id"] for row in rows}) == len(rows)
    return {row["custom_id"]: row for row in rows}


def batch(*flags):
    return CliRunner().invoke(
        app, ["batch", "in.jsonl", "--output=out.jsonl", *flags], catch_exceptions=False
    )


def load_scripted(monkeypatch, runner):
    monkeypatch.setattr("formwork.server.cli.loading.load", lambda settings: scripted_engine(runner))


def test_every_route_runs_and_failures_are_summed_up(monkeypatch):
    load_scripted(monkeypatch, says('{"cold": true}'))
    write_requests(
        {"body": {"messages": MESSAGES, "structured_outputs": {"json": SCHEMA}, "stream": True, "top_k": 1}},
        {"url": "/v1/responses", "body": {"input": "Hello", "temperature": 0, "max_output_tokens": 2}},
        {"url": "/v1/completions", "body": {"prompt": "Hello", "structured_outputs": {"choice": ["Hi"]}}},
        {"url": "/v1/embeddings", "body": {"input": "Hello"}},
        {"body": {"messages": MESSAGES, "temperature": "hot"}},
    )
    result = batch()

    chat, response, completion, embedding, refused = (row for _, row in sorted(read_rows().items()))
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == '{"cold": true}'
    assert response["response"]["body"]["status"] == "incomplete"
    assert completion["response"]["body"]["choices"][0]["text"] == "Hi"
    assert (embedding["error"]["line"], refused["error"]["line"]) == (4, 5)
    assert result.exit_code == 1
    for part in ("5 of 5 lines", "3 answered in", "1 of those cut off", "2 failed", "Line 5: `temperature`"):
        assert part in result.stdout


def test_an_interrupted_run_says_so_and_a_finished_one_loads_no_model(monkeypatch, interruptible):
    def interrupt_once(segments):
        if Path("out.jsonl").read_text():
            runner.before_pass = lambda segments: None
            signal.raise_signal(signal.SIGINT)

    runner = ScriptedRunner(says("Yes, it is."), seconds_a_pass=0.01)
    runner.before_pass = interrupt_once
    load_scripted(monkeypatch, runner)
    write_requests(*[{"body": {"messages": MESSAGES, "temperature": 0}}] * 8)

    interrupted = batch("--max-running=1")
    assert (interrupted.exit_code, "Interrupted" in interrupted.stdout) == (130, True)
    assert 0 < len(read_rows()) < 8
    assert batch().exit_code == 0
    rows = read_rows()

    monkeypatch.setattr("formwork.server.cli.loading.load", lambda settings: pytest.fail("loaded a model"))
    finished = batch()
    assert (finished.exit_code, "8 answered by an earlier run" in finished.stdout) == (0, True)
    assert read_rows() == rows


def test_the_input_is_never_overwritten():
    write_requests({"body": {}})
    before = Path("in.jsonl").read_text()
    assert batch("--output=./in.jsonl").exit_code == 2
    assert Path("in.jsonl").read_text() == before


def test_a_killed_run_of_the_real_model_resumes(monkeypatch):
    body = {"messages": MESSAGES, "temperature": 0, "structured_outputs": {"regex": "[0-9]{12}"}}
    write_requests(*[{"body": body | {"speculate": False}}] * 8)
    flags = [f"--model={MODEL}", "--kv-cache-tokens=1024"]
    command = [Path(sys.executable).with_name("formwork"), "batch", "in.jsonl", "-o", "out.jsonl", *flags]
    output = Path("out.jsonl")

    with subprocess.Popen([*command, "--max-running=1"]) as process:
        try:
            wait_until(lambda: process.poll() is not None or (output.exists() and output.read_text()), 120)
        finally:
            process.kill()
    before = read_rows()
    load_scripted(monkeypatch, says("0" * 12))
    assert batch(*flags).exit_code == 0

    rows = read_rows()
    assert 0 < len(before) < len(rows) == 8
    assert before.items() <= rows.items()
    assert all(row["response"]["body"]["choices"][0]["message"]["content"].isdigit() for row in rows.values())
