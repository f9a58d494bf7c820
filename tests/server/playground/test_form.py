"""What the form sends, keeps and refuses, and how it fits a screen."""

import json
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.server.playground.pages import (
    KEY,
    PNG,
    PROMPT,
    REPLY,
    SCHEMA,
    choose,
    constraint,
    drop,
    fields,
    opened,
    press,
    prompt,
    run,
)
from tests.server.scripting import CITY, HELLO, WEATHER

# Each has the line and the text of its mark, and words from its message.
BROKEN_SCHEMAS = [
    ('{\n"required": ["a",],\n"type": "object"\n}', 2, ",", "No comma"),
    ('{\n"type": "object",\n}', 2, ",", "No comma"),
    ('{\n"uniqueItems": True\n}', 2, "True", "as true"),
    ('{\n"const": None\n}', 2, "None", "as null"),
    ("{\n'type': 'object'\n}", 2, "'type'", "double quotes"),
    ('{\n"type": “object”\n}', 2, "“object”", "straight double quotes"),
    ('{\ntype: "object"\n}', 2, "type", "double quotes"),
    ('{\n// why\n"type": "object"\n}', 2, "//", "no comments"),
    ('{"title": "😀"\n"type": "object"\n}', 2, '"type"', "comma is missing"),
    ('{\n"pattern": "\\d+"\n}', 2, "\\d", "write two"),
    ('{\n"title": "open\n}', 2, '"open', "not closed"),
    ('{\n"enum": [1,\n2\n', 2, "[", "never closed"),
    ('{"enum": [1\n}\n', 2, "}", "] is missing"),
    ("{}\n}\n", 2, "}", "already ended"),
    ('{\n\xa0"type": "object"\n}', 2, "\xa0", "invisible"),
    ("```json\n{}\n```", 1, "```json", "code fence"),
]
OTHER_FAULTS = [
    ("JSON Schema", "Not a schema", '{\n"city": "string"\n}', 2, '"city": "string"', '"properties": {"city"'),
    (
        "JSON Schema",
        "Not a schema",
        '{\n"name": {"type": "string"}\n}',
        2,
        '"name": {"type": "string"}',
        "any",
    ),
    ("JSON Schema", "Not a schema", '{"name": "a", "schema":\n{"title": "x"}\n}', 2, '"title": "x"', "any"),
    ("JSON Schema", "Refused", '{"name": "a", "schema":\n{"type": "text"}\n}', 2, '"type": "text"', "type"),
    ("Grammar", "Refused", 'root ::= a\na ::= "😀" lost\nb ::= "y"', 2, "lost", "not defined"),
    ("Grammar", "Refused", 'root ::= a | "y"\na ::= "x" a\nb ::= "y"', 2, 'a ::= "x" a', "never end"),
    ("Grammar", "Refused", 'start: a\na: "x" lost\nb: "y"', 2, 'a: "x" lost', "lost"),
    ("Regex", "Refused", "😀(?=b)", 1, "(?=", "Lookarounds"),
    ("Regex", "Refused", r"\d+😀(a", 1, "(", "missing )"),
    ("JSON Schema", "Not a schema", '{"model": "a",\n"messages": []}', 1, '"model": "a"', "whole request"),
    ("JSON Schema", "Not a schema", '["a", "b"]', 1, '["a", "b"]', '{"enum"'),
    (
        "JSON Schema",
        "Not a schema",
        '[{"name": "go", "parameters": {}},\n{"name": "stay", "parameters": {}}]',
        2,
        '{"name": "stay", "parameters": {}}',
        "2 tools: go, stay",
    ),
    ("Regex", "Not a pattern", "/^a$/", 1, "/^a$/", "delimiters: ^a$."),
    ("Regex", "Not a pattern", "/a[/]b/gi\n", 1, "/a[/]b/gi", "delimiters: (?i)a[/]b."),
    ("Regex", "Not a pattern", 'r"\\d+"', 1, 'r"\\d+"', "delimiters: \\d+."),
]


def test_each_kind_of_constraint_is_sent_and_kept(page):
    for kind, text, answer in [
        ("Regex", "^a{3}$\n", "aaa"),
        ("Regex", "[/]usr/(?i)1", "/usr/1"),
        ("Choice", "\n  only this \n\n", "only this"),
        ("Grammar", 'root ::= "x" "y"', "xy"),
    ]:
        choose(page, kind, text)
        assert run(page) == answer
    page.get_by_role("radio", name="JSON Schema").check()
    expect(constraint(page)).to_have_value(SCHEMA)


