"""Driving the page, and the request that most tests send."""

import io
import json
from contextlib import contextmanager

from PIL import Image
from playwright.sync_api import expect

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


def _png():
    saved = io.BytesIO()
    Image.new("RGB", (16, 16), "teal").save(saved, "PNG")
    return saved.getvalue()


PNG = _png()


@contextmanager
def opened(browser, url, **options):
    """A page that must raise no error, break no policy, and ask nothing of any other host."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on(
            "request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url)
        )
        page.goto(url)
        yield page
    assert faults == []


def prompt(page):
    return page.get_by_role("textbox", name="Prompt")


def constraint(page):
    return page.get_by_role("textbox", name="Constraint")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def run(page, state="✓ Valid", timeout=None):
    press(page, "Run")
    expect(page.locator(".state")).to_have_text(state, timeout=timeout)
    return "".join(page.locator("[data-origin]").all_text_contents())


def choose(page, kind, text):
    page.get_by_role("radio", name=kind).check()
    constraint(page).fill(text)


def fields(page):
    """Each row's name, value and confidence."""
    expect(page.locator(".fields summary").first).to_be_visible()
    return page.locator(".fields summary").evaluate_all(
        """rows => rows.map(row => [".name", ".value", ".confidence"]
            .map(part => row.querySelector(part)?.textContent ?? null))"""
    )


def drop(page, name, media_type, content):
    transfer = page.evaluate_handle(
        """([name, type, bytes]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name, {type}));
            return transfer;
        }""",
        [name, media_type, list(content)],
    )
    prompt(page).dispatch_event("drop", {"dataTransfer": transfer})
