"""An image reaches a tiny multimodal model from each place where a request may hold one."""

import json

from formwork.engine.loading import load_engine
from formwork.engine.options import EngineOptions
from formwork.server.service import Service
from tests.engine.vision.cases import Noise, save_multimodal_model
from tests.server.media.test_inline import data_url, saved


def bodies(url):
    part = {"type": "image_url", "image_url": {"url": url}}
    item = {"type": "input_image", "image_url": url}
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    turns = [{"role": "user", "content": "Look"}, {"role": "assistant", "tool_calls": [call]}]
    chat = {"max_tokens": 16, "structured_outputs": {"choice": ["cat", "dog"]}}
    return [
        ("/v1/chat/completions", chat | {"messages": [{"role": "user", "content": [part]}]}),
        (
            "/v1/chat/completions",
            chat | {"messages": [*turns, {"role": "tool", "tool_call_id": "1", "content": [part]}]},
        ),
        ("/v1/responses", {"max_output_tokens": 16, "input": [{"role": "user", "content": [item]}]}),
    ]


async def test_an_images_tokens_join_the_prompt_on_chat_in_a_tool_result_and_on_responses(tmp_path):
    async def prompt_tokens(size):
        requests = bodies(data_url(saved(Noise(*size).pixels())))
        replies = [await service.answer(path, json.dumps(body).encode()) for path, body in requests]
        assert {reply["choices"][0]["message"]["content"] for reply in replies[:2]} <= {"cat", "dog"}
        return [reply["usage"].get("prompt_tokens") or reply["usage"]["input_tokens"] for reply in replies]

    save_multimodal_model("qwen3_5_vl", tmp_path)
    options = EngineOptions(model=str(tmp_path), device="cpu", kv_cache_tokens=1024, max_context=1024)
    async with load_engine(options) as engine:
        service = Service(engine, "tiny")
        small, large = await prompt_tokens((16, 16)), await prompt_tokens((24, 32))
        service.close()
    assert [more - fewer for fewer, more in zip(small, large, strict=True)] == [3 * 4 - 2 * 2] * 3
