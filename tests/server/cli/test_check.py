import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from formwork.server.cli.main import app

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"enum": ["Zoë", "a b"]},
        "age": {"type": "integer", "minimum": 0},
        "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    },
    "required": ["name", "age"],
}
GOOD = {"name": "Zoë", "age": 3, "tags": ['say "a" \\ b']}


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(schema, *documents, flags=()):
        names = ["schema.json", *(f"{number}.json" for number in range(len(documents)))]
        for name, content in zip(names, [schema, *documents], strict=True):
            Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        result = CliRunner().invoke(app, ["check", *flags, *names], catch_exceptions=False)
        return result.exit_code, result.output.splitlines()

    return check


def test_an_accepted_schema_lists_what_is_checked_on_close(check):
    assert check(SCHEMA) == (0, ["schema.json: accepted", "  checked on close: /properties/tags/uniqueItems"])


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"$ref": "other.json"}}}, "/properties/a"),
        (b'{\n"type": "object",\n}', "trailing comma at line 3"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b"", "not valid JSON"),
    ],
)
def test_a_refused_schema_fails_with_its_cause(check, schema, cause):
    status, (line,) = check(schema, GOOD)
    assert status == 1
    assert line.startswith("schema.json: refused")
    assert cause in line


def test_how_a_document_was_saved_makes_no_difference(check):
    wide = json.dumps(GOOD, indent="\t" * 50, separators=(" , ", " : ")).replace("\n", "\r\n")
    plain = json.dumps(GOOD, ensure_ascii=False)
    schema = json.dumps(SCHEMA).encode("utf-8-sig")
    status, lines = check(schema, f"\r\n{wide}\r\n\r\n".encode("utf-8-sig"), plain.encode())
    assert (status, lines[2:]) == (0, ["0.json: accepted", "1.json: accepted"])


@pytest.mark.parametrize(
    ("document", "place", "reason"),
    [
        (
            b'{\r\n  "name": "Zo\\u00eb",\r\n  "age": "3"\r\n}',
            '3:10: rejected at "3"',
            "/properties/age/type",
        ),
        (b'{"name": "a c", "age": 3}', "1:13: rejected at c", "/properties/name/enum"),
        (b'{"name": "a b"\n}', "2:1: rejected at }", "/required"),
        (b'{"name": "a b", "age": 3,\n"tags": ["x", "x"]}', "2:1", "/properties/tags/uniqueItems"),
        (b'{"age": 3, "name": "a b"}', "1:3: rejected at age", "declared order"),
    ],
)
def test_a_document_is_rejected_where_it_leaves_the_schema(check, document, place, reason):
    status, lines = check(SCHEMA, document, GOOD)
    assert status == 1
    assert lines[2].startswith(f"0.json:{place}")
    assert reason in lines[3]
    assert lines[4:] == ["1.json: accepted"]


def test_strict_comes_from_the_flag_or_from_a_response_format(check):
    named = {"name": "person", "strict": True, "schema": SCHEMA}
    more = GOOD | {"other": 1}
    assert check(SCHEMA, more)[0] == 0
    assert check(SCHEMA, more, flags=["--strict"])[0] == 1
    for wrapped in (named, {"type": "json_schema", "json_schema": named}, named | {"type": "json_schema"}):
        status, lines = check(wrapped, GOOD, more)
        assert (status, lines[2]) == (1, "0.json: accepted")


def test_a_missing_file_is_not_a_verdict(tmp_path):
    assert CliRunner().invoke(app, ["check", str(tmp_path / "missing.json")]).exit_code == 2


def test_it_starts_without_torch(check):
    check(SCHEMA, GOOD)
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("formwork"), "check"]
    done = subprocess.run([*command, "schema.json", "0.json"], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "llguidance" in imported
    assert not imported & {"torch", "transformers"}
