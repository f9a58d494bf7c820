"""Real Chromium, against the real server over a scripted model."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.playground.pages import KEY, PROMPT, REPLY, SCHEMA, constraint, opened, prompt
from tests.server.scripting import scripted_server

QUIET_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """Chromium, for one module only: Playwright's event loop can't be shared with asynchronous tests."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=12_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_FLAGS)


@pytest.fixture(scope="module")
def _guarded_server():
    with scripted_server(api_key=KEY) as server:
        yield server


@pytest.fixture
def server(_guarded_server):
    _guarded_server.say(REPLY)
    return _guarded_server


@pytest.fixture
def page(browser, server):
    with opened(browser, server.url) as page:
        page.get_by_label("API key").fill(KEY)
        prompt(page).fill(PROMPT)
        constraint(page).fill(SCHEMA)
        yield page
