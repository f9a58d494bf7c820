"""A rerun of `formwork extract` keeps what the user did to its output."""

import csv
import json
import os
import shutil
import tempfile
import zipfile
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
    """Yields an output's rows as dicts, and saves them back. A JSONL row is given flat."""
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
    """Kills a run just before or just after its output is replaced, with no clean-up."""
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


PRICED = {
    "properties": {
        "name": {"type": ["string", "null"]},
        "price": {"type": ["number", "null"]},
        "due": {"type": ["string", "null"], "format": "date"},
        "paid": {"type": ["boolean", "null"]},
    }
}


@pytest.fixture
def priced(model, monkeypatch):
    """Writes inputs of "PRICE DUE PAID" by id, and has the model read them so."""

    def read(text):
        price, due, paid = text.split()
        span = {"start": 0, "end": len(price)}
        value = {"name": None, "price": float(price), "due": due, "paid": paid == "yes", "items": []}
        return value, [{"pointer": "/price", "confidence": 0.9312, "span": span}]

    def write(texts):
        lines = (json.dumps({"id": key, "text": text}) + "\n" for key, text in texts.items())
        Path("in.jsonl").write_text("".join(lines))

    monkeypatch.setattr("tests.server.extraction.model.read", read)
    Path("schema.json").write_text(json.dumps(PRICED))
    return write


def test_what_a_german_spreadsheet_respells_is_no_edit_and_new_numbers_are_spelled_alike(priced):
    priced({"007": "203.50 2026-03-14 yes", "b": "1.659 2026-01-02 no"})
    extract(output="out.csv")
    first, second = read_table("out.csv")
    # But for the dates and the corrected day, these are the cells that LibreOffice saves under de-DE.
    first |= {"id": "7", "price": "203,5", "price.source": "203,5", "due": "14.03.26", "paid": "WAHR"}
    second |= {"price": "1,659", "price.source": "1,659", "due": "01.02.26", "paid": "FALSCH"}
    with Path("out.csv").open("w", newline="") as file:
        rows = [(row | {"price.confidence": "0,9312"}).values() for row in (first, second)]
        csv.writer(file, delimiter=";").writerows([first, *rows])
    priced({"007": "204.50 2026-03-15 no", "b": "1.659 2026-01-03 no", "c": "2.125 2026-01-04 yes"})
    summary = extract(output="out.csv").stdout

    with Path("out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file, delimiter=";"))
    assert [[row[name] for name in ("id", "price", "price.source", "due", "paid")] for row in rows] == [
        ["007", "204,5", "204.50", "2026-03-15", "false"],
        ["b", "1,659", "1,659", "01.02.26", "FALSCH"],
        ["c", "2,125", "2.125", "2026-01-04", "true"],
    ]
    assert "your cells stay: b\n" in summary and "deleted" not in summary
    report = extract("--labels=out.csv", "--locale=de-DE", output="out.csv").stdout
    assert "every value right: 2 of 3" in report and "price:" not in report


@pytest.mark.parametrize("name", OUTPUTS[:2])
def test_a_locale_does_not_change_the_numbers_of_an_output_that_serves_as_labels(priced, name):
    priced({"a": "1.659 2026-01-02 no"})
    extract("--locale=de-DE", output=name)
    assert "every value right: 1 of 1" in extract("--locale=de-DE", f"--labels={name}", output=name).stdout


def test_a_formula_without_a_result_is_no_empty_label_and_libreoffices_booleans_stay_values(priced):
    priced({"a": "5 2026-01-02 yes"})
    extract(output="out.xlsx")
    with editing("out.xlsx") as rows:
        rows[0].update({"paid": "=TRUE()", "price": "=2+4", "net": "=1+1"})
        rows.append({"price": "=SUM(I2:I2)"})
    priced({"a": "5 2026-01-02 yes", "b": "7 2026-01-02 no"})
    assert "below rows of your own" in extract(output="out.xlsx").stdout

    (fault,) = extract("--labels=out.xlsx", output="out.xlsx").stderr.splitlines()
    assert "row 2 of sheet Records" in fault and "price is a formula with no saved result" in fault
    book = openpyxl.load_workbook("out.xlsx")
    next(cell for cell in book["Records"][2] if cell.value == "=2+4").value = 5
    book.save("out.xlsx")
    assert "every value right: 2 of 2" in extract("--labels=out.xlsx", output="out.xlsx").stdout


@pytest.mark.parametrize(
    ("part", "content", "is_copied"),
    [
        ("xl/drawings/drawing1.xml", "<wsDr></wsDr>", False),
        (
            "xl/worksheets/sheet2.xml",
            '<extLst><ext uri="{CCE6A557-97BC-4b89-ADB6-D9C93CAAB3DF}"/></extLst>',
            True,
        ),
    ],
    ids=["LibreOffice's empty drawing", "Excel's drop-down list from another sheet"],
)
def test_a_workbook_is_copied_only_if_something_may_be_lost(model, part, content, is_copied):
    write_texts("Total: 1")
    extract(output="out.xlsx")
    with zipfile.ZipFile("out.xlsx") as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    parts[part] = parts[part].replace("</worksheet>", f"{content}</worksheet>") if part in parts else content
    with zipfile.ZipFile("out.xlsx", "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    write_texts("Total: 1", "Total: 2")
    assert ("the workbook as it was" in extract(output="out.xlsx").stdout) == is_copied


def test_corrected_line_items_are_found_in_a_renamed_sheet_or_else_are_asked_for(model):
    write_texts("- tea 2")
    extract(output="out.xlsx")
    with editing("out.xlsx", "items") as rows:
        rows[0]["count"] = 3
    book = openpyxl.load_workbook("out.xlsx")
    book["items"].title, book["Records"].title = "Lines", "March"
    book.save("labels.xlsx")
    assert 'the label has {"count": 3' in extract("--labels=labels.xlsx", output="out.xlsx").stdout

    book["Lines"].append([11, None, "bun"])
    book.save("labels.xlsx")
    assert "the id 11, but no record has" in extract("--labels=labels.xlsx", output="out.xlsx").stderr

    extract(output="out.csv")
    shutil.copy("out.csv", "labels.csv")
    assert "there is no labels.items.csv" in extract("--labels=labels.csv", output="out.csv").stderr


@pytest.mark.parametrize("name", OUTPUTS[:2])
def test_the_summary_names_each_row_that_needs_a_look(model, name):
    def run(**texts):
        lines = (json.dumps({"id": key[0], "text": text}) + "\n" for key, text in texts.items())
        Path("in.jsonl").write_text("".join(lines))
        return extract(output=name).stdout

    assert "can't be told apart: a\n" in run(a="Total: 1", a2="Total: 2", x="Total: 9")
    texts = {"a": "Total: 1", "b": "Total: 2", "c": "Total: 3", "d": "Total: 4"}
    assert "were removed, since their documents are no longer among the inputs: x\n" in run(**texts)
    with editing(name) as rows:
        rows[0]["approved"], rows[1]["total"] = "yes", 20
        del rows[2]
        for row in rows:
            row["Customer"] = row.pop("name")
    summary = run(a="Total: 5", b="Another bill. Total: 2", c="Total: 6")

    assert seen(name, "id", "total") == [("a", "5"), ("b", "20"), ("d", "4"), ("c", "6")]
    for line in ("cells stay: a, b", "have changed: c", "among the inputs: d", "deleted or renamed: name"):
        assert f"{line}\n" in summary
