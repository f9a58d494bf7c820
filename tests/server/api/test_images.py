"""Each route's image parts, on their way to the vision tower."""

import pytest

from tests.server.scripting import CHAT, refusal, scripted_server

TEMPLATE = """
{%- for message in messages %}{{ message.role + '\\n' }}
  {%- if message.content is string %}{{ message.content }}{% else %}
    {%- for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}
  {%- endif %}{{ '\\n' }}
{%- endfor %}{{ 'assistant\\n' }}"""
FIRST, SECOND = "data:image/png;base64,AAAA", "data:image/png;base64,BBBB"
TEXT = {"type": "text", "text": "Look"}


def chat(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def responses(url):
    return {"type": "input_image", "image_url": url}


def messages(url):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url[-4:]}}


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
def test_a_text_only_model_refuses_plainly(server, path):
    error = refusal(server.post(path, **ROUTES[path]))
    assert error["param"] in ROUTES[path] and "only text" in error["message"]


def test_images_keep_their_places_and_their_order_on_every_route(monkeypatch):
    attached = []

    async def attach(vision, request, urls, field):
        attached.append(urls)
        return request

    monkeypatch.setattr("formwork.server.service.attach_images", attach)
    with scripted_server(TEMPLATE) as server, monkeypatch.context() as patch:
        patch.setattr(server.engine, "vision", object())
        replies = {path: server.post(path, **body).json() for path, body in ROUTES.items()}
        assert "Look<image>\nLook" in server.prompt and server.prompt.count("<image>") == 2
        assert [request.prompt for request in server.requests] == [server.requests[0].prompt] * 3
        past_the_usual_limit = "x" * 10 * 2**20
        earlier = replies["/v1/responses"]["id"]
        server.post("/v1/responses", input="More", previous_response_id=earlier, user=past_the_usual_limit)
    assert attached == [[FIRST, SECOND]] * 4
