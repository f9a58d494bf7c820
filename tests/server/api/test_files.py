"""Files in requests, as the SDKs send them."""

import base64
import json
import socket

import anthropic
import openai
import pytest

from formwork.server.api.content import file_part, image_part, message_members, text_part
from formwork.server.api.files import files_of, with_files_shown
from formwork.server.documents import ocr
from formwork.server.documents.content import Content
from formwork.server.documents.reader import Reader
from formwork.server.media import limits
from tests.server.documents.files import TABLE, place_of, read, sample
from tests.server.scripting import CHAT, WEATHER, json_format, refusal

ASK = "What is due, and in which town? We are in Bristol."
REPLY = '{"total": 1610.51, "firm": "Linden Joinery", "town": "Bristol"}'
QUOTE = {"type": "string", "x-quote": True}
SCHEMA = {
    "type": "object",
    "properties": {"total": {"type": "number"}, "firm": QUOTE, "town": QUOTE},
    "required": ["total", "firm", "town"],
}
EVIDENCE = {"extra_body": {"evidence": True, "temperature": 0}}
PDF = base64.b64encode(sample("order.pdf")).decode()
PDF_URL = f"data:application/pdf;base64,{PDF}"
INPUT_FILE = {"type": "input_file", "filename": "order.pdf", "file_data": PDF_URL}
DOCUMENT = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}}


def file(name, data=None):
    encoded = base64.b64encode(sample(name) if data is None else data).decode()
    return {"type": "file", "file": {"filename": name, "file_data": f"data:;base64,{encoded}"}}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def on_chat(server, messages):
    create = server.client.chat.completions.create
    return create(model="any", messages=messages, response_format=json_format(SCHEMA), **EVIDENCE).choices[0]


def on_responses(server, items, **more):
    text = {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}}
    return server.client.responses.create(model="any", input=items, text=text, **more, **EVIDENCE)


def on_messages(server, messages):
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    with claude(server) as client:
        return client.messages.create(
            model="any", max_tokens=99, messages=messages, output_config=config, **EVIDENCE
        )


QUESTION = {"role": "user", "content": ASK}
REQUESTS = {
    "chat": (on_chat, user(file("order.pdf"), text_part(ASK))),
    "responses": (on_responses, user({"type": "input_text", "text": ASK}, INPUT_FILE)),
    "messages": (on_messages, user(DOCUMENT, text_part(ASK))),
    "chat's result": (
        on_chat,
        [
            QUESTION,
            {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "open"}}]},
            {"role": "tool", "tool_call_id": "a", "content": [file("order.pdf")]},
        ],
    ),
    "responses' result": (
        on_responses,
        [
            QUESTION,
            {"type": "function_call", "call_id": "a", "name": "open", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [INPUT_FILE]},
        ],
    ),
    "messages' result": (
        on_messages,
        [
            QUESTION,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "open", "input": {}}]},
            *user({"type": "tool_result", "tool_use_id": "a", "content": [DOCUMENT]}),
        ],
    ),
}


@pytest.mark.parametrize("case", REQUESTS)
def test_a_file_is_shown_and_quoted_and_its_values_have_pages(server, case):
    send, conversation = REQUESTS[case]
    server.say(REPLY)
    total, firm, town = (item["span"] for item in send(server, conversation).evidence)
    content = read("order.pdf")
    assert content.text in server.prompt and ASK in server.prompt
    for span, text, page in [(total, "1,610.51", 2), (firm, "Linden Joinery", 1)]:
        assert content.text[span["start"] : span["end"]] == span["text"] == text
        assert (span["file"], span["page"], tuple(span["box"])) == (0, page, place_of(content, text).box)
        assert span["message"] == (None if "result" in case else 0)
    assert ASK[town["start"] : town["end"]] == "Bristol" and town["message"] == 0 and "file" not in town


def test_a_stored_response_keeps_its_file_which_is_read_only_once(server, monkeypatch):
    server.say(REPLY)
    first = on_responses(server, user(INPUT_FILE, {"type": "input_text", "text": ASK}))
    monkeypatch.setattr(Reader, "read", None)
    second = on_responses(server, ASK, previous_response_id=first.id)
    assert TABLE in server.prompt and second.evidence[0]["span"]["page"] == 2


@pytest.mark.parametrize("field", ["cache_salt", "user"])
def test_a_reading_is_not_shared_between_callers(server, monkeypatch, field):
    names, real = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda self, *given: names.append(given[0]) or real(self, *given))
    for name in "aab":
        server.choice(messages=user(file("salted.txt", b"Hello")), **{field: name})
    assert len(names) == 2


