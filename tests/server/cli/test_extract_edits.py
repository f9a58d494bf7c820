"""A rerun of `formwork extract` keeps what the user did to its output."""

import csv
import json
import os
import shutil
import tempfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest import mock

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openpyxl.chart import BarChart, Reference

from formwork.server.errors import ApiError
from formwork.server.extraction.output.saved import SavedRun
from tests.server.extraction.command import extract, read_rows, read_table, write_texts

OUTPUTS = ["out.csv", "out.xlsx", "out.jsonl"]
RELEASED = Path(__file__).parents[2] / "release" / "second"


@contextmanager
def editing(name, sheet="Records"):
    """The rows as dicts, which are saved back. A JSONL row is given flat."""
    if name.endswith(".jsonl"):
        lines = read_rows()
        yield (
            rows := [{"id": line["id"], **(line["value"] or {}), "note": line.get("note")} for line in lines]
        )
        for line, row in zip(lines, rows, strict=True):
            line["value"] = line["value"] and {key: row[key] for key in line["value"]}
            line.update({"note": row["note"]} if row["note"] else {})
        Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        return
    yield (rows := read_table(name, sheet))
    header = list(dict.fromkeys(key for row in rows for key in row))
    cells = [header, *([row.get(key) for key in header] for row in rows)]
    if name.endswith(".csv"):
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows(cells)
        return
    book = openpyxl.load_workbook(name)
    book[sheet].delete_rows(1, book[sheet].max_row)
    for number, row in enumerate(cells, start=1):
        for column, value in enumerate(row, start=1):
            book[sheet].cell(number, column, value)
    book.save(name)


def seen(name, *columns):
    rows = (
        [row | (row["value"] or {}) for row in read_rows()] if name.endswith(".jsonl") else read_table(name)
    )
    return [tuple(str(row.get(column) or "") for column in columns) for row in rows]


@pytest.mark.parametrize("name", OUTPUTS)
def test_edits_follow_their_document_when_rows_are_added_above_it(model, name):
    write_texts("Name: Ada\nTotal: 1", "Name: Bob\nTotal: 2")
    extract(output=name)
    with editing(name) as rows:
        rows[0].update(name="Adah", note="called her")
    write_texts("Name: Eve", "Name: Ada\nTotal: 1", "Name: Bob\nTotal: 2")

    assert "Updated in place" in extract(output=name).stdout
    assert seen(name, "id", "name", "note") == [
        ("2", "Adah", "called her"),
        ("3", "Bob", ""),
        ("1", "Eve", ""),
    ]


@pytest.mark.parametrize("name", OUTPUTS[:2])
def test_a_changed_record_replaces_only_the_cells_that_were_not_edited(model, name):
    write_texts("Name: Ada\nTotal: 1", "Name: Bob", "Name: Eve")
    extract(output=name)
    with editing(name) as rows:
        rows[0]["total"] = 7
        del rows[1]
        rows.reverse()
    for total in (7, 3):
        write_texts(f"Name: Ann\nTotal: {total}", "Name: Bob", "Name: Eve")
        summary = extract(output=name).stdout
    assert seen(name, "name", "total", "total.source") == [("Eve", "", ""), ("Ann", "7", "1")]
    assert "your cells stay: 1" in summary and "stay deleted: 2" in summary


@pytest.mark.parametrize(
    ("name", "items"), [("out.csv", ["out.items.csv"]), ("out.xlsx", ["out.xlsx", "items"])]
)
def test_edited_line_items_stay_and_serve_as_labels(model, name, items):
    write_texts("- tea 2\n- pie 1", "- jam 1\n- egg 6")
    extract(output=name)
    with editing(*items) as rows:
        rows[0]["count"] = 3
        rows.append({"id": 1, "what": "bun"})
    write_texts("- tea 2\n- pie 1", "- jam 1", "- nut 4")
    assert "rows were added or moved" in extract(f"--labels={name}", output=name).stderr
    extract(output=name)
    report = extract(f"--labels={name}", output=name).stdout

    rows = [(row["what"], str(row["count"] or "")) for row in read_table(*items) if row["id"]]
    assert rows == [("tea", "3"), ("pie", "1"), ("jam", "1"), ("bun", ""), ("nut", "4")]
    assert '{"count": 2, "what": "tea"}, but the label has {"count": 3, "what": "tea"}' in report
    assert 'nothing, but the label has {"what": "bun"}' in report


def test_added_sheets_and_formulas_survive_and_a_workbook_with_a_chart_is_copied(model):
    write_texts("Total: 1")
    extract(output="out.xlsx")
    book = openpyxl.load_workbook("out.xlsx")
    book["Records"].title = "March"
    book["March"].insert_rows(1)
    book["March"]["A1"] = "Invoices"
    mine = book.create_sheet("Sums", 0)
    mine.append(["id", "=SUM(March!I:I)"])
    (chart := BarChart()).add_data(Reference(mine, 2, 1))
    mine.add_chart(chart)
    book.save("out.xlsx")
    before = Path("out.xlsx").read_bytes()
    write_texts("Total: 1", "Total: 2")
    summary = extract(output="out.xlsx").stdout

    book = openpyxl.load_workbook("out.xlsx")
    assert (book.sheetnames, book["Sums"]["B1"].value) == (["Sums", "March", "items"], "=SUM(March!I:I)")
    assert [cell.value for cell in book["March"]["A"]] == ["Invoices", "id", 1, 2]
    assert Path(summary.split()[-1]).read_bytes() == before


