"""What past releases made public keeps working."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import formwork
from formwork.server.cli.main import app
from formwork.server.cluster.settings import ClusterSettings
from tests.engine.scripted import says, scripted_engine
from tests.release.interface import command_names, library_names, server_names
from tests.server.scripting import scripted_server

FIRST = Path(__file__).with_name("first")
SECOND = Path(__file__).with_name("second")


def test_their_routes_fields_flags_variables_metrics_and_python_names_are_all_there():
    with scripted_server() as server:
        names = {*server_names(server.http), *command_names(app, ClusterSettings), *library_names(formwork)}
    for release in (FIRST, SECOND):
        assert sorted(set((release / "interface.txt").read_text().splitlines()) - names) == [], release.name


@pytest.mark.parametrize("retry", [False, True])
def test_batch_results_resume_with_the_model_that_they_began_with(tmp_path, monkeypatch, retry):
    """c5ec40e wrote results.jsonl with its default model, and was killed in the middle of a row."""
    loaded = []

    def load(settings):
        loaded.append(settings.model)
        return scripted_engine(says("Yes"))

    monkeypatch.setattr("formwork.server.cli.loading.load", load)
    output = shutil.copy(FIRST / "results.jsonl", tmp_path)
    before = {row["custom_id"]: row for row in map(json.loads, Path(output).read_text().splitlines()[:-1])}
    command = ["batch", str(FIRST / "requests.jsonl"), "-o", output]

    assert "for another request or model" in CliRunner().invoke(app, [*command, "--model=other"]).stderr
    result = CliRunner().invoke(app, command + ["--retry-cut-off=20"] * retry, catch_exceptions=False)

    rows = {row["custom_id"]: row for row in map(json.loads, Path(output).read_text().splitlines())}
    kept = {name for name, row in before.items() if rows[name] == row}
    assert kept == {"chat", 2, "response"} | (set() if retry else {"cut off"})
    assert {name for name, row in rows.items() if row["error"]} == {"refused"}
    assert rows["torn"]["response"]["body"]["model"] == "SmolLM2-360M-Instruct"
    assert (loaded, len(rows), result.exit_code) == (["HuggingFaceTB/SmolLM2-360M-Instruct"], 7, 1)


def test_batch_results_of_the_second_release_resume(tmp_path, monkeypatch):
    """303055d wrote results.jsonl for the same requests. Its rows have no fingerprint."""
    engine = scripted_engine(says("Yes"))
    monkeypatch.setattr("formwork.server.cli.loading.load", lambda settings: engine)
    output = Path(shutil.copy(SECOND / "results.jsonl", tmp_path))
    before = set(output.read_text().splitlines())

    command = ["batch", str(FIRST / "requests.jsonl"), "-o", str(output), "--retry-cut-off=20"]
    CliRunner().invoke(app, command, catch_exceptions=False)

    after = output.read_text().splitlines()
    redone = {row["custom_id"]: row["response"] for row in map(json.loads, set(after) - before)}
    assert (len(after), redone.keys()) == (7, {"cut off", "refused"})
    assert redone["cut off"]["body"]["choices"][0]["finish_reason"] == "stop"
