"""The playground in real Chromium, against the real server over a scripted model."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.engine.scripted import ScriptedRunner, says, scripted_engine
from tests.server.harness import serving

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")

QUIET_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
KEY = "sesame"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp; café"
REPLY = json.dumps({"passenger_name": "Maria Okafor Adeyemi", "remark": MARKUP}, ensure_ascii=False)
PROMPT = 'I\'m Maria Okafor Adeyemi. Say "$HOME", `id` and \\n.'
SCHEMA = """{
  "type": "object",
  "properties": {
    "passenger_name": {"type": "string", "title": "It's \\/ true \\ud83d\\ude00", "default": null},
    "remark": {"type": "string"}
  },
  "required": ["passenger_name", "remark"],
  "additionalProperties": false
}"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_FLAGS)


@pytest.fixture(scope="module")
def runner():
    return ScriptedRunner(says(REPLY))


@pytest.fixture(scope="module")
def server(runner):
    with serving(scripted_engine(runner), api_key=KEY) as server:
        yield server


@contextmanager
def opened(browser, url, **options):
    """A page that must raise no error, break no policy, and ask nothing of any other host."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        yield page
    assert faults == []


@pytest.fixture
def page(browser, server):
    with opened(browser, server.url) as page:
        page.get_by_label("API key").fill(KEY)
        page.get_by_label("Prompt").fill(PROMPT)
        constraint(page).fill(SCHEMA)
        yield page


def constraint(page):
    return page.get_by_role("textbox", name="Constraint")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def run(page, state="✓ Valid"):
    press(page, "Run")
    expect(page.locator(".state")).to_have_text(state)
    return "".join(page.locator("[data-origin]").all_text_contents())


def figure(card, name):
    return int(card.locator(f"[data-figure={name}]").text_content())


def origins(card):
    return set(card.locator("[data-origin]").evaluate_all("spans => spans.map(span => span.dataset.origin)"))


def test_tokens_are_shown_as_text_with_their_origins_and_cost(page):
    assert run(page) == REPLY
    assert page.locator(".content img, .content b").count() == 0
    assert origins(page) == {"sampled", "forced", "drafted"}
    assert figure(page, "saved") == figure(page, "tokens") - figure(page, "passes") > 0


def test_compare_runs_the_same_request_with_both_off(page):
    press(page, "Compare")
    expect(page.locator("#verdict")).to_contain_text("the same answer")
    fast, plain = page.locator(".answer").all()
    assert origins(plain) == {"sampled"}
    assert figure(fast, "passes") < figure(plain, "passes") == figure(plain, "tokens")
    assert fast.bounding_box()["y"] == plain.bounding_box()["y"]


@pytest.mark.parametrize(
    ("kind", "text", "answer"),
    [
        ("Regex", "a{3}\n", "aaa"),
        ("Choice", "\n  only this \n\n", "only this"),
        ("Grammar", 'root ::= "x" "y"', "xy"),
    ],
)
def test_each_kind_of_constraint_is_sent_and_kept(page, kind, text, answer):
    page.get_by_role("radio", name=kind).check()
    constraint(page).fill(text)
    assert run(page) == answer
    page.get_by_role("radio", name="JSON Schema").check()
    expect(constraint(page)).to_have_value(SCHEMA)


def test_a_schema_is_sent_as_typed(page):
    constraint(page).fill('{"const": {"b": 9007199254740993, "2": 0, "1": 0}}')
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


def test_a_syntax_error_is_shown_at_its_place(page):
    constraint(page).fill('{\n  "type": "object",\n}')
    run(page, "Not JSON")
    expect(page.locator(".line:nth-child(3) mark")).to_have_text("}")


def test_an_answer_that_was_cut_off_is_not_called_valid(page):
    page.get_by_label("Token limit").fill("4")
    assert REPLY.startswith(run(page, "Cut off at the limit"))


def test_an_answer_streams_and_can_be_stopped(page, runner, monkeypatch):
    monkeypatch.setattr(runner, "seconds_a_pass", 0.5)
    page.get_by_label("Instructions").fill("Take your time.")
    press(page, "Compare")
    expect(page.locator("[data-origin]").first).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".state").last).to_have_text("Stopped")
    expect(page.locator("#stop")).to_be_hidden()


def test_a_wrong_key_leads_to_its_field(page):
    page.get_by_label("API key").fill("barley")
    run(page, "Failed")
    expect(page.get_by_role("alert")).to_contain_text("API key")
    expect(page.get_by_label("API key")).to_be_focused()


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
    assert run_copied("Python", sys.executable, "-c").stdout == REPLY + "\n"
    page.get_by_role("radio", name="Choice").check()
    constraint(page).fill("it's \\ true")
    assert run_copied("Python", sys.executable, "-c").stdout == "it's \\ true\n"


def test_code_is_shown_where_there_is_no_clipboard(page):
    page.evaluate("delete Navigator.prototype.clipboard")
    press(page, "Copy as curl")
    assert page.get_by_label("Request as code").input_value().startswith("curl ")


def test_a_narrow_dark_screen_works_by_keyboard(browser, server):
    with opened(browser, server.url, viewport={"width": 360, "height": 700}, color_scheme="dark") as page:
        page.keyboard.press("Tab")
        page.keyboard.type(KEY)
        constraint(page).fill(SCHEMA)
        for _ in ("temperature", "token limit", "strict", "run", "compare"):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#verdict")).to_be_visible()
        page.keyboard.press("Control+Enter")
        expect(page.locator(".state")).to_have_text(["✓ Valid"])
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        expect(page.locator("body")).to_have_css("background-color", "rgb(14, 16, 20)")
        press(page, "Switch between light and dark")
        expect(page.locator("body")).to_have_css("background-color", "rgb(245, 244, 241)")


def test_every_example_does_what_it_shows_with_the_real_model(browser, live_server):
    with opened(browser, live_server.url) as page:
        assert json.loads(run(page))["passenger_name"] == "Maria Okafor"
        for name in page.locator("#examples button").all_text_contents()[1:]:
            press(page, name)
            run(page, "Refused" if name == "A refusal" else "✓ Valid")
        expect(page.locator("mark")).to_be_visible()


def test_only_the_playgrounds_own_files_are_served_under_a_strict_policy(server):
    assert httpx.get(server.url).headers["Content-Security-Policy"].startswith("default-src 'none'")
    for name in ("missing.js", "..%2F__init__.py"):
        assert httpx.get(f"{server.url}/playground/{name}").status_code == 404
