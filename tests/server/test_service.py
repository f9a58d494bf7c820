import json

import pytest

from formwork.server.errors import ApiError
from formwork.server.service import Service
from tests.engine.scripted import says, scripted_engine
from tests.server.scripting import CHAT, HELLO


async def test_a_body_is_answered_without_http():
    async with scripted_engine(says("Hello there.")) as engine:
        service = Service(engine, "name")
        reply = await service.answer(
            CHAT, json.dumps({"messages": HELLO, "temperature": 0, "stream": True}).encode()
        )
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("name", "Hello there.")
        for path, body, status in [(CHAT, b"{}", 400), (CHAT, b"{", 400), ("/v1/embeddings", b"{}", 404)]:
            with pytest.raises(ApiError) as raised:
                await service.answer(path, body)
            assert raised.value.status == status