def test_several_kinds_keep_their_order_and_a_media_type_stands_in_for_a_name(server):
    unnamed = {"type": "file", "file": {"file_data": "data:text/html;base64,PGI+Qm9sZDwvYj4"}}
    bare = {"type": "file", "file": {"filename": "a.txt", "file_data": "Q2Fm6Q=="}}
    server.choice(messages=user(text_part("One"), file("stock.xls"), unnamed, text_part("Two"), bare))
    sheets = read("stock.xls").text
    assert f"One\n\nFile: stock.xls\n{sheets}\n\nFile:\nBold\n\nTwo\n\nFile: a.txt\nCafé<" in server.prompt


def test_tokens_are_counted_with_the_file(server):
    with claude(server) as client:
        count = client.messages.count_tokens(model="any", messages=user(DOCUMENT | {"title": "Order"}))
        client.messages.create(model="any", max_tokens=9, messages=user(DOCUMENT | {"title": "Order"}))
    assert (
        count.input_tokens == len(server.requests[-1].prompt) and "File: Order\nRegistered" in server.prompt
    )


@pytest.mark.skipif(not ocr.is_installed(), reason="needs the `ocr` extra")
@pytest.mark.slow
def test_a_scan_is_read_for_a_text_model(server):
    server.say(REPLY)
    total = on_chat(server, user(file("scan.pdf"), text_part(ASK))).evidence[0]["span"]
    assert TABLE in server.prompt and total["page"] == 2
    assert total["box"] == pytest.approx(place_of(read("order.pdf"), "1,610.51").box, abs=0.02)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (file("order-locked.pdf"), "File 1 (order-locked.pdf) can't be used. It needs a password."),
        (file("a.pdf", sample("order.pdf")[:900]), "can't be read as a .pdf file"),
        (file("a.txt", b" \n"), "It has no text"),
        ({"type": "file", "file": {"file_data": "data:application/pdf,%PDF"}}, "not valid base64"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "no stored files"),
        ({"type": "file", "file": {"file_data": PDF, "filename": 7}}, "a string as its `filename`"),
    ],
)
def test_a_file_that_can_t_be_read_is_refused_with_the_cause(server, part, cause):
    error = refusal(server.chat(messages=user(part)))
    assert cause in error["message"] and error["param"].startswith("messages")


def test_a_link_is_not_opened(server):
    with socket.create_server(("127.0.0.1", 0)) as listener, claude(server) as client:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/order.pdf"
        with pytest.raises(openai.BadRequestError, match="no URL is fetched"):
            on_responses(server, user({"type": "input_file", "file_url": url}))
        with pytest.raises(anthropic.BadRequestError, match="no URL is fetched"):
            linked = {"type": "document", "source": {"type": "url", "url": url}}
            client.messages.create(model="any", max_tokens=9, messages=user(linked))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_in_an_agent_s_history_it_becomes_a_note(server):
    tools = [{"type": "function", "function": WEATHER}]
    choice = server.choice(messages=user(file("order.pdf"), file("order-locked.pdf")), tools=tools)
    assert choice["unread_files"] == [
        {"file": 1, "filename": "order-locked.pdf", "reason": "It needs a password."}
    ]
    assert "File: order-locked.pdf\n[Left out of this file: It needs a password.]" in server.prompt


def test_a_part_that_can_t_be_read_is_named_to_the_model_and_the_client(server):
    mail = b"Content-Type: multipart/mixed; boundary=A\n\n--A\n\nHello\n"
    mail += b"--A\nContent-Type: audio/wav; name=a.wav\n\n\0\n--A--\n"
    (unread,) = server.choice(messages=user(file("a.eml", mail)))["unread_files"]
    assert "a.wav" in unread["reason"] and f"[Left out of this file: {unread['reason']}]" in server.prompt


def test_a_request_s_files_have_limits_in_number_and_together(server, monkeypatch):
    many = [file("a.txt", b"Hello")] * (limits.FILES + 1)
    assert f"the limit is {limits.FILES}" in refusal(server.chat(messages=user(*many)))["message"]
    monkeypatch.setattr(limits, "READ_BYTES", 5000)
    assert "once read" in refusal(server.chat(messages=user(*many[:9])))["message"]
    monkeypatch.setattr(limits, "REQUESTS_WITH_FILES", 0)
    refusal(server.chat(messages=user(many[0])), 429)


def test_a_text_model_takes_a_large_file(server):
    padded = file("a.html", b"<p>Small text</p><!--" + b" " * 10**7 + b"-->")
    assert server.http.post(CHAT, content=json.dumps({"messages": user(padded)})).status_code == 200
    assert "Small text" in server.prompt


def test_a_file_s_pictures_take_their_place_among_the_images():
    parts = [image_part("first"), file_part("a.pdf", ""), image_part("last"), text_part("Look")]
    message = {"role": "user", **message_members(parts)}
    shown = with_files_shown(message, {files_of([message])[0]: Content("Text", ["scan"])})
    assert shown["content"] == "File: a.pdf\nText\n\nLook"
    assert [tuple(image.values()) for image in shown["images"]] == [("first", 0), ("scan", 16), ("last", 18)]
