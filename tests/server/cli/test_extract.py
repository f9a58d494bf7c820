"""`formwork extract --url`, against a stand-in for the server on a real socket."""

import asyncio
import csv
import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openpyxl
import pytest
from typer.testing import CliRunner

from formwork.server.cli.main import app
from formwork.server.errors import ApiError
from tests.server.cli.conftest import files_limited_to
from tests.server.extraction.model import SCHEMA, Model
from tests.waiting import wait_until

pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != "Bearer sesame":
            return self.reply(401, ApiError("The API key is missing or wrong.").body())
        return self.reply(200, {"data": [{"id": "mock", "max_model_len": self.server.model.context}]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            self.reply(200, asyncio.run(self.server.model.answer(self.path, body)))
        except ApiError as error:
            self.reply(error.status, error.body())

    def reply(self, status, body):
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model(monkeypatch, in_a_folder_of_its_own):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.model = Model()
        monkeypatch.setenv("FORMWORK_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("FORMWORK_API_KEY", "sesame")
        monkeypatch.setenv("FORMWORK_MAX_RUNNING", "3")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.model
        server.shutdown()


def arguments(*flags, output="out.jsonl"):
    return ["extract", "in.jsonl", "--schema=schema.json", f"--output={output}", *flags]


def extract(*flags, **output):
    return CliRunner().invoke(app, arguments(*flags, **output), catch_exceptions=False)


def write_texts(*texts):
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def read_rows():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def read_table(name):
    if name.endswith(".csv"):
        with Path(name).open(newline="") as file:
            return list(csv.DictReader(file))
    header, *rows = openpyxl.load_workbook(name).active.iter_rows()
    assert all(cell.data_type != "f" for row in rows for cell in row)
    return [{name.value: cell.value for name, cell in zip(header, row, strict=True)} for row in rows]


def test_rows_are_in_order_with_evidence_and_a_failure_spoils_no_other(model):
    model.before_reply = lambda text: 0.1 if "Ada" in text else 0
    write_texts("Dear Name: Ada!", " ", "Total: 3")
    result = extract()

    first, second, third = read_rows()
    assert first == {
        "id": 1,
        "value": {"name": "Ada", "total": None, "items": []},
        "evidence": [
            {"pointer": "/name", "confidence": 0.6, "span": {"start": 11, "end": 14, "text": "Ada"}},
            {"pointer": "/total", "confidence": 0.99, "span": None},
        ],
        "error": None,
    }
    assert (second["value"], second["error"]) == (None, "At line 2, 'text' holds no text.")
    assert third["value"]["total"] == 3
    assert result.exit_code == 1 and "3 of 3 documents" in result.stdout and "2: At line 2" in result.stdout


def test_text_stays_text_in_a_spreadsheet(model):
    write_texts("Name: =1+1\nTotal: -5\n- tea 2!\n- pie 1", "Name: 007\x07", "Name: " + "x" * 40_000)
    for name in ("out.csv", "out.xlsx"):
        assert extract(output=name).exit_code == 0

    first, second, third = read_table("out.xlsx")
    assert first == {
        "id": 1,
        **{"name": "=1+1", "name.confidence": 0.5, "name.source": "=1+1"},
        **{"total": -5, "total.confidence": 0.5, "total.source": "-5"},
        "items": '[{"what": "tea", "count": 2}, {"what": "pie", "count": 1}]',
        **{"items.confidence": 0.5, "items.source": "tea\n2\npie\n1", "error": None},
    }
    assert second["name"] == "007_x0007_" and "cut to Excel's" in third["error"]
    first, _, _ = read_table("out.csv")
    assert (first["name"], first["name.source"], first["total"], first["error"]) == (
        "'=1+1",
        "'=1+1",
        "-5",
        "",
    )


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.jsonl"])
def test_an_output_serves_as_labels(model, name):
    write_texts("Name: =Ada\nTotal: 5\n- tea 2", "Name: 12")
    extract(output=name)
    report = extract(f"--labels={name}", output="again.jsonl").stdout
    assert ["All", "1.00", "1.00", "1.00", "4", "0", "0", "0"] in map(str.split, report.splitlines())


def test_the_report_gives_fields_a_threshold_and_misses(model):
    write_texts("Name: Ada!!\nTotal: 5", "Name: Bob!", "Total: 7")
    Path("labels.csv").write_text("Labels\nid;name;total\n1;Ada;\n2;Bob;6\n3;;8\n4;Eve;\n")
    report = extract("--labels=labels.csv", "--precision=1").stdout
    assert ["total", "0.00", "0.00", "0.00", "0", "1", "1", "1"] in map(str.split, report.splitlines())
    for part in (
        "1 labels match no",
        "no label has them: items.",
        "confidence of 0.6 or more",
        "2 of 4 (50%)",
        "3  total: 7, but the label has 8",
    ):
        assert part in report


def test_examples_come_from_a_table(model):
    write_texts("Name: Ada")
    Path("examples.csv").write_text("text,name,total,items\nI am Bob,Bob,,[]\n")
    assert (
        extract("--examples=examples.csv", "--quote", "--max-tokens=9", '--extra={"seed": 1}').exit_code == 0
    )
    (body,) = model.bodies
    assert body["messages"][2]["content"] == '{"name": "Bob", "total": null, "items": []}'
    assert (body["structured_outputs"], body["max_tokens"], body["seed"]) == ({"quote": True}, 9, 1)


@pytest.mark.parametrize(("number", "output"), [(signal.SIGKILL, "out.xlsx"), (signal.SIGINT, "out.csv")])
def test_a_run_resumes_and_asks_for_nothing_twice(model, interruptible, number, output):
    model.before_reply = lambda text: 60 if text in ("Total: 2", "Total: 8", "Total: 9") else 0
    write_texts(*(f"Total: {n}" for n in range(12)))
    command = [Path(sys.executable).with_name("formwork"), *arguments(output=output)]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: len(model.bodies) == 10, 60)
            assert "another run is writing" in extract(output=output).stderr
            process.send_signal(number)
            assert process.wait(30) == (130 if number == signal.SIGINT else -number)
        finally:
            process.kill()

    model.before_reply = lambda text: None
    assert "7 done by an earlier run" in extract(output=output).stdout
    assert len(model.bodies) == 15
    assert [int(row["total"]) for row in read_table(output)] == list(range(12))


def test_a_rerun_asks_only_for_what_has_changed_or_failed(model):
    def asked(*flags):
        model.bodies.clear()
        extract(*flags)
        return sorted(body["messages"][-1]["content"] for body in model.bodies)

    write_texts("A", "B", "- x - y")
    assert asked("--max-tokens=1") == ["- x - y", "A", "B"]
    write_texts("New", "A", "B changed", "- x - y")
    assert asked() == ["- x - y", "B changed", "New"]
    assert [row["id"] for row in read_rows()] == [1, 2, 3, 4]
    assert len(asked("--instructions=Other")) == 4
    assert asked() == []
    Path("out.jsonl").unlink()
    assert len(asked()) == 4


def test_a_server_that_stops_or_a_full_disk_ends_the_run_with_the_way_on(model, monkeypatch):
    def stop_at_three(text):
        if text == "Total: 3":
            raise ApiError("Shutting down.", status=503)

    monkeypatch.setattr("formwork.server.extraction.clients._RETRY_SECONDS", (0.01,))
    model.before_reply = stop_at_three
    write_texts(*(f"Total: {n}" for n in range(6)))
    stopped = extract()
    model.before_reply = lambda text: None
    with files_limited_to(600):
        full = extract()

    assert stopped.exit_code == full.exit_code == 2
    assert "has stopped answering: HTTP 503" in stopped.stderr and "Run the same command" in stopped.stderr
    assert "out.jsonl" in full.stderr and "Run the same command" in full.stderr
    assert extract().exit_code == 0 and len(read_rows()) == 6


def test_a_class_is_imported_from_the_current_folder(model):
    Path("my_records.py").write_text(
        "from pydantic import BaseModel\n"
        "class Shop(BaseModel):\n    city: str | None = None\n    parent: 'Shop | None' = None\n"
        "class Bill(BaseModel):\n    total: int\n    id: int = 0\n    shop: Shop | None = None\n"
    )
    write_texts("Total: 5")
    assert extract("--schema=my_records:Bill", output="out.csv").exit_code == 0
    names = [name for name in read_table("out.csv")[0] if not name.endswith((".confidence", ".source"))]
    assert names == ["id", "total", "value.id", "shop.city", "shop.parent", "error"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--output=out.txt", "extension must be one of"),
        ("--output=in.jsonl", "must not be one of the files that are read"),
        ("--output=notes.csv", "notes.csv exists"),
        ("--output=no/out.csv", "there is no folder no"),
        ("--schema=notes.csv", "notes.csv is not valid JSON"),
        ("--schema=loose.json", "must be a Pydantic class or a JSON Schema"),
        ("--schema=nothing:Here", "can't import nothing:Here: ModuleNotFoundError"),
        ("--column=body", "has no column 'body'"),
        ("--examples=in.jsonl", 'line 1 of in.jsonl: it has no "expected"'),
        ('--extra={"n": 2}', "`n` can't be set"),
        ("--api-key=wrong", "The API key is missing or wrong"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(model, flag, cause):
    write_texts("Name: Ada")
    Path("notes.csv").write_text("mine")
    Path("loose.json").write_text('{"city": "string"}')
    result = extract(flag)
    assert (result.exit_code, model.bodies, Path("notes.csv").read_text()) == (2, [], "mine")
    assert cause in result.stderr