def test_choices_are_read_as_people_paste_them(page, server):
    for text, options, warning in [
        ('["yes", "no, never"]', ["yes", "no, never"], "list of 2"),
        ("[\n  'yes',\n  'it\\'s no',\n]", ["yes", "it's no"], "list of 2"),
        ('("yes", "no")', ["yes", "no"], "list of 2"),
        ('{"structured_outputs": {"choice": ["yes", "no"]}}', ["yes", "no"], "list of 2"),
        ("yes, no", ["yes", "no"], "list of 2"),
        ("yes | no", ["yes", "no"], "list of 2"),
        ("Yes, please\nNo, thanks", ["Yes, please", "No, thanks"], ""),
        ("[yes]\n[no]", ["[yes]", "[no]"], ""),
        ("- yes\n- no", ["- yes", "- no"], "bullet"),
        ("yes", ["yes"], "no choice"),
    ]:
        choose(page, "Choice", text)
        with page.expect_request("**/chat/completions") as sent:
            run(page)
        assert sent.value.post_data_json["structured_outputs"] == {"choice": options}
        said = page.locator(".warnings").text_content()
        assert warning in said and bool(said) == bool(warning)


def test_a_draft_can_be_deleted(page):
    page.on("dialog", lambda dialog: dialog.accept())
    run(page)
    press(page, "Pattern")
    expect(page.get_by_role("button", name="Delete draft")).to_be_hidden()
    prompt(page).fill("Another")
    press(page, "Draft 1")
    press(page, "Delete draft")
    page.reload()
    expect(page.locator("#examples button", has_text="Draft")).to_have_text(["Draft 2"])
    expect(prompt(page)).to_have_value("Another")
    assert "Adeyemi" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_an_adapter_can_be_picked(page, server):
    expect(page.get_by_label("Adapter")).to_be_hidden()
    (card,) = server.http.get("/v1/models", headers={"Authorization": f"Bearer {KEY}"}).json()["data"]
    cards = [card, card | {"id": "receipts", "parent": card["id"]}]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))
    run(page)
    page.get_by_label("Adapter").select_option("receipts")
    page.reload()
    expect(page.get_by_label("Adapter")).to_have_value("receipts")
    with page.expect_request("**/chat/completions") as sent:
        press(page, "Run")
    assert sent.value.post_data_json["model"] == "receipts"


def test_a_schema_is_sent_as_typed(page):
    constraint(page).fill('\ufeff{"const": {"b": 9007199254740993, "2": 0, "1": 0}}')
    with page.expect_request("**/chat/completions") as sent:
        press(page, "Run")
    assert '{"b": 9007199254740993, "2": 0, "1": 0}' in sent.value.post_data


@pytest.mark.parametrize("button", ["Run", "Compare"])
def test_a_refusal_is_shown_at_its_place(page, button):
    constraint(page).fill(
        '{"title": "$ref", "$defs": {"a/b": {}},\n"properties": {"a/b": {"anyOf": [{"enum": [1, 2]},\n'
        '{"$ref": "other.json"}]}}}'
    )
    press(page, button)
    expect(page.locator(".line:nth-child(3) mark")).to_have_text('"$ref": "other.json"')
    expect(page.locator(".line:nth-child(3) + .reason")).to_have_text(
        page.get_by_role("alert").text_content()
    )
    constraint(page).press("x")
    expect(page.locator(".reason")).to_have_count(0)


def test_a_fault_is_marked_where_it_is(page):
    syntax = [("JSON Schema", "Not JSON", *case) for case in BROKEN_SCHEMAS]
    for kind, state, text, line, marked, words in syntax + OTHER_FAULTS:
        choose(page, kind, text)
        run(page, state)
        assert page.locator(f".line:nth-child({line}) mark").all_text_contents() == [marked], text
        assert words in page.get_by_role("alert").text_content()


def test_a_fault_with_no_place_marks_no_line(page):
    choose(page, "Grammar", 'a ::= "x"\nb ::= "y"')
    run(page, "Refused")
    expect(page.locator(".editor mark")).to_have_count(0)


def test_a_schema_is_taken_out_of_its_wrapper(page, server):
    server.say('{"city": "Oslo"}')
    named = {"name": "place", "strict": True, "schema": CITY}
    for wrapped in (
        named,
        {"response_format": {"type": "json_schema", "json_schema": named}},
        {"type": "function", "function": {"name": "go", "description": "Go.", "parameters": CITY}},
        {"name": "go", "input_schema": CITY},
        [{"type": "function", "function": WEATHER}],
        {"model": "a", "messages": HELLO, "response_format": {"type": "json_schema", "json_schema": named}},
        {"model": "a", "messages": HELLO, "tools": [{"type": "function", "function": WEATHER}]},
        {"model": "a", "input": "Hello", "text": {"format": {"type": "json_schema", **named}}},
        {"messages": HELLO, "structured_outputs": {"json": CITY}},
    ):
        constraint(page).fill(json.dumps(wrapped))
        run(page)
        assert json.loads(server.requests[-1].constraint.text) == CITY
        expect(page.locator(".warnings")).to_contain_text("was not sent")


def test_keys_that_are_not_keywords_are_pointed_out(page):
    schema = json.loads(SCHEMA) | {
        "requried": [],
        "x-note": 1,
        "$defs": {"a": {"anyOf": [{"zip": "string"}]}},
    }
    constraint(page).fill(json.dumps(schema))
    run(page)
    expect(page.locator(".warnings")).to_contain_text("not enforced: /requried, /$defs/a/anyOf/0/zip.")


