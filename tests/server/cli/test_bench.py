import json

import pytest
from typer.testing import CliRunner

from formwork.server.bench.builtin import builtin_workload
from formwork.server.cli.main import app
from tests.server.bench.peer import completion, peer


def bench(*arguments, **environment):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], env=environment, catch_exceptions=False)


def test_it_measures_the_real_server(live_server):
    result = bench(live_server.url, "--count=3", "--concurrency=2", "--stream", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["requests"], report["valid"], report["failures"]) == (0, 3, 3, {})
    assert report["field_accuracy"] > 0.5
    assert report["tokens_per_pass"] > 1
    assert report["first_token"]["p50"] < report["latency"]["p50"]


def test_flags_and_variables_choose_the_requests():
    with peer(lambda body: completion("{}"), key="sesame") as server:
        result = bench(
            server.url, "--skip=40", '--extra={"seed": 1}', FORMWORK_COUNT="2", FORMWORK_API_KEY="sesame"
        )
    sent = [(body["messages"], body["seed"]) for body in server.bodies[1:]]
    assert sent == [(case.messages, 1) for case in builtin_workload(42)[40:]]
    assert "Valid                     0 (0.0%)" in result.stdout
    assert "2: breaks the schema" in result.stdout


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--skip=1", "leaves none of the 1 requests"),
        ("--extra=[]", "--extra must be a JSON object"),
        ("--extra={seed}", "--extra is not valid JSON"),
        ("--stream", r"answered no request: HTTP 400: No\x1b[2J"),
    ],
)
def test_what_prevents_a_measurement_is_named(tmp_path, flag, cause):
    (tmp_path / "w.jsonl").write_text('{"messages": [{"role": "user", "content": "Hello"}]}')
    with peer(lambda body: (400, r'{"error": "No\u001b[2J"}')) as server:
        result = bench(server.url, tmp_path / "w.jsonl", flag)
    assert result.exit_code == 2
    assert cause in result.stderr
