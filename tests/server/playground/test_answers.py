"""What the page shows of an answer: tokens, fields, passages, and why it ended."""

import json

from playwright.sync_api import expect

from tests.engine.scripted import believes
from tests.server.documents.files import sample
from tests.server.playground.pages import (
    MARKUP,
    REPLY,
    choose,
    constraint,
    drop,
    fields,
    opened,
    press,
    prompt,
    run,
)
from tests.server.scripting import CITY, THINKS_AND_CALLS, scripted_server


def figure(card, name):
    return int(card.locator(f"[data-figure={name}]").text_content())


def origins(card):
    return set(card.locator("[data-origin]").evaluate_all("spans => spans.map(span => span.dataset.origin)"))


def test_tokens_are_shown_as_text_with_their_origins_and_cost(page):
    assert run(page) == REPLY
    assert fields(page)[1][:2] == ["remark", MARKUP]
    expect(page.locator(".content")).to_be_hidden()
    page.get_by_role("radio", name="Tokens").check()
    expect(page.locator(".content")).to_be_visible()
    assert page.locator(".answer img, .answer b").count() == 0
    assert origins(page) == {"sampled", "forced", "drafted"}
    assert figure(page, "saved") == figure(page, "tokens") - figure(page, "passes") > 0


def test_compare_runs_the_same_request_with_both_off(page):
    press(page, "Compare")
    expect(page.locator("#verdict")).to_contain_text("the same answer")
    fast, plain = page.locator(".answer").all()
    assert origins(plain) == {"sampled"}
    assert figure(fast, "passes") < figure(plain, "passes") == figure(plain, "tokens")
    assert fast.bounding_box()["y"] == plain.bounding_box()["y"]


def test_a_field_has_its_confidence_and_its_passage(page, server):
    server.runner.script = believes(
        {
            '{"city": "Oslo", "seat": "aisle"}': 0.6,
            '{"city": "Oslo", "seat": "window"}': 0.2,
            '{"city": "Rome", "seat": "aisle"}': 0.2,
        }
    )
    seat = {"properties": CITY["properties"] | {"seat": {"enum": ["window", "aisle"]}}}
    constraint(page).fill(json.dumps(CITY | seat | {"required": ["city", "seat"]}))
    # Each of these faces is one code point to the server, and two units to JavaScript.
    text = f"😀😀 {MARKUP}\n" + "Nothing yet.\n" * 40 + "To Oslo, by the aisle."
    prompt(page).fill(text)
    run(page)
    city, seat = fields(page)
    assert (city[:2], seat) == (["city", "Oslo"], ["seat", "aisle", "75%"])
    expect(page.locator("#prompt mark")).to_have_text(["Oslo", "aisle"])

    page.locator("#prompt").evaluate("box => box.scrollTop = 0")
    row = page.locator(".fields details").last
    row.locator("summary").click()
    expect(page.locator("#prompt mark.selected")).to_have_text("aisle")
    expect(page.locator("#prompt mark.selected")).to_be_in_viewport()
    expect(row.locator(".excerpt")).to_contain_text("To Oslo, by the aisle.")
    expect(row.locator(".option")).to_have_text(["aisle75%", "window25%"])
    assert page.locator("#prompt img").count() == 0

    prompt(page).fill(f"Hello. {text}")
    expect(page.locator("#prompt mark")).to_have_count(0)


def test_fields_are_as_the_model_wrote_them(page, server):
    server.say('{"a/b": [{"id": 9007199254740993}, null], "2": [], "who": "Maria Okafor", "kin": "Okafor"}')
    constraint(page).fill('{"type": "object"}')
    page.get_by_label("Strict").uncheck()
    run(page)
    assert [row[:2] for row in fields(page)] == [
        ["a/b[0].id", "9007199254740993"],
        ["a/b[1]", "null"],
        ["2", "[]"],
        ["who", "Maria Okafor"],
        ["kin", "Okafor"],
    ]
    expect(page.locator("summary:has(small) .name")).to_have_text(["a/b[0].id"])
    page.locator("summary", has_text="who").focus()
    assert "".join(page.locator("#prompt .selected").all_text_contents()) == "Maria Okafor"


def test_quotes_keep_a_string_to_the_prompt(page, server):
    server.say('{"city": "Oslo City"}')
    constraint(page).fill(json.dumps(CITY))
    prompt(page).fill("To Oslo")
    run(page)
    expect(page.get_by_text("Not in the prompt")).to_be_visible()
    page.get_by_label("Quotes").check()
    run(page)
    assert fields(page)[0][1] == "Oslo"
    expect(page.locator("#prompt mark")).to_have_text("Oslo")


