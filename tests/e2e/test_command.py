"""`formwork serve` as a user starts and stops it."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from tests.e2e.tasks import user
from tests.model import MODEL

SERVE = [Path(sys.executable).with_name("formwork"), "serve", "--port=0"]


def test_the_printed_curl_line_works_and_sigterm_lets_a_stream_finish(tmp_path, monkeypatch):
    for name in ("server", "engine", "grammar"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    monkeypatch.setenv("FORMWORK_API_KEY", "sesame")
    command = [*SERVE, MODEL, "--kv-cache-tokens=2048"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            curl = next(line for line in process.stderr if line.startswith("curl "))
            assert "sesame" not in curl
            reply = json.loads(subprocess.check_output(curl, shell=True))
            assert json.loads(reply["choices"][0]["message"]["content"]).keys() == {"city"}

            body = {"messages": user("Count."), "stream": True, "min_tokens": 40, "max_tokens": 40}
            with httpx.stream(
                "POST", curl.split()[1], json=body, headers={"Authorization": "Bearer sesame"}
            ) as stream:
                process.send_signal(signal.SIGTERM)
                text = stream.read().decode()
            assert '"finish_reason":"length"' in text and text.endswith("data: [DONE]\n\n")
            assert process.wait(30) == 0
            logged = [json.loads(line) for line in process.stderr if line.strip()]
            assert [line["status"] for line in logged if line["message"] == "request"] == [200, 200]
        finally:
            process.kill()


def test_a_bad_model_fails_with_the_cause_and_no_traceback(tmp_path):
    result = subprocess.run([*SERVE, tmp_path], capture_output=True, text=True)
    assert result.returncode == 1
    assert str(tmp_path) in result.stderr and "Traceback" not in result.stderr
