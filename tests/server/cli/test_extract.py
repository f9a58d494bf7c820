"""`formwork extract --url`, against a stand-in for the server on a real socket."""

import datetime
import json
import signal
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

from formwork.server.errors import ApiError
from formwork.server.extraction.output.layout import DETAILS
from tests.server.cli.conftest import files_limited_to
from tests.server.extraction.command import arguments, extract, read_rows, read_table, write_texts
from tests.waiting import wait_until


def test_rows_are_in_order_with_evidence_and_a_failure_spoils_no_other(model):
    model.before_reply = lambda text: 0.1 if "Ada" in text else 0
    write_texts("Dear Name: Ada!", " ", "Total: 3")
    result = extract()

    first, second, third = read_rows()
    assert first == {
        "id": 1,
        "value": {"name": "Ada", "total": None, "items": []},
        "evidence": [
            {
                "pointer": "/name",
                "confidence": 0.6,
                "span": {"start": 11, "end": 14, "text": "Ada", "context": "Dear Name: Ada!"},
            },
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
    assert {
        name: cell
        for name, cell in first.items()
        if cell is not None and not name.endswith((".context", ".check"))
    } == {
        "id": 1,
        **{"name": "=1+1", "name.confidence": 0.5, "name.source": "=1+1"},
        **{"total": -5, "total.confidence": 0.5, "total.source": "-5"},
        "items": '[{"what": "tea", "count": 2}, {"what": "pie", "count": 1}]',
        **{"items.confidence": 0.5, "items.source": "tea\n2\npie\n1"},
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
        "every value right: 0 of 3",
        "No confidence gives a precision of 1.0",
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
    names = [name for name in read_table("out.csv")[0] if name.rpartition(".")[2] not in DETAILS]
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


def test_a_model_that_is_not_there_exits_like_one_that_cannot_be_loaded(model, monkeypatch, tmp_path):
    monkeypatch.delenv("FORMWORK_URL")
    write_texts("Name: Ada")
    result = extract(f"--model={tmp_path / 'missing'}")
    assert result.exit_code == 1 and "There is no folder" in result.stderr


@pytest.mark.parametrize(
    ("output", "items"), [("out.csv", ["out.items.csv"]), ("out.xlsx", ["out.xlsx", "items"])]
)
def test_line_items_are_rows_joined_by_any_column(model, output, items):
    Path("in.csv").write_text("Ref,Subject,Body,total\nA7,Name: Ada,- tea 2 - pie 1,9\nB8,,- jam,\n")
    flags = ["--column=subject", "--column=body", "--id-column=ref", "--keep=total", "--keep=Subject"]
    assert extract(*flags, output=output, source="in.csv").exit_code == 0

    assert sorted(body["messages"][-1]["content"] for body in model.bodies) == [
        "body: - jam",
        "subject: Name: Ada\nbody: - tea 2 - pie 1",
    ]
    first = read_table(output)[0]
    assert (first["id"], first["input.total"], first["Subject"], first["name.context"]) == (
        "A7",
        "9",
        "Name: Ada",
        "subject: Name: Ada",
    )
    rows = [
        (row["id"], int(row["items.line"]), row["what"], row["what.source"]) for row in read_table(*items)
    ]
    assert rows == [("A7", 1, "tea", "tea"), ("A7", 2, "pie", "pie"), ("B8", 1, "jam", "jam")]
    assert (
        "has no column 'Nothing'" in extract(*flags, "--keep=Nothing", output=output, source="in.csv").stderr
    )


def test_a_workbook_has_real_dates_widths_and_a_filter(model):
    schema = {"properties": {"name": {"type": ["string", "null"], "format": "date"}}}
    Path("schema.json").write_text(json.dumps(schema))
    write_texts("Name: 2026-03-14", "Name: 1850-01-02")
    extract(output="out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert (sheet["B2"].value, sheet["B3"].value) == (datetime.datetime(2026, 3, 14), "1850-01-02")
    assert (sheet.auto_filter.ref, sheet.column_dimensions["B"].width) == (sheet.dimensions, 12)


def test_a_value_that_the_server_touched_is_marked_with_the_reason(model):
    reason = 'The model first wrote "1.5 million".'
    model.interventions = [{"pointer": "/total", "kind": "mismatch", "reason": reason}]
    write_texts("Total: 1")
    assert "intervention: 1 mismatch" in extract(output="out.csv").stdout
    assert read_table("out.csv")[0]["total.intervention"] == reason


def test_records_are_not_reused_for_other_weights(model):
    write_texts("Name: Ada")
    for model.weights in ("first", "first", "second"):
        extract()
    assert len(model.bodies) == 2
