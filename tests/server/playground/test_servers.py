"""The page against real models, a key, and a server that goes away."""

import json
from urllib.parse import urlsplit

import httpx
from playwright.sync_api import expect

from benchmarks.launch import launch
from formwork.engine.loading import load_engine
from formwork.engine.options import EngineOptions
from formwork.server.http.listener import bind
from tests.engine.vision.cases import save_multimodal_model
from tests.model import MODEL
from tests.server import harness
from tests.server.playground.pages import KEY, PNG, choose, drop, fields, opened, press, prompt, run
from tests.server.scripting import scripted_server


def start_a_long_answer(page):
    choose(page, "Regex", "[0-9]{2000}")
    press(page, "Run")
    expect(page.locator("[data-origin]").first).to_be_visible()


def test_a_key_a_crash_and_a_restart_in_mid_reply(browser, monkeypatch):
    arguments = ("serve", MODEL, f"--api-key={KEY}", "--kv-cache-tokens=4096")
    with launch(*arguments) as real, opened(browser, real.url) as page:
        expect(page.locator("#model")).to_have_text("Needs an API key")
        for wrong in ("", "barley", "“sesame”"):
            page.get_by_label("API key").fill(wrong)
            run(page, "Failed")
            expect(page.get_by_role("alert")).to_contain_text("API key")
            expect(page.get_by_label("API key")).to_be_focused()
        page.get_by_label("API key").fill(KEY)

        start_a_long_answer(page)
        for process in real.family():
            process.kill()
        real.process.wait()
        expect(page.get_by_role("alert")).to_contain_text("lost before the answer ended")
        expect(page.locator("[data-origin]").first).to_be_visible()
        expect(page.locator("#model")).to_have_text("Not connected")
        run(page, "Failed")
        expect(page.get_by_role("alert")).to_contain_text("can't be reached")

        monkeypatch.setattr(harness, "bind", lambda host, _: bind(host, urlsplit(real.url).port))
        with scripted_server(api_key=KEY, seconds_a_pass=0.05) as again:
            choose(page, "Choice", "back")
            assert run(page) == "back"
            expect(page.locator("#model.ready")).to_be_visible()
            start_a_long_answer(page)
            again.stop()
            expect(page.locator(".state")).to_have_text("Failed")
            expect(page.get_by_role("alert")).to_contain_text("shut")


def test_a_dropped_image_reaches_a_model_that_sees(browser, tmp_path):
    save_multimodal_model("qwen3_5_vl", tmp_path)
    options = EngineOptions(model=str(tmp_path), device="cpu", kv_cache_tokens=1024, max_context=1024)
    with harness.serving(load_engine(options)) as server, opened(browser, server.url) as page:
        prompt(page).fill("")
        choose(page, "JSON Schema", '{"enum": ["cat", "dog"]}')
        expect(page.get_by_role("button", name="Add document or image")).to_be_visible()
        drop(page, "pet.png", "image/png", PNG)
        expect(page.locator("#attachments img")).to_have_count(1)
        with page.expect_request("**/chat/completions") as sent:
            run(page)
        assert sent.value.post_data_json["messages"][-1]["content"][0]["type"] == "image_url"
        assert fields(page)[0][1] in ("cat", "dog")


def test_every_example_does_what_it_shows_with_the_real_model(browser, live_server):
    with opened(browser, live_server.url) as page:
        passenger = json.loads(run(page, timeout=120_000))["passenger_name"]
        expect(page.locator("#prompt mark", has_text=passenger).first).to_be_visible()
        for name in page.locator("#examples button").all_text_contents()[1:]:
            press(page, name)
            run(page, "Refused" if name == "A refusal" else "✓ Valid", timeout=120_000)
        expect(page.locator(".editor mark")).to_be_visible()


def test_only_the_playgrounds_own_files_are_served_under_a_strict_policy(server):
    assert httpx.get(server.url).headers["Content-Security-Policy"].startswith("default-src 'none'")
    for name in ("missing.js", "..%2F__init__.py"):
        assert httpx.get(f"{server.url}/playground/{name}").status_code == 404