def test_an_empty_box_is_named_and_focused(page):
    for blank in ("", " \n"):
        constraint(page).fill(blank)
        run(page, "No constraint")
        expect(constraint(page)).to_be_focused()
    prompt(page).fill(" \n")
    run(page, "No prompt")
    expect(prompt(page)).to_be_focused()


def test_work_survives_a_reload_going_back_and_the_examples(page, server):
    def expect_the_draft():
        expect(prompt(page)).to_have_value(PROMPT)
        expect(constraint(page)).to_have_value("a+")
        expect(page.get_by_label("Token limit")).to_have_value("77")
        expect(page.locator("#attachments button")).to_have_count(1)

    choose(page, "Regex", "a+")
    page.get_by_label("Token limit").fill("77")
    drop(page, "note.txt", "text/plain", b"Hello")
    expect_the_draft()
    page.reload()
    expect_the_draft()
    page.goto(f"{server.url}/health")
    page.go_back()
    expect_the_draft()

    press(page, "Pattern")
    prompt(page).fill("Another")
    press(page, "Pattern")
    expect(prompt(page)).to_have_value(re.compile("Your parcel"))
    page.reload()
    press(page, "Draft 2")
    expect(prompt(page)).to_have_value("Another")
    press(page, "Draft 1")
    expect_the_draft()
    page.get_by_role("radio", name="JSON Schema").check()
    expect(constraint(page)).to_have_value(SCHEMA)
    assert KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_leaving_asks_first_where_a_file_is_too_large_to_keep(page):
    scan = {"name": "scan.pdf", "mimeType": "application/pdf", "buffer": bytes(5_000_000)}
    with page.expect_file_chooser() as chooser:
        press(page, "Add document")
    chooser.value.set_files(scan)
    expect(page.locator("#attachments button")).to_have_count(1)
    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.type) or dialog.accept())
    page.reload()
    assert asked == ["beforeunload"]
    expect(prompt(page)).to_have_value(PROMPT)


def test_a_text_model_is_offered_no_image(page):
    assert "image" not in page.locator("#file-picker").get_attribute("accept")
    drop(page, "<b>scan.png", "image/png", PNG)
    expect(page.locator("#toast")).to_contain_text("<b>scan.png is an image, and this model takes only text")
    assert run(page) == REPLY


def test_copied_code_runs_and_holds_no_key(page, tmp_path, monkeypatch):
    def run_copied(language, *interpreter):
        press(page, f"Copy as {language}")
        expect(page.locator("#toast")).to_have_text("Copied")
        code = page.evaluate("navigator.clipboard.readText()")
        assert KEY not in code
        return subprocess.run([*interpreter, code], cwd=tmp_path, capture_output=True, check=True, text=True)

    monkeypatch.setenv("FORMWORK_API_KEY", KEY)
    reply = json.loads(run_copied("curl", "bash", "-c").stdout)
    assert reply["choices"][0]["message"]["content"] == REPLY
    content, evidence = run_copied("Python", sys.executable, "-c").stdout.splitlines()
    assert content == REPLY and "'pointer': '/remark'" in evidence
    page.get_by_role("radio", name="Choice").check()
    constraint(page).fill("it's \\ true")
    assert run_copied("Python", sys.executable, "-c").stdout == "it's \\ true\n"


def test_code_is_shown_where_there_is_no_clipboard(page):
    page.evaluate("delete Navigator.prototype.clipboard")
    press(page, "Copy as curl")
    assert page.get_by_label("Request as code").input_value().startswith("curl ")


def test_long_texts_leave_the_editor_its_lines_on_a_short_screen(page):
    page.set_viewport_size({"width": 1366, "height": 650})
    for box in (page.get_by_label("Instructions"), prompt(page)):
        box.fill("A long line.\n" * 60)
    assert page.locator("#editor").bounding_box()["height"] >= 120
    assert page.locator("#prompt").bounding_box()["height"] >= 70
    expect(page.get_by_role("button", name="Run")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollHeight") == 650


def test_a_narrow_dark_screen_works_by_keyboard(browser, server):
    with opened(browser, server.url, viewport={"width": 320, "height": 700}, color_scheme="dark") as page:
        page.keyboard.press("Tab")
        page.keyboard.type(KEY)
        constraint(page).fill(SCHEMA)
        for _ in ("temperature", "token limit", "strict", "quotes", "run", "compare"):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#verdict")).to_be_visible()
        page.keyboard.press("Control+Enter")
        expect(page.locator(".state")).to_have_text(["✓ Valid"])
        assert len(fields(page)) == 2
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        assert page.locator("#request").evaluate("form => form.scrollWidth - form.clientWidth") == 0

        expect(page.locator("body")).to_have_css("background-color", "rgb(14, 16, 20)")
        press(page, "Switch between light and dark")
        page.reload()
        expect(page.locator("body")).to_have_css("background-color", "rgb(245, 244, 241)")