def test_a_csv_that_a_european_spreadsheet_saved_keeps_its_form(model):
    write_texts("Name: Zoë")
    extract(output="out.csv")
    with Path("out.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    with Path("out.csv").open("w", newline="", encoding="cp1252") as file:
        csv.writer(file, delimiter=";").writerows([[*rows[0], "Prüfer"], [*rows[1], "Jürgen Müller"]])
    write_texts("Name: Zoë", "Name: 李")
    extract(output="out.csv")
    with Path("out.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, delimiter=";"))
    assert [(row["name"], row["Prüfer"]) for row in rows] == [("Zoë", "Jürgen Müller"), ("李", "")]


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_run_that_fails_leaves_the_output_as_it_was(model, name):
    def refuse(text):
        raise ApiError("No such field.", "temprature")

    write_texts("Name: Ada")
    extract(output=name)
    before, model.before_reply = Path(name).read_bytes(), refuse
    assert extract('--extra={"temprature": 1}', output=name).exit_code == 2
    Path(f"~${name}").touch()
    assert "open in a spreadsheet" in extract(output=name).stderr
    assert Path(name).read_bytes() == before

    Path(f"~${name}").unlink()
    Path(name).write_text("Someone else's file")
    assert extract(output=name).exit_code == 2 and Path(name).read_text() == "Someone else's file"


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_edited_output_of_the_second_release_resumes(model, name):
    """That release wrote these files for the first three texts, of which one has failed."""
    shutil.copy(RELEASED / name, name)
    shutil.copy(RELEASED / f"{name}.resume", f".{name}.resume")
    with editing(name) as rows:
        rows[0].update(total=6, note="checked")
    write_texts("Name: Ada\nTotal: 5\n- tea 2", "Name: Bob", "- x - y - z", "Name: Eve")
    assert "2 done by an earlier run" in extract(output=name).stdout
    rows = [("Ada", "6", "checked", ""), ("Bob", "", "", ""), ("", "", "", ""), ("Eve", "", "", "")]
    assert (seen(name, "name", "total", "note", "error"), len(model.bodies)) == (rows, 2)
    assert "x" in seen(name, "items")[2][0]

    model.weights = "second"
    assert "earlier run" not in extract(output=name).stdout
    assert seen(name, "name", "total", "note", "error") == rows


class Killed(BaseException):
    pass


@contextmanager
def killed(moment):
    """The process dies just before or just after the output is replaced, and cleans up nothing."""
    replace, recover, dead = os.replace, SavedRun.recover, []

    def dying(source, target):
        if moment == "after":
            replace(source, target)
        dead.append(True)
        raise Killed

    with (
        mock.patch.object(Path, "replace", dying),
        mock.patch.object(SavedRun, "recover", lambda *given: dead or recover(*given)),
        suppress(Killed),
    ):
        yield


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(OUTPUTS),
    st.lists(
        st.tuples(
            st.sampled_from(["edit", "note", "insert", "remove", "change", "before", "after"]),
            st.integers(0, 9),
        ),
        min_size=3,
        max_size=7,
    ),
)
def test_no_edit_is_lost_to_any_sequence_of_edits_reruns_and_kills(model, name, steps):
    schema = Path("schema.json").read_text()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("schema.json").write_text(schema)
        totals, edits = {"a": 1, "b": 1}, {}

        def run():
            Path("in.jsonl").write_text(
                "".join(
                    json.dumps({"id": key, "text": f"Name: {key}\nTotal: {total}"}) + "\n"
                    for key, total in totals.items()
                )
            )
            assert extract(output=name).exit_code == 0

        run()
        for step, (action, number) in enumerate(steps, start=100):
            key = list(totals)[number % len(totals)]
            if action in ("edit", "note"):
                with editing(name) as rows:
                    row, column = rows[number % len(rows)], "total" if action == "edit" else "note"
                    row[column] = edits[row["id"], column] = step
            elif action == "insert":
                totals = {f"new{step}": 1} | totals
            elif action == "remove" and len(totals) > 1:
                del totals[key]
            else:
                totals[key] += 1
            if action in ("before", "after"):
                with killed(action):
                    run()
            elif number % 2:
                run()
        run()

        rows = {key: {"total": total, "note": note} for key, total, note in seen(name, "id", "total", "note")}
        expected = {(key, "total"): total for key, total in totals.items()} | edits
        assert {place: int(rows[place[0]][place[1]]) for place in expected} == expected
        assert len(rows) == len(seen(name, "id"))
