"""Each route's image parts, on their way to the vision tower."""

import pytest
from PIL import Image

from formwork.server.media.limits import IMAGES
from tests.server.media.test_inline import data_url, saved
from tests.server.scripting import CHAT, WEATHER, refusal, scripted_server

TEMPLATE = """
{%- for message in messages %}{{ message.role + '\\n' }}
  {%- if message.content is string %}{{ message.content }}{% else %}
    {%- for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}
  {%- endif %}{{ '\\n' }}
{%- endfor %}{{ 'assistant\\n' }}"""
FIRST, SECOND = (data_url(saved(Image.new("RGB", (4, 4), colour))) for colour in ("red", "blue"))
TEXT = {"type": "text", "text": "Look"}


def chat(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def responses(url):
    return {"type": "input_image", "image_url": url}


def messages(url):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]},
    }


ROUTES = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [TEXT, chat(FIRST), TEXT]},
            {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "shoot"}}]},
            {"role": "tool", "tool_call_id": "a", "content": [chat(SECOND)]},
        ]
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [TEXT, responses(FIRST), TEXT]},
            {"type": "function_call", "call_id": "a", "name": "shoot", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [responses(SECOND)]},
        ]
    },
    "/v1/messages": {
        "messages": [
            {"role": "user", "content": [TEXT, messages(FIRST), TEXT]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "shoot"}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": [messages(SECOND)]}],
            },
        ]
    },
}


@pytest.mark.parametrize("path", ROUTES)
def test_a_text_only_model_refuses_a_question_about_an_image_but_serves_an_agent(server, path):
    ((field, turns),) = ROUTES[path].items()
    error = refusal(server.post(path, **{field: turns[:1]}))
    assert error["param"] == field and "only text" in error["message"]
    reply = server.post(path, **ROUTES[path]).json()
    assert reply.get("choices", [reply])[0]["omitted_images"] == 2
    assert server.prompt.count("[An image was left out: this model takes only text.]") == 2


def test_tools_that_only_shape_an_answer_make_no_agent(server):
    ask = {"messages": ROUTES[CHAT]["messages"][:1], "tools": [WEATHER]}
    assert "only text" in refusal(server.chat(**ask, tool_choice="required"))["message"]
    assert server.choice(**ask)["omitted_images"] == 1


@pytest.fixture
def seeing(monkeypatch):
    """A server that takes images, and the URLs that each request gave its vision tower."""
    attached = []

    async def attach(vision, request, urls, field):
        attached.append(urls)
        return request

    monkeypatch.setattr("formwork.server.service.attach_images", attach)
    with scripted_server(TEMPLATE) as server, monkeypatch.context() as patch:
        patch.setattr(server.engine, "vision", object())
        yield server, attached


def test_images_keep_their_places_and_their_order_on_every_route(seeing):
    server, attached = seeing
    replies = {path: server.post(path, **body).json() for path, body in ROUTES.items()}
    assert "Look<image>\nLook" in server.prompt and server.prompt.count("<image>") == 2
    assert [request.prompt for request in server.requests] == [server.requests[0].prompt] * 3
    past_the_usual_limit = "x" * 10 * 2**20
    earlier = replies["/v1/responses"]["id"]
    server.post("/v1/responses", input="More", previous_response_id=earlier, user=past_the_usual_limit)
    assert attached == [[FIRST, SECOND]] * 4


def test_an_agent_is_told_of_bad_images_and_of_those_past_the_limit(seeing):
    server, attached = seeing

    def omitted(*urls):
        *turns, result = ROUTES[CHAT]["messages"][1:]
        choice = server.choice(messages=[*turns, result | {"content": list(map(chat, urls))}])
        return choice.get("omitted_images")

    assert omitted("data:image/svg+xml;base64,PHN2Zy8+", FIRST, "https://example.invalid/a.png") == 2
    assert attached[-1] == [FIRST] and "left out: it is not in one of the formats" in server.prompt
    assert omitted(*[FIRST] * IMAGES) is None
    assert omitted(*[FIRST] * IMAGES, SECOND) == omitted(*[FIRST] * IMAGES, SECOND, SECOND) == IMAGES // 2
    assert attached[-1] == [FIRST] * (IMAGES // 2) + [SECOND] * 2