def test_a_value_that_the_server_rewrote_is_pointed_out(page, server):
    server.say('{"day": "3 March 2026"}')
    constraint(page).fill(
        '{"properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}'
    )
    prompt(page).fill("It is due on 3 March 2026.")
    run(page)
    assert fields(page)[0][1] == "2026-03-03"
    expect(page.locator("summary .touched")).to_contain_text("The model wrote “3 March 2026”")
    expect(page.locator(".warnings")).to_be_hidden()
    page.get_by_role("radio", name="Tokens").check()
    expect(page.locator(".warnings")).to_contain_text("/day: The model wrote “3 March 2026”")


def test_an_answer_is_kept_and_says_when_it_is_out_of_date(page, server):
    def expect_the_answer():
        expect(page.locator(".state")).to_have_text("✓ Valid")
        assert (fields(page), figure(page, "passes")) == before
        expect(page.locator("#prompt mark")).to_have_text("Maria Okafor Adeyemi")

    run(page)
    before = fields(page), figure(page, "passes")
    press(page, "Draft 1")
    expect_the_answer()
    page.reload()
    expect_the_answer()
    page.goto(f"{server.url}/health")
    page.go_back()
    expect_the_answer()
    press(page, "Pattern")
    expect(page.locator(".hint")).to_be_visible()
    press(page, "Draft 1")
    expect_the_answer()

    page.get_by_label("Quotes").check()
    expect(page.locator(".state")).to_contain_text("Out of date")
    page.get_by_label("Quotes").uncheck()
    expect_the_answer()
    prompt(page).fill("Someone else")
    page.reload()
    expect(page.locator(".state")).to_contain_text("Out of date")


def test_an_answer_that_was_cut_off_says_what_to_raise(page, server):
    page.get_by_label("Token limit").fill("20")
    assert REPLY.startswith(run(page, "Cut off"))
    expect(page.locator(".warnings")).to_contain_text("reached 20 tokens. Raise Token limit")
    assert [name for name, _, _ in fields(page)] == ["passenger_name"]

    page.get_by_label("Token limit").fill("")
    prompt(page).fill(" a" * (server.engine.max_length - 100))
    choose(page, "Regex", "[0-9]{500}")
    run(page, "Cut off")
    expect(page.locator(".warnings")).to_contain_text("--max-context")


def test_an_answer_streams_and_can_be_stopped(page, server, monkeypatch):
    monkeypatch.setattr(server.runner, "seconds_a_pass", 0.5)
    page.get_by_label("Instructions").fill("Take your time.")
    page.set_viewport_size({"width": 320, "height": 600})
    press(page, "Compare")
    expect(page.locator("[data-origin]").first).to_be_visible()
    expect(page.locator("#stop")).to_be_in_viewport(ratio=1)
    page.keyboard.press("Escape")
    expect(page.locator(".state").last).to_have_text("Stopped")
    expect(page.locator("#stop")).to_be_hidden()


def test_thinking_is_kept_apart_from_the_answer(browser):
    thought = 'They want a city, so not {"town": 1}.'
    with scripted_server(THINKS_AND_CALLS) as server, opened(browser, server.url) as page:
        server.say(thought + '</think>\n\n{"city": "Lisbon"}', after="<think>\n")
        constraint(page).fill(json.dumps(CITY))
        run(page)
        assert [row[:2] for row in fields(page)] == [["city", "Lisbon"]]
        expect(page.locator("#prompt mark")).to_have_text("Lisbon")
        page.get_by_role("radio", name="Tokens").check()
        expect(page.locator(".reasoning")).to_be_visible()
        expect(page.locator(".reasoning")).to_contain_text(thought)
        expect(page.locator(".content")).to_have_text('{"city": "Lisbon"}')

        page.get_by_label("Token limit").fill("5")
        run(page, "Cut off")
        # So small a limit is all left to the answer.
        expect(page.locator(".warnings")).to_contain_text("The answer reached 5 tokens")


def test_a_value_from_a_dropped_document_has_its_page(page, server):
    server.say('{"passenger_name": "Linden Joinery", "remark": "window seat"}')
    prompt(page).fill("Book a window seat for the firm that sent this order, whichever that is. " * 2)
    drop(page, "order.pdf", "application/pdf", sample("order.pdf"))
    expect(page.locator("#attachments button")).to_have_count(1)
    press(page, "Run")
    # The first file waits for a process to start.
    expect(page.locator(".fields .excerpt").first).to_have_text("On page 1: Linden Joinery", timeout=120_000)
    expect(page.locator("#prompt mark")).to_have_text(["window seat"])
