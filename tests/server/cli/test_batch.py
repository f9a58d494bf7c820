import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from formwork.engine.fingerprint import reply_fingerprint
from formwork.server.cli.main import app
from tests.engine.scripted import ScriptedRunner, says, scripted_engine
from tests.model import MODEL
from tests.server.cli.conftest import files_limited_to
from tests.waiting import wait_until

SCHEMA = {"type": "object", "properties": {"cold": {"type": "boolean"}}, "required": ["cold"]}
pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")

MESSAGES = [{"role": "user", "content": "Is snow cold?"}]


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
    def load(settings):
        engine = scripted_engine(runner, max_running=settings.max_running)
        if settings.model == MODEL:
            engine.fingerprint = reply_fingerprint(settings)
        return engine

    monkeypatch.setattr("formwork.server.cli.loading.load", load)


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


def test_a_batch_does_not_go_on_under_another_quantization(monkeypatch):
    load_scripted(monkeypatch, says("Yes"))
    write_requests({"body": {"messages": MESSAGES}})
    assert batch(f"--model={MODEL}").exit_code == 0
    write_requests(*[{"body": {"messages": MESSAGES}}] * 2)

    assert "other weights or settings" in batch(f"--model={MODEL}", "--quantize=int4").stderr
    assert list(read_rows()) == ["r0"]
    assert batch(f"--model={MODEL}", "--max-context=900").exit_code == 0
    assert list(read_rows()) == ["r0", "r1"]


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


def contents():
    return [
        row["response"]["body"]["choices"][0]["message"]["content"] for _, row in sorted(read_rows().items())
    ]


@pytest.mark.parametrize("raised", ["by the flag", "on that line", "on every line"])
def test_only_the_replies_that_were_cut_off_are_retried(monkeypatch, raised):
    def write(first, second):
        body = {"messages": MESSAGES, "temperature": 0, "structured_outputs": {"json": SCHEMA}}
        write_requests({"body": body | {"max_tokens": first}}, {"body": body | {"max_tokens": second}})

    load_scripted(monkeypatch, says('{"cold": true}'))
    write(30, 2)
    for run in (batch(), batch()):
        assert run.exit_code == 1
        assert "leaves 1 invalid" in run.stdout and "--retry-cut-off" in run.stdout
    before = read_rows()

    load_scripted(monkeypatch, says('{"cold": false}'))
    if raised != "by the flag":
        write(30 if raised == "on that line" else 50, 50)
    assert batch(*["--retry-cut-off=50"] * (raised == "by the flag")).exit_code == 0
    assert contents() == ['{"cold": true}', '{"cold": false}']
    assert read_rows()["r0"] == before["r0"]
    assert "2 answered by an earlier run" in batch().stdout


def test_free_text_that_was_cut_off_is_an_answer(monkeypatch):
    load_scripted(monkeypatch, says("Yes, it is."))
    write_requests({"body": {"messages": MESSAGES, "max_tokens": 1, "response_format": {"type": "text"}}})
    assert batch().exit_code == 0


def test_a_failed_write_names_the_file_and_the_run_resumes(monkeypatch):
    load_scripted(monkeypatch, says("Yes."))
    write_requests(*[{"body": {"messages": MESSAGES, "temperature": 0}}] * 6)
    with files_limited_to(2000):
        failed = batch()
    assert failed.exit_code == 2
    assert f"can't write {Path('out.jsonl').resolve()}: File too large" in failed.stderr
    assert "run the same command again" in failed.stderr

    resumed = batch()
    assert "answered by an earlier run" in resumed.stdout
    assert contents() == ["Yes."] * 6


def test_the_input_is_never_overwritten():
    write_requests({"body": {}})
    before = Path("in.jsonl").read_text()
    assert batch("--output=./in.jsonl").exit_code == 2
    assert Path("in.jsonl").read_text() == before


def test_a_killed_run_of_the_real_model_resumes(monkeypatch):
    body = {"messages": MESSAGES, "temperature": 0, "structured_outputs": {"regex": "[0-9]{12}"}}
    write_requests(*[{"body": body | {"speculate": False}}] * 40)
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
    assert 0 < len(before) < len(rows) == 40
    assert before.items() <= rows.items()
    assert all(row["response"]["body"]["choices"][0]["message"]["content"].isdigit() for row in rows.values())
